//! A worker's group, for Python: waits release the GIL and can be interrupted.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use abreast_comm::{Element, Error, Pending, Reduction, Ticket};
use abreast_record::Phase;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::ledger::{Book, Ledger};
use super::raised;
use crate::memory::{Dtype, Lent, Span, overlap, with_element};
use crate::record::recorder;

/// How long a wait lasts before Python's signal handlers get their turn.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "abreast._native.comm")]
pub struct Group {
    inner: Mutex<abreast_comm::Group>,
    pid: u32,
    timeout: Option<Duration>,
    #[pyo3(get)]
    rank: usize,
}

#[pymethods]
impl Group {
    /// Joins through an inherited descriptor, which stays the caller's.
    #[new]
    #[allow(unsafe_code)]
    fn new(fd: RawFd, rank: usize) -> PyResult<Self> {
        if fd < 0 {
            return Err(PyValueError::new_err(format!("{fd} is no file descriptor")));
        }
        // SAFETY: The descriptor is used only during this call, and only once it has proved to be
        // a segment's. A closed one makes that proof fail.
        Self::join(unsafe { BorrowedFd::borrow_raw(fd) }, rank, None)
    }

    /// Joins through a `Segment`'s ticket. With `timeout`, in seconds, a longer wait is an error.
    #[staticmethod]
    #[pyo3(signature = (ticket, rank, timeout=None))]
    fn open(ticket: &str, rank: usize, timeout: Option<f64>) -> PyResult<Self> {
        let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Self::join(ticket.parse::<Ticket>()?.open()?.as_fd(), rank, timeout)
    }

    #[getter]
    fn workers(&self, py: Python<'_>) -> PyResult<usize> {
        self.run(py, "counting workers", |group| Ok(group.workers()))
    }

    fn keep(&self, py: Python<'_>, workers: usize, tag: &str) -> PyResult<()> {
        self.run(py, tag, |group| group.keep(workers, tag))
    }

    fn cores(&self, py: Python<'_>) -> PyResult<usize> {
        self.run(py, "counting cores", |group| Ok(group.cores()))
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<usize> {
        self.run(py, "counting who waits", |group| Ok(group.waiting()))
    }

    fn ledger(&self, py: Python<'_>, book: &Book, alone: Py<PyList>) -> PyResult<Ledger> {
        let own = self.run(py, "opening the ledger", |group| Ok(group.ledger(book.0.clone())))?;
        Ok(Ledger::new(own, self.rank, alone))
    }

    fn barrier(&self, py: Python<'_>, tag: &str) -> PyResult<()> {
        self.run(py, tag, |group| group.barrier(tag))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        span: Span,
        dtype: &Dtype,
        reduction: &str,
        tag: &str,
    ) -> PyResult<()> {
        let reduction = match reduction {
            "sum" => Reduction::Sum,
            "product" => Reduction::Product,
            "min" => Reduction::Min,
            "max" => Reduction::Max,
            "and" => Reduction::BitAnd,
            "or" => Reduction::BitOr,
            "xor" => Reduction::BitXor,
            other => return Err(PyValueError::new_err(format!("{other:?} is no reduction"))),
        };
        with_element!(dtype, T => {
            let mut buffers = [Lent::<T>::new(span)?];
            self.run(py, tag, |group| group.reduce(&mut buffers, reduction, dtype.tag(tag)))
        })
    }

    /// `owner` keeps the memory alive, and is held until the sum is over even if nobody waits.
    fn start_sum(
        &self,
        py: Python<'_>,
        spans: Vec<Span>,
        owner: Py<PyAny>,
        dtype: &Dtype,
        spare_core: bool,
        tag: &str,
    ) -> PyResult<PendingSum> {
        let owner = Arc::new(owner);
        let sum: Box<dyn Summing> = with_element!(dtype, T => {
            let lent = Lent::<T>::all(&spans)?;
            let held = |lent: &Lent<T>| Held { lent: lent.clone(), _owner: Arc::clone(&owner) };
            let pending = self.run(py, tag, |group| {
                group.start_sum(lent.iter().map(held).collect(), spare_core, dtype.tag(tag))
            })?;
            Ok(Box::new(pending) as Box<dyn Summing>)
        })?;
        Ok(PendingSum { sum: Some(sum).into(), tag: tag.to_owned() })
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        span: Span,
        dtype: &Dtype,
        root: usize,
        tag: &str,
    ) -> PyResult<()> {
        let mut bytes = Lent::<u8>::new(span)?;
        self.run(py, tag, |group| group.broadcast(bytes.as_mut(), root, dtype.tag(tag)))
    }

    #[allow(clippy::too_many_arguments)]
    fn gather(
        &self,
        py: Python<'_>,
        local: Span,
        into: Span,
        dtype: &Dtype,
        rows: usize,
        mut counts: Vec<usize>,
        tag: &str,
    ) -> PyResult<()> {
        counts.iter_mut().for_each(|count| *count = count.saturating_mul(dtype.bytes));
        let (given, mut whole) = (Lent::<u8>::new(local)?, Lent::<u8>::new(into)?);
        let copy = overlap(local, into).then(|| given.as_ref().to_vec());
        let given = copy.as_deref().unwrap_or_else(|| given.as_ref());
        self.run(py, tag, |group| {
            let done = group.gather(given, whole.as_mut(), rows, &counts, dtype.tag(tag));
            done.map_err(|error| match error {
                Error::Length { argument: argument @ ("local" | "into"), expected, found } => {
                    let width = dtype.bytes;
                    Error::Length { argument, expected: expected / width, found: found / width }
                }
                other => other,
            })
        })
    }

    fn exchange<'py>(
        &self,
        py: Python<'py>,
        message: &[u8],
        tag: &str,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let messages = self.run(py, tag, |group| group.exchange(message, tag))?;
        Ok(messages.into_iter().map(|message| PyBytes::new(py, &message)).collect())
    }
}

impl Group {
    fn join(fd: BorrowedFd<'_>, rank: usize, timeout: Option<Duration>) -> PyResult<Self> {
        let joined = abreast_comm::Group::join(fd, rank);
        let mut group = joined.map_err(|error| raised(error, "joining the other workers"))?;
        group.set_timeout(Some(SIGNAL_INTERVAL));
        Ok(Self { inner: Mutex::new(group), pid: std::process::id(), timeout, rank })
    }

    /// Calls a collective until the others come. A call that timed out has left no trace, so a
    /// signal handler may raise, or even call a collective of its own.
    fn run<R: Send>(
        &self,
        py: Python<'_>,
        tag: &str,
        mut collective: impl FnMut(&mut abreast_comm::Group) -> Result<R, Error> + Send,
    ) -> PyResult<R> {
        // A fork may have copied the lock while it was held.
        if self.pid != std::process::id() {
            return Err(raised(Error::Forked { rank: self.rank }, tag));
        }
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let lock = || self.inner.lock().unwrap_or_else(PoisonError::into_inner);
            let mark = recorder().begin();
            let (outcome, waited) = py.detach(|| {
                let mut group = lock();
                (collective(&mut group), group.take_waited())
            });
            recorder().waited(waited);
            recorder().end(mark, Phase::Exchange);
            match outcome {
                Err(Error::TimedOut) if deadline.is_none_or(|at| Instant::now() < at) => {
                    py.check_signals()?;
                }
                Err(error) => {
                    // A Ctrl-C that has ended another worker is why this one must stop too.
                    py.check_signals()?;
                    return Err(raised(error, tag));
                }
                Ok(result) => return Ok(result),
            }
        }
    }
}

struct Held<T> {
    lent: Lent<T>,
    _owner: Arc<Py<PyAny>>,
}

impl<T: Element> AsMut<[T]> for Held<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self.lent.as_mut()
    }
}

/// A [`Pending`] of any element type.
trait Summing: Send {
    fn is_over_within(&mut self, limit: Duration) -> bool;
    fn outcome(self: Box<Self>) -> Result<(), Error>;
}

impl<R: Send> Summing for Pending<R> {
    fn is_over_within(&mut self, limit: Duration) -> bool {
        Pending::is_over_within(self, limit)
    }

    fn outcome(self: Box<Self>) -> Result<(), Error> {
        self.wait().map(drop)
    }
}

#[pyclass(module = "abreast._native.comm")]
pub struct PendingSum {
    /// The lock is only there to make the class `Sync`.
    sum: Mutex<Option<Box<dyn Summing>>>,
    tag: String,
}

#[pymethods]
impl PendingSum {
    fn wait(&mut self, py: Python<'_>) -> PyResult<()> {
        let slot = self.sum.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(sum) = slot {
            while !sum.is_over_within(Duration::ZERO) {
                recorder()
                    .spend(Phase::Exchange, || py.detach(|| sum.is_over_within(SIGNAL_INTERVAL)));
                py.check_signals()?;
            }
        }
        slot.take().map_or(Ok(()), Summing::outcome).map_err(|error| raised(error, &self.tag))
    }
}
