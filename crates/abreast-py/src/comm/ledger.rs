//! The meetings at which one worker acts for all: waits release the GIL and can be interrupted.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use abreast_comm::{Terms, Turn, Visit};
use abreast_record::Phase;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::WorkerLost;
use crate::record::recorder;

#[pyclass(frozen, module = "abreast._native.comm")]
pub struct Book(pub Arc<abreast_comm::Book>);

#[pymethods]
impl Book {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(abreast_comm::Book::create()?.into()))
    }

    #[staticmethod]
    fn open(ticket: &str) -> PyResult<Self> {
        Ok(Self(abreast_comm::Book::open(&ticket.parse()?)?.into()))
    }

    fn ticket(&self) -> PyResult<String> {
        Ok(self.0.ticket()?.to_string())
    }
}

/// The stub describes its methods.
#[pyclass(frozen, module = "abreast._native.comm")]
pub struct Ledger {
    /// Only `thread` uses it, and holds the lock while no Python code runs.
    inner: Mutex<abreast_comm::Ledger>,
    rank: usize,
    thread: ThreadId,
    alone: Py<PyList>,
    is_open: AtomicBool,
    /// A signal's handler or a finalizer may run in the middle of a meeting.
    is_busy: AtomicBool,
}

#[pymethods]
impl Ledger {
    pub fn is_in_step(&self, py: Python<'_>) -> bool {
        self.is_open.load(Relaxed)
            && thread::current().id() == self.thread
            && !self.is_busy.load(Relaxed)
            && self.alone.bind(py).is_empty()
            && self.inner().workers() > 1
    }

    fn close(&self) {
        self.is_open.store(false, Relaxed);
    }

    fn has_ended(&self, rank: usize) -> bool {
        self.inner().has_ended(rank)
    }

    fn meet<'py>(
        &self,
        site: i64,
        job: i64,
        terms: (Option<usize>, bool, f64, bool),
        work: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(usize, Bound<'py, PyBytes>)>> {
        let (actor, gathers, patience, may_diverge) = terms;
        let (py, patience) = (work.py(), Duration::from_secs_f64(patience));
        let terms = Terms { actor, gathers, patience, may_diverge };
        let attend = || self.attend(py, site as u64, job as u64, terms);
        match recorder().spend(Phase::Exchange, attend)? {
            (visit, Turn::Act { is_unanimous }) => {
                let result = work.call1((is_unanimous,))?.cast_into::<PyBytes>()?;
                let inner = self.inner();
                inner.post(&visit, inner.write(result.as_bytes())?);
                Ok(Some((self.rank, result)))
            }
            (_, Turn::Take { actor, value, .. }) => {
                let bytes = self.inner().read(value)?;
                Ok(Some((actor, PyBytes::new(py, &bytes))))
            }
            (_, Turn::Missed) => Ok(None),
            (_, Turn::Lost(rank)) => {
                Err(WorkerLost::new_err(format!("worker {rank} has ended while it acted for all")))
            }
        }
    }
}

impl Ledger {
    pub fn new(inner: abreast_comm::Ledger, rank: usize, alone: Py<PyList>) -> Self {
        let (thread, is_open, is_busy) = (thread::current().id(), true.into(), false.into());
        Self { inner: inner.into(), rank, thread, alone, is_open, is_busy }
    }

    pub fn inner(&self) -> MutexGuard<'_, abreast_comm::Ledger> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn attend(
        &self,
        py: Python<'_>,
        site: u64,
        job: u64,
        terms: Terms,
    ) -> PyResult<(Visit, Turn)> {
        let visit = self.inner().arrive(site, job, terms);
        self.is_busy.store(true, Relaxed);
        let turn = loop {
            if let Some(turn) = self.inner().look(&visit) {
                break Ok(turn);
            }
            py.detach(|| visit.pause());
            if let Err(error) = py.check_signals() {
                self.inner().withdraw();
                break Err(error);
            }
        };
        self.is_busy.store(false, Relaxed);
        Ok((visit, turn?))
    }
}
