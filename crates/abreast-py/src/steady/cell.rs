//! The memory that a share and its views have in common.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use smallvec::SmallVec;

use super::{Object, locked};

/// Objects that it doesn't keep alive.
#[derive(Default)]
pub struct WeakList(Mutex<SmallVec<[Py<PyWeakrefReference>; 2]>>);

impl WeakList {
    /// Short lists are not worth sweeping.
    const FIRST_SWEEP: usize = 64;

    pub fn add(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, weak) = (object.py(), PyWeakrefReference::new(object)?.unbind());
        let mut list = locked(&self.0);
        if list.len() == list.capacity() && list.len() >= Self::FIRST_SWEEP {
            list.retain(|weak| weak.bind(py).upgrade().is_some());
            let alive = list.len();
            list.reserve(alive);
        }
        list.push(weak);
        Ok(())
    }

    /// Those that are alive and `wanted`, oldest first. It forgets the others.
    pub fn keep<'py>(
        &self,
        py: Python<'py>,
        wanted: impl Fn(&Object<'py>) -> bool,
    ) -> Vec<Object<'py>> {
        let mut kept = Vec::new();
        locked(&self.0)
            .retain(|weak| weak.bind(py).upgrade().filter(&wanted).map(|o| kept.push(o)).is_some());
        kept
    }
}

/// The stub describes its fields.
#[pyclass(weakref, module = "abreast._native.steady")]
pub struct Cell {
    #[pyo3(get, set)]
    rows: Py<PyAny>,
    #[pyo3(get)]
    spec: Py<PyAny>,
    #[pyo3(get)]
    pub origin: Py<PyAny>,
    #[pyo3(get, set)]
    history: Py<PyAny>,
    #[pyo3(get)]
    number: u64,
    #[pyo3(get, set)]
    pub was_read: bool,
    pub shares: WeakList,
}

impl Cell {
    pub fn new(rows: &Object<'_>, spec: &Object<'_>, origin: Py<PyAny>, number: u64) -> Self {
        Self {
            history: rows.py().None(),
            rows: rows.clone().unbind(),
            spec: spec.clone().unbind(),
            origin,
            number,
            was_read: false,
            shares: WeakList::default(),
        }
    }

    pub fn is_cut(&self, py: Python<'_>) -> bool {
        !self.rows.is_none(py)
    }
}

#[pymethods]
impl Cell {
    fn shares<'py>(this: &Bound<'py, Self>) -> Vec<Object<'py>> {
        let py = this.py();
        let is_on_it = |share: &Object<'py>| share.getattr("_cell").is_ok_and(|cell| cell.is(this));
        let alive = this.borrow().shares.keep(py, |_| true);
        alive.into_iter().filter(is_on_it).collect()
    }

    fn adopt(&self, share: &Object<'_>) -> PyResult<()> {
        self.shares.keep(share.py(), |other| !other.is(share));
        self.shares.add(share)
    }
}
