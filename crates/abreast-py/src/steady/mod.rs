//! `abreast._native.steady`: a call on shares that has been planned before.
//!
//! It is a look-up, an unwrap, the call and a wrap. A GPU waits for all that happens here, once for
//! every torch function that a model calls, so nothing here runs Python code of ours. Whatever is
//! new or unusual goes to the functions that the engine has given to [`Dispatcher::connect`].
//!
//! Locks are taken under the GIL and never held while Python code runs, so nobody waits for one.

mod cell;
mod key;
mod plan;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};

use self::cell::{Cell, WeakList};
use self::key::{Key, Table};
use self::plan::Plan;
use crate::record::recorder;

type Object<'py> = Bound<'py, PyAny>;
type Named<'a, 'py> = Option<&'a Bound<'py, PyDict>>;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    version: Py<PyAny>,
    alone: Py<PyList>,
    table_for: Py<PyAny>,
    plan: Py<PyAny>,
    stand_in: Py<PyAny>,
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
    thread: Mutex<Option<ThreadId>>,
    observer: Mutex<Option<Py<PyAny>>>,
    context: AtomicU64,
    trail: AtomicU32,
    cells_made: AtomicU64,
    plans_kept: AtomicU64,
    own_nanos: AtomicU64,
}

/// Shapes that never repeat must not fill the memory. A model needs about a hundred for a shape.
const MOST_PLANS: u64 = 4096;

#[pymethods]
impl Dispatcher {
    #[new]
    fn new(py: Python<'_>) -> Self {
        Self {
            front: OnceLock::new(),
            tables: PyDict::new(py).unbind(),
            stand_ins: PyDict::new(py).unbind(),
            cells: WeakList::default(),
            thread: Mutex::new(Some(thread::current().id())),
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
        if let Ok(plan) = way.cast_exact::<Plan>() {
            return plan.get().run(self, began, func, args, kwargs);
        }
        self.spend(began);
        way.call1((func, args, kwargs.cloned().unwrap_or_else(|| PyDict::new(py))))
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
        if !tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            || !front.is_grad_enabled.bind(py).call0()?.is_truthy()?
        {
            return Ok(tensor.clone());
        }
        if let Some(known) = self.stand_ins.bind(py).get_item(tensor.as_ptr() as usize)? {
            let known = known.cast_into::<PyTuple>()?;
            if front.version.bind(py).call1((tensor,))?.eq(known.get_borrowed_item(1)?)? {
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
        *locked(&self.thread) = belongs.then(|| thread::current().id());
    }

    fn is_here(&self) -> bool {
        *locked(&self.thread) == Some(thread::current().id())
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

    fn set_context(&self, context: u64) {
        self.context.store(context, Relaxed);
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

    /// All besides its arguments that a call's plan depends on.
    fn circumstances(&self, py: Python<'_>) -> PyResult<u64> {
        let front = self.front()?;
        let is_apart = !self.is_here()
            || !front.alone.bind(py).is_empty()
            || front.is_transforming.bind(py).call0()?.is_truthy()?;
        Ok(if is_apart { u64::MAX } else { self.context.load(Relaxed) })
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
            if self.plans_kept.fetch_add(1, Relaxed) >= MOST_PLANS {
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
        share.setattr(intern!(py, "_cell"), cell)?;
        share.setattr(intern!(py, "_spec"), spec)?;
        share.setattr(intern!(py, "_rows"), rows)?;
        share.setattr(intern!(py, "_plain"), py.None())?;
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
    module.add_class::<Plan>()?;
    module.add_class::<Table>()
}
