//! `abreast._native.comm`: the shared-memory collectives.

mod clock;
mod group;
mod ledger;
mod parcel;

use std::os::fd::AsFd;

use abreast_comm::{Error, Ticket};
use pyo3::exceptions::{PyTimeoutError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(abreast._errors, AbreastError);
pyo3::import_exception!(abreast._errors, WorkerLost);
pyo3::create_exception!(
    abreast._native.comm,
    Mismatch,
    pyo3::exceptions::PyException,
    "The workers called different collectives. Its argument lists each one's tag and collective."
);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Mismatch", module.py().get_type::<Mismatch>())?;
    module.add_class::<Segment>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<group::PendingSum>()?;
    module.add_class::<ledger::Book>()?;
    module.add_class::<ledger::Ledger>()?;
    module.add_class::<clock::Clock>()?;
    module.add_class::<parcel::Parcel>()?;
    module.add_class::<parcel::Contents>()?;
    module.add_class::<crate::memory::Dtype>()
}

/// The shared memory of a new group, for workers that no supervisor has given one.
#[pyclass(frozen, module = "abreast._native.comm")]
struct Segment(abreast_comm::Segment);

#[pymethods]
impl Segment {
    #[new]
    fn new(workers: usize) -> PyResult<Self> {
        Ok(Self(abreast_comm::Segment::create(workers)?))
    }

    /// What `Group.open` takes. It is good on this machine while this object lives.
    fn ticket(&self) -> PyResult<String> {
        Ok(Ticket::new(self.0.as_fd())?.to_string())
    }
}

fn raised(error: Error, tag: &str) -> PyErr {
    match error {
        Error::OutOfStep { attempts } => {
            let attempts = attempts.into_iter().map(|attempt| (attempt.tag, attempt.collective));
            Mismatch::new_err((attempts.collect::<Vec<_>>(),))
        }
        Error::WorkerLost { .. } => {
            WorkerLost::new_err(format!("{error}, but is needed for: {tag}"))
        }
        Error::TimedOut => PyTimeoutError::new_err(format!("{error} for: {tag}")),
        Error::NoSuchWorker { .. } | Error::Length { .. } | Error::Undefined { .. } => {
            PyValueError::new_err(format!("{tag}: {error}"))
        }
        _ => AbreastError::new_err(format!("{tag}: {error}")),
    }
}
