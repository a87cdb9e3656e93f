//! `abreast._native.steady`: a call on shares that has been planned before.
//!
//! It is a look-up, an unwrap, the call and a wrap. A GPU waits for all that happens here, once for
//! every torch function that a model calls, so nothing here runs Python code of ours. Whatever is
//! new or unusual goes to the functions that the engine has given to [`Dispatcher::connect`].
//!
//! Locks are taken under the GIL and never held while Python code runs, so nobody waits for one.

mod cell;
mod field;
mod gate;
mod key;
mod method;
mod plan;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyType};

use self::cell::{Cell, WeakList};
use self::field::Field;
use self::gate::Gate;
use self::key::{Key, Table};
use self::method::Method;
use self::plan::Plan;
use crate::record::recorder;

type Object<'py> = Bound<'py, PyAny>;
type Named<'a, 'py> = Option<&'a Bound<'py, PyDict>>;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other thread has had, and never 0.
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static OWN: u64 = NEXT.fetch_add(1, Relaxed));
    OWN.with(|own| *own)
}

/// What the dispatcher needs of torch and of the engine. The stub says what each is.
#[derive(FromPyObject)]
pub struct Front {
    share: Py<PyType>,
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    device: Py<PyType>,
    generator: Py<PyType>,
    constants: Py<PyTuple>,
    strided: Py<PyAny>,
    make_wrapper: Py<PyAny>,
    guard_memory: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    is_transforming: Py<PyAny>,
    is_autocasting: Py<PyAny>,
    has_modes: Py<PyAny>,
    bind: Py<PyAny>,
    cell: Field,
    spec: Field,
    rows: Field,
    plain: Field,
    version: Field,
    requires_grad: Field,
    layout: Field,
    shape: Field,
    dtype: Field,
    is_cpu: Field,
    stride: Py<PyAny>,
    compiler: Py<PyAny>,
    current_frame: Py<PyAny>,
    module_call: Py<PyAny>,
    call_plainly: Py<PyString>,
    parameters: Py<PyString>,
    backward_hooks: Py<PyString>,
    overrides: Vec<Py<PyString>>,
    global_hooks: Vec<Py<PyAny>>,
    alone: Py<PyList>,
    table_for: Py<PyAny>,
    plan: Py<PyAny>,
    stand_in: Py<PyAny>,
    most_plans: u64,
}

/// Runs the calls on shares of one worker, and counts what the workers later compare.
#[pyclass(frozen, module = "abreast._native.steady")]
pub struct Dispatcher {
    front: OnceLock<Front>,
    #[pyo3(get)]
    tables: Py<PyDict>,
    #[pyo3(get)]
    stand_ins: Py<PyDict>,
    cells: WeakList,
    thread: AtomicU64,
    is_steady: AtomicBool,
    observer: Mutex<Option<Py<PyAny>>>,
    context: AtomicU64,
    trail: AtomicU32,
    cells_made: AtomicU64,
    plans_kept: AtomicU64,
    own_nanos: AtomicU64,
}

#[pymethods]
impl Dispatcher {
    #[new]
    fn new(py: Python<'_>) -> Self {
        Self {
            front: OnceLock::new(),
            tables: PyDict::new(py).unbind(),
            stand_ins: PyDict::new(py).unbind(),
            cells: WeakList::default(),
            thread: AtomicU64::new(this_thread()),
            is_steady: AtomicBool::default(),
            observer: Mutex::default(),
            context: AtomicU64::default(),
            trail: AtomicU32::default(),
            cells_made: AtomicU64::default(),
            plans_kept: AtomicU64::default(),
            own_nanos: AtomicU64::default(),
        }
    }

    fn connect(&self, front: Front) -> PyResult<()> {
        self.front.set(front).map_err(|_| PyRuntimeError::new_err("it is connected already"))
    }

    /// Has the signature of `__torch_function__`.
    #[pyo3(signature = (func, _types, args, kwargs = None))]
    fn call<'py>(
        &self,
        func: &Object<'py>,
        _types: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        let (py, front, began) = (func.py(), self.front()?, Instant::now());
        let kwargs = kwargs.filter(|kwargs| !kwargs.is_empty());
        let table = self.table(func)?;
        let way = match &table.get().handler {
            Some(handler) => handler.bind(py).clone(),
            None => {
                let key = Key::of(front, self.circumstances(py)?, table.get(), args, kwargs);
                match key.as_ref().and_then(|key| table.get().find(py, key)) {
                    Some(way) => way,
                    None => self.plan(table.get(), key, func, args, kwargs)?,
                }
            }
        };
        self.follow(&way, began, func, args, kwargs)
    }

    fn run<'py>(
        &self,
        plan: &Plan,
        func: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        plan.run(self, Instant::now(), func, args, Some(kwargs).filter(|named| !named.is_empty()))
    }

    fn table<'py>(&self, func: &Object<'py>) -> PyResult<Bound<'py, Table>> {
        let (py, tables) = (func.py(), self.tables.bind(func.py()));
        if let Some(table) = tables.get_item(func)? {
            return Ok(table.cast_into()?);
        }
        let table = self.front()?.table_for.bind(py).call1((func,))?;
        tables.set_item(func, &table)?;
        Ok(table.cast_into()?)
    }

    /// The tensor by which a whole one takes part in a call on rows.
    fn used<'py>(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, front) = (tensor.py(), self.front()?);
        if !front.requires_grad.of(tensor)?.is_truthy()?
            || !front.is_grad_enabled.bind(py).call0()?.is_truthy()?
        {
            return Ok(tensor.clone());
        }
        if let Some(known) = self.stand_ins.bind(py).get_item(tensor.as_ptr() as usize)? {
            let known = known.cast_into::<PyTuple>()?;
            if front.version.of(tensor)?.eq(known.get_borrowed_item(1)?)? {
                return known.get_item(2);
            }
        }
        front.stand_in.bind(py).call1((tensor,))
    }

    /// A new cell that holds `rows`, or nothing if they are None.
    fn cell<'py>(
        &self,
        rows: &Object<'py>,
        spec: &Object<'py>,
        origin: Py<PyAny>,
    ) -> PyResult<Bound<'py, Cell>> {
        let number = self.cells_made.fetch_add(u64::from(!rows.is_none()), Relaxed);
        let cell = Bound::new(rows.py(), Cell::new(rows, spec, origin, number))?;
        if !rows.is_none() {
            self.cells.add(&cell)?;
        }
        Ok(cell)
    }

    fn share<'py>(
        &self,
        kind: &Object<'py>,
        cell: &Bound<'py, Cell>,
        spec: &Object<'py>,
        rows: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        self.wrap(&plan::wrapper_arguments(kind, spec)?, cell, spec, rows)
    }

    fn cut_cells<'py>(&self, py: Python<'py>) -> Vec<Object<'py>> {
        self.cells.keep(py, |cell| cell.cast::<Cell>().is_ok_and(|cell| cell.borrow().is_cut(py)))
    }

    fn mark(&self, digest: u32) {
        self.trail.store(self.trail().wrapping_mul(31).wrapping_add(digest), Relaxed);
    }

    fn forget_plans(&self, py: Python<'_>) {
        self.plans_kept.store(0, Relaxed);
        self.tables.bind(py).clear();
    }

    /// Makes the calling thread, or none, the one whose calls are split.
    fn belong_here(&self, belongs: bool) {
        self.thread.store(if belongs { this_thread() } else { 0 }, Relaxed);
    }

    fn is_here(&self) -> bool {
        self.thread.load(Relaxed) == this_thread()
    }

    fn observe(&self, observer: Option<Py<PyAny>>) {
        let _earlier = std::mem::replace(&mut *locked(&self.observer), observer);
    }

    /// Tells the recorder of the time spent here since the last call, and returns its seconds.
    fn account(&self) -> f64 {
        let time = Duration::from_nanos(self.own_nanos.swap(0, Relaxed));
        recorder().spent_on_its_own(time);
        time.as_secs_f64()
    }

    fn set_context(&self, context: u64, is_steady: bool) {
        self.context.store(context, Relaxed);
        self.is_steady.store(is_steady, Relaxed);
    }

    #[getter]
    fn trail(&self) -> u32 {
        self.trail.load(Relaxed)
    }

    #[getter]
    fn cells_made(&self) -> u64 {
        self.cells_made.load(Relaxed)
    }

    /// Puts the counts right after the workers have taken different paths.
    fn restart(&self, cells_made: u64) {
        self.trail.store(0, Relaxed);
        self.cells_made.store(cells_made, Relaxed);
    }
}

impl Dispatcher {
    fn front(&self) -> PyResult<&Front> {
        self.front.get().ok_or_else(|| PyRuntimeError::new_err("it is not connected yet"))
    }

    /// Makes a call that torch has not seen, if torch would only hand it to [`Self::call`].
    /// Unless it `may_plan`, it makes only one of a kind that torch has handed over before.
    fn call_directly<'py>(
        &self,
        func: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
        may_plan: bool,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, front, began) = (func.py(), self.front()?, Instant::now());
        if front.has_modes.bind(py).call0()?.is_truthy()? {
            return Ok(None);
        }
        let (kwargs, table) = (kwargs.filter(|kwargs| !kwargs.is_empty()), self.table(func)?);
        let key = Key::of(front, self.circumstances(py)?, table.get(), args, kwargs);
        let Some(key) = key.filter(|key| !key.has_own_types) else { return Ok(None) };
        let way = match table.get().find(py, &key) {
            Some(way) => way,
            None if may_plan => self.plan(table.get(), Some(key), func, args, kwargs)?,
            None => return Ok(None),
        };
        self.follow(&way, began, func, args, kwargs).map(Some)
    }

    fn follow<'py>(
        &self,
        way: &Object<'py>,
        began: Instant,
        func: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        if let Ok(plan) = way.cast_exact::<Plan>() {
            return plan.get().run(self, began, func, args, kwargs);
        }
        self.spend(began);
        way.call1((func, args, kwargs.cloned().unwrap_or_else(|| PyDict::new(func.py()))))
    }

    /// Whether a model's own code is running here, and no module has anything to be told.
    fn is_steady(&self, py: Python<'_>) -> bool {
        let is_in_company = self.front.get().is_some_and(|front| front.alone.bind(py).is_empty());
        self.is_steady.load(Relaxed) && self.is_here() && is_in_company
    }

    /// All besides its arguments that a call's plan depends on.
    fn circumstances(&self, py: Python<'_>) -> PyResult<u64> {
        let front = self.front()?;
        let is_apart = !self.is_here()
            || !front.alone.bind(py).is_empty()
            || front.is_transforming.bind(py).call0()?.is_truthy()?;
        let casts = u64::from(front.is_autocasting.bind(py).call0()?.is_truthy()?);
        Ok(if is_apart { u64::MAX } else { self.context.load(Relaxed) << 1 | casts })
    }

    fn plan<'py>(
        &self,
        table: &Table,
        key: Option<Key<'py>>,
        func: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        let py = func.py();
        let named = kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
        let way = self.front()?.plan.bind(py).call1((func, args, named))?;
        if let Some(key) = key {
            table.keep(key, &way);
            if self.plans_kept.fetch_add(1, Relaxed) >= self.front()?.most_plans {
                self.forget_plans(py);
            }
        }
        Ok(way)
    }

    fn wrap<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        cell: &Bound<'py, Cell>,
        spec: &Object<'py>,
        rows: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (py, front) = (rows.py(), self.front()?);
        let share = front.make_wrapper.bind(py).call1(arguments)?;
        front.guard_memory.bind(py).call1((&share,))?;
        front.cell.set(&share, cell)?;
        front.spec.set(&share, spec)?;
        front.rows.set(&share, rows)?;
        front.plain.set(&share, py.None().bind(py))?;
        cell.borrow().shares.add(&share)?;
        Ok(share)
    }

    fn spend(&self, since: Instant) {
        self.own_nanos.fetch_add(since.elapsed().as_nanos() as u64, Relaxed);
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Cell>()?;
    module.add_class::<Dispatcher>()?;
    module.add_class::<Gate>()?;
    module.add_class::<Method>()?;
    module.add_class::<Plan>()?;
    module.add_class::<Table>()
}
