//! This process's recorder, for Python. Until `open` has found a run, every call does nothing.

use std::sync::{LazyLock, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use abreast_record::{Event, FOLDER_VARIABLE, Mark, Recorder};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::pyclass::{PyTraverseError, PyVisit};
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

/// With the thread that runs the script. It is used under the GIL, so no fork copies a held lock.
static OPENED: OnceLock<(Recorder, ThreadId)> = OnceLock::new();

pub fn recorder() -> &'static Recorder {
    static OFF: LazyLock<Recorder> = LazyLock::new(Recorder::default);
    OPENED.get().map_or_else(|| &*OFF, |(recorder, _)| recorder)
}

#[pyclass(frozen, from_py_object, module = "abreast._native.record")]
#[derive(Clone, Copy)]
enum Phase {
    #[pyo3(name = "MODEL")]
    Model,
    #[pyo3(name = "EXCHANGE")]
    Exchange,
    #[pyo3(name = "DATA")]
    Data,
    #[pyo3(name = "WHOLE")]
    Whole,
    #[pyo3(name = "SAVING")]
    Saving,
    #[pyo3(name = "OWN")]
    Own,
}

/// Times a `with` block. The block may still change its phase.
#[pyclass(module = "abreast._native.record")]
struct Spending {
    #[pyo3(get, set)]
    phase: Phase,
    mark: Option<Mark>,
}

#[pymethods]
impl Spending {
    #[new]
    fn new(phase: Phase) -> Self {
        // A thread that fetches batches ahead keeps nobody waiting. Autograd's threads do.
        let is_waited_for = |(_, script): &(_, ThreadId)| {
            !matches!(phase, Phase::Data) || *script == thread::current().id()
        };
        let opened = OPENED.get().filter(|opened| is_waited_for(opened));
        Self { phase, mark: opened.map(|(recorder, _)| recorder.begin()) }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_error))]
    fn __exit__(&mut self, _error: &Bound<'_, PyTuple>) {
        self.end();
    }

    /// Instead of ending: another worker loaded a batch for `seconds` while this one waited.
    fn loaded_elsewhere(&mut self, seconds: f64) {
        if let (Some(mark), Ok(time)) = (self.mark.take(), Duration::try_from_secs_f64(seconds)) {
            recorder().waited_for_data(mark, time);
        }
    }

    fn end(&mut self) {
        let phase = match self.phase {
            Phase::Model => abreast_record::Phase::Model,
            Phase::Exchange => abreast_record::Phase::Exchange,
            Phase::Data => abreast_record::Phase::Data,
            Phase::Whole => abreast_record::Phase::Whole,
            Phase::Saving => abreast_record::Phase::Saving,
            Phase::Own => abreast_record::Phase::Own,
        };
        if let Some(mark) = self.mark.take() {
            recorder().end(mark, phase);
        }
    }
}

/// A function or method whose calls are timed. Unlike a wrapper written in Python, it adds no
/// frame to tracebacks and warnings.
#[pyclass(frozen, module = "abreast._native.record")]
struct Timed {
    #[pyo3(get, name = "__wrapped__")]
    function: Py<PyAny>,
    phase: Phase,
    before: Option<Py<PyAny>>,
    after: Py<PyAny>,
}

#[pymethods]
impl Timed {
    /// `after` gets the result and the keyword arguments of each call that returns.
    #[new]
    fn new(function: Py<PyAny>, phase: Phase, before: Option<Py<PyAny>>, after: Py<PyAny>) -> Self {
        Self { function, phase, before, after }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let (py, mut spending) = (args.py(), Spending::new(self.phase));
        if let Some(before) = &self.before {
            forgive(py, before.call0(py))?;
        }
        let result = self.function.call(py, args, kwargs).and_then(|result| {
            forgive(py, self.after.call1(py, (&result, kwargs))).map(|()| result)
        });
        spending.end();
        result
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Bound<'py, PyAny>>,
        _owner: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static METHOD: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        match instance {
            Some(instance) => {
                METHOD.import(this.py(), "types", "MethodType")?.call1((this, instance))
            }
            None => Ok(this.into_any()),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        [Some(&self.function), self.before.as_ref(), Some(&self.after)]
            .into_iter()
            .try_for_each(|held| visit.call(held))
    }

    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<Py<PyAny>> {
        self.function.getattr(py, name)
    }
}

/// Recording never fails a script. But Ctrl-C, or an exit from a signal handler, must get through.
fn forgive(py: Python<'_>, outcome: PyResult<Py<PyAny>>) -> PyResult<()> {
    outcome.err().filter(|error| !error.is_instance_of::<PyException>(py)).map_or(Ok(()), Err)
}

/// Starts to record, if the launcher has named a folder. Returns whether it has.
#[pyfunction]
fn open() -> bool {
    OPENED.get_or_init(|| (Recorder::from_environment(), thread::current().id())).0.is_on()
}

#[pyfunction]
fn exchanged(nbytes: u64) {
    recorder().exchanged(nbytes);
}

#[pyfunction]
fn device_memory(nbytes: u64) {
    recorder().device_memory(nbytes);
}

/// Records an event, given as its line in the log would be, but for the time.
#[pyfunction]
fn event(json: &str) -> PyResult<()> {
    let event: Event = serde_json::from_str(json)
        .map_err(|error| PyValueError::new_err(format!("this is no event: {error}")))?;
    recorder().event(event);
    Ok(())
}

#[pyfunction]
fn flush() {
    recorder().flush();
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("FOLDER_VARIABLE", FOLDER_VARIABLE)?;
    module.add_class::<Phase>()?;
    module.add_class::<Spending>()?;
    module.add_class::<Timed>()?;
    module.add_function(wrap_pyfunction!(open, module)?)?;
    module.add_function(wrap_pyfunction!(exchanged, module)?)?;
    module.add_function(wrap_pyfunction!(device_memory, module)?)?;
    module.add_function(wrap_pyfunction!(event, module)?)?;
    module.add_function(wrap_pyfunction!(flush, module)?)
}
