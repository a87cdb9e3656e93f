//! The checkpoint store, for `abreast.resume`.
//!
//! State crosses as plain Python values with two classes among them: `Tensor`, and `Typed` for
//! whatever else Python knows how to take apart.

use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::time::Duration;

use abreast_core::units::parse_duration;
use abreast_store::weights::dtypes;
use abreast_store::{self as store, Bytes, Checkpoint, Every, Options, State, Value};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

pyo3::import_exception!(abreast._errors, CheckpointError);

fn raise(error: store::Error) -> PyErr {
    let hint = error.hint().map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
    CheckpointError::new_err(error.summary() + &hint)
}

/// Memory that a Python object owns.
struct Lent {
    _owner: Py<PyAny>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Lent {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the caller of `Tensor(…)` vouches that these bytes belong to the owner, which
        // is kept alive here, and that it does not change them while they are being saved.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// Its `dtype` is one of `DTYPES`, which are torch's names.
#[pyclass(frozen, module = "abreast._native.store")]
struct Tensor(store::Tensor);

#[pymethods]
impl Tensor {
    #[new]
    fn new(
        dtype: &str,
        shape: Vec<usize>,
        owner: Py<PyAny>,
        address: usize,
        len: usize,
    ) -> PyResult<Self> {
        let dtype = dtypes::named(dtype.as_bytes())
            .ok_or_else(|| PyValueError::new_err(format!("safetensors has no type {dtype}")))?;
        let data = Bytes::from_owner(Lent { _owner: owner, address, len });
        store::Tensor::new(dtype, shape, data).map(Self).map_err(raise)
    }

    #[getter]
    fn dtype(&self) -> PyResult<&'static str> {
        let dtype = self.0.dtype();
        let name = dtypes::names(dtype).map(|(name, _)| name);
        name.ok_or_else(|| CheckpointError::new_err(format!("torch has no type {dtype}")))
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    /// Where its bytes are, for as long as this object lives. They are read-only.
    #[getter]
    fn address(&self) -> usize {
        self.0.data().as_ptr() as usize
    }
}

#[pyclass(frozen, get_all, module = "abreast._native.store")]
struct Typed {
    name: String,
    content: Py<PyAny>,
}

#[pymethods]
impl Typed {
    #[new]
    fn new(name: String, content: Py<PyAny>) -> Self {
        Self { name, content }
    }
}

/// A copy of a value that is in the store's terms already, such as a long history of losses.
#[pyclass(frozen, module = "abreast._native.store")]
struct Plain(Value);

#[pymethods]
impl Plain {
    /// None if anything in `value`, which lies `depth` deep, needs taking apart.
    #[staticmethod]
    fn of(value: &Bound<'_, PyAny>, depth: usize) -> Option<Self> {
        plain(value, depth).map(Self)
    }

    fn value<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, self.0.clone())
    }
}

fn plain(object: &Bound<'_, PyAny>, depth: usize) -> Option<Value> {
    let inner = |item: Bound<'_, PyAny>| plain(&item, depth + 1);
    if depth > store::MAX_DEPTH {
        None
    } else if let Ok(number) = object.cast_exact::<PyFloat>() {
        Some(Value::Float(number.value()))
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        list.iter().map(inner).collect::<Option<_>>().map(Value::List)
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        tuple.iter().map(inner).collect::<Option<_>>().map(Value::Tuple)
    } else if let Ok(dict) = object.cast_exact::<PyDict>() {
        let entries = dict.iter().map(|(key, value)| Some((inner(key)?, inner(value)?)));
        entries.collect::<Option<_>>().map(Value::Dict)
    } else if object.is_none()
        || object.is_exact_instance_of::<PyBool>()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyString>()
    {
        from_python(object).ok()
    } else {
        None
    }
}

/// Python has checked the depth, where it could still name the path.
fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    let items = || object.try_iter()?.map(|item| from_python(&item?)).collect::<PyResult<_>>();
    Ok(if object.is_none() {
        Value::None
    } else if object.is_instance_of::<PyBool>() {
        Value::Bool(object.extract()?)
    } else if object.is_instance_of::<PyInt>() {
        Value::Int(object.extract()?)
    } else if object.is_instance_of::<PyFloat>() {
        Value::Float(object.extract()?)
    } else if object.is_instance_of::<PyString>() {
        Value::Str(object.extract()?)
    } else if object.is_instance_of::<PyList>() {
        Value::List(items()?)
    } else if object.is_instance_of::<PyTuple>() {
        Value::Tuple(items()?)
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let entries =
            dict.iter().map(|(key, value)| Ok((from_python(&key)?, from_python(&value)?)));
        Value::Dict(entries.collect::<PyResult<_>>()?)
    } else if let Ok(tensor) = object.cast::<Tensor>() {
        Value::Tensor(tensor.get().0.clone())
    } else if let Ok(plain) = object.cast::<Plain>() {
        plain.get().0.clone()
    } else if let Ok(typed) = object.cast::<Typed>() {
        let Typed { name, content } = typed.get();
        Value::Typed(name.clone(), Box::new(from_python(content.bind(object.py()))?))
    } else {
        return Err(PyTypeError::new_err(format!("cannot store a {}", object.get_type())));
    })
}

fn to_python<'py>(py: Python<'py>, value: Value) -> PyResult<Bound<'py, PyAny>> {
    let all = |items: Vec<Value>| -> PyResult<Vec<_>> {
        items.into_iter().map(|item| to_python(py, item)).collect()
    };
    match value {
        Value::None => py.None().into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Int(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Str(text) => text.into_bound_py_any(py),
        Value::Tensor(tensor) => Tensor(tensor).into_bound_py_any(py),
        Value::List(items) => all(items)?.into_bound_py_any(py),
        Value::Tuple(items) => PyTuple::new(py, all(items)?)?.into_bound_py_any(py),
        Value::Dict(entries) => {
            let dict = PyDict::new(py);
            for (key, value) in entries {
                dict.set_item(to_python(py, key)?, to_python(py, value)?)?;
            }
            Ok(dict.into_any())
        }
        Value::Typed(name, content) => {
            Typed { name, content: to_python(py, *content)?.unbind() }.into_bound_py_any(py)
        }
        other => Err(PyTypeError::new_err(format!("cannot restore {other}"))),
    }
}

/// A checkpoint's content.
#[pyclass(frozen, get_all, module = "abreast._native.store")]
struct Saved {
    path: PathBuf,
    step: u64,
    epoch: Option<u64>,
    objects: Py<PyAny>,
    receipt: Py<PyAny>,
}

impl Saved {
    fn new(py: Python<'_>, checkpoint: &Checkpoint, state: State) -> PyResult<Self> {
        let objects = to_python(py, Value::dict(state.objects))?.unbind();
        let receipt = to_python(py, Value::List(checkpoint.receipt()))?.unbind();
        let (path, step, epoch) = (checkpoint.path().into(), state.step, state.epoch);
        Ok(Self { path, step, epoch, objects, receipt })
    }
}

#[pyfunction]
fn load(py: Python<'_>, path: PathBuf) -> PyResult<Saved> {
    let checkpoint = Checkpoint::open(path).map_err(raise)?;
    let state = py.detach(|| checkpoint.load()).map_err(raise)?;
    Saved::new(py, &checkpoint, state)
}

#[pyclass(module = "abreast._native.store")]
struct Writer {
    writer: Option<store::Writer>,
    lock_fd: i32,
}

#[pymethods]
impl Writer {
    fn save(&mut self, step: u64, epoch: Option<u64>, objects: &Bound<'_, PyDict>) -> PyResult<()> {
        let py = objects.py();
        let objects =
            objects.iter().map(|(name, value)| Ok((name.extract()?, from_python(&value)?)));
        let state = State { step, epoch, objects: objects.collect::<PyResult<_>>()? };
        let writer = self.open()?;
        py.detach(|| writer.save(state)).map_err(raise)
    }

    fn note(&mut self, entry: &Bound<'_, PyAny>) -> PyResult<()> {
        self.open()?.note(&from_python(entry)?);
        Ok(())
    }

    fn poll(&mut self) -> PyResult<Option<PathBuf>> {
        self.open()?.poll().map_err(raise)
    }

    fn wait(&mut self, py: Python<'_>) -> PyResult<Option<PathBuf>> {
        let writer = self.open()?;
        py.detach(|| writer.wait()).map_err(raise)
    }

    /// Finishes the save in progress and gives up the lock.
    fn close(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        py.detach(move || writer.wait()).map(drop).map_err(raise)
    }

    /// For a forked child, in which the writing thread does not exist and must not be joined.
    /// Returns the lock's descriptor, which is now the caller's to close.
    fn abandon(&mut self) -> Option<i32> {
        self.writer.take().map(std::mem::forget).map(|()| self.lock_fd)
    }
}

impl Writer {
    fn open(&mut self) -> PyResult<&mut store::Writer> {
        self.writer.as_mut().ok_or_else(|| CheckpointError::new_err("the folder has been closed"))
    }
}

/// Locks a folder. Returns its writer, its newest good checkpoint, and a line for each newer one.
#[pyfunction]
#[pyo3(signature = (folder, keep, patience=None))]
fn open(
    py: Python<'_>,
    folder: PathBuf,
    keep: Option<NonZeroUsize>,
    patience: Option<f64>,
) -> PyResult<(Writer, Option<Saved>, Vec<String>)> {
    let patience = patience.map_or(Options::default().patience, Duration::from_secs_f64);
    let options = Options { keep, patience };
    let mut store = py.detach(|| store::Store::open(folder, options)).map_err(raise)?;
    let restored = py.detach(|| store.restore()).map_err(raise)?;
    let notes = restored.notes();
    let saved = restored.newest.map(|(found, state)| Saved::new(py, &found, state)).transpose()?;
    let lock_fd = store.as_fd().as_raw_fd();
    let writer = Writer { writer: Some(store::Writer::new(store)), lock_fd };
    Ok((writer, saved, notes))
}

#[pyclass(module = "abreast._native.store")]
struct Schedule(store::Schedule);

#[pymethods]
impl Schedule {
    /// From the `every` of `abreast.resume`.
    #[new]
    fn new(every: &Bound<'_, PyAny>) -> PyResult<Self> {
        let read = if let Ok(text) = every.extract::<&str>() {
            if let Ok(number) = text.trim().parse::<u64>() {
                return Err(PyValueError::new_err(format!(
                    "every={every:?} could be steps or seconds; write every={number} for steps, or \
                     every=\"{number}s\""
                )));
            }
            let time =
                parse_duration(text).map_err(|why| PyValueError::new_err(why.to_string()))?;
            (!time.is_zero()).then_some(Every::Time(time))
        } else {
            let steps = every.extract::<u128>().ok().filter(|_| !every.is_instance_of::<PyBool>());
            steps.filter(|&n| n > 0).map(|n| Every::Steps(n.try_into().unwrap_or(u64::MAX)))
        };
        read.map(store::Schedule::new).map(Self).ok_or_else(|| {
            PyValueError::new_err(format!(
                "`every` must be a positive number of steps, or a time such as \"10min\"; got \
                 {every:?}"
            ))
        })
    }

    fn saved(&mut self, step: u64) {
        self.0.saved(step);
    }

    fn is_due(&self, step: u64) -> bool {
        self.0.is_due(step)
    }
}

#[pyclass(module = "abreast._native.store")]
struct Drift(store::Drift);

#[pymethods]
impl Drift {
    #[new]
    fn new() -> Self {
        Self(store::Drift::default())
    }

    fn parted(&mut self, first: Vec<f64>, resumed: Vec<f64>, epsilon: f64) -> Option<f64> {
        self.0.parted(first, resumed, epsilon)
    }
}

/// Makes this process ignore SIGTERM, unless its parent or `process` sent it. Python's handlers
/// cannot see the sender, and a blocked signal would stay blocked in programs started from here.
#[pyfunction]
#[allow(unsafe_code)]
fn obey_sigterm_only_from(process: i32) -> PyResult<()> {
    // SAFETY: `getppid` and `_exit` may be called in a signal handler, and the kernel fills in the
    // sender of a SIGTERM.
    unsafe {
        signal_hook_registry::register_sigaction(libc::SIGTERM, move |signal| {
            if [process, libc::getppid()].contains(&signal.si_pid()) {
                libc::_exit(0);
            }
        })?;
    }
    Ok(())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_DEPTH", store::MAX_DEPTH)?;
    module.add("PROGRESS", store::PROGRESS)?;
    module.add("DTYPES", dtypes::all().collect::<Vec<_>>())?;
    module.add_class::<Drift>()?;
    module.add_class::<Plain>()?;
    module.add_class::<Saved>()?;
    module.add_class::<Schedule>()?;
    module.add_class::<Tensor>()?;
    module.add_class::<Typed>()?;
    module.add_class::<Writer>()?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(obey_sigterm_only_from, module)?)?;
    module.add_function(wrap_pyfunction!(open, module)?)
}
