//! A clock that reads the same on all workers, and is cheap enough for a hot loop.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use abreast_comm::{Terms, Turn};
use pyo3::prelude::*;
use pyo3::types::PyFloat;
use pyo3::{IntoPyObjectExt, intern};

use super::ledger::Ledger;

/// The lead reads it without waiting, unless it is thousands of readings ahead.
const LEADS_PATIENCE: Duration = Duration::from_secs(2);
/// A follower that is further ahead of the lead than this reads it for all.
const FOLLOWERS_PATIENCE: Duration = Duration::from_millis(10);
/// A helper such as `def now()` is told apart by its callers, up to so many.
const FRAMES: usize = 4;
/// Code that is made anew all the time must not fill the memory.
const MOST_CODES: usize = 1 << 14;

struct Sharing {
    ledger: Py<Ledger>,
    patience: Duration,
    current_frame: Py<PyAny>,
    digest_of: Py<PyAny>,
    /// By a code object's address, which is kept from being used again.
    digests: Mutex<HashMap<usize, (Py<PyAny>, u64)>>,
}

static SHARING: OnceLock<Sharing> = OnceLock::new();

/// The stub describes its methods.
#[pyclass(frozen, dict, module = "abreast._native.comm")]
pub struct Clock(Py<PyAny>);

#[pymethods]
impl Clock {
    #[new]
    fn new(plain: Py<PyAny>) -> Self {
        Self(plain)
    }

    #[staticmethod]
    fn share(ledger: Py<Ledger>, leads: bool, current_frame: Py<PyAny>, digest_of: Py<PyAny>) {
        let patience = if leads { LEADS_PATIENCE } else { FOLLOWERS_PATIENCE };
        let digests = Mutex::default();
        SHARING.get_or_init(|| Sharing { ledger, patience, current_frame, digest_of, digests });
    }

    #[pyo3(signature = (skipped = 0, /))]
    fn __call__<'py>(&self, py: Python<'py>, skipped: usize) -> PyResult<Bound<'py, PyAny>> {
        let own = self.0.bind(py).call0()?;
        let Some(sharing) = SHARING.get().filter(|s| s.ledger.get().is_in_step(py)) else {
            return Ok(own);
        };
        let Some(site) = sharing.site(py, skipped)? else { return Ok(own) };
        let (ledger, is_float) = (sharing.ledger.get(), own.is_instance_of::<PyFloat>());
        let terms =
            Terms { actor: None, gathers: false, patience: sharing.patience, may_diverge: false };
        let bits = if is_float { own.extract::<f64>()?.to_bits() } else { own.extract()? };
        match ledger.attend(py, site, is_float.into(), terms)? {
            (visit, Turn::Act { .. }) => {
                ledger.inner().post(&visit, [bits, 0]);
                Ok(own)
            }
            (_, Turn::Take { value: [bits, _], .. }) if is_float => {
                f64::from_bits(bits).into_bound_py_any(py)
            }
            (_, Turn::Take { value: [bits, _], .. }) => bits.into_bound_py_any(py),
            _ => Ok(own),
        }
    }

    /// It is pickled as the function that it stands for.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.0.bind(py).getattr("__name__")
    }
}

impl Sharing {
    /// Where the script reads the clock. `None` if the reader is not the script's.
    fn site(&self, py: Python<'_>, skipped: usize) -> PyResult<Option<u64>> {
        let Ok(mut frame) = self.current_frame.bind(py).call1((skipped,)) else { return Ok(None) };
        let mut site = None;
        for _ in 0..FRAMES {
            let digest = self.digest(frame.getattr(intern!(py, "f_code"))?)?;
            if digest == 0 {
                break;
            }
            let place: i64 = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0);
            site = Some(site.unwrap_or(0_u64).rotate_left(17) ^ digest.wrapping_add(place as u64));
            frame = frame.getattr(intern!(py, "f_back"))?;
            if frame.is_none() {
                break;
            }
        }
        Ok(site)
    }

    fn digest(&self, code: Bound<'_, PyAny>) -> PyResult<u64> {
        let known = || self.digests.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, digest)) = known().get(&(code.as_ptr() as usize)) {
            return Ok(digest);
        }
        let digest = self.digest_of.bind(code.py()).call1((&code,))?.extract::<i64>()? as u64;
        let is_full = known().len() >= MOST_CODES;
        let _forgotten = is_full.then(|| std::mem::take(&mut *known()));
        known().insert(code.as_ptr() as usize, (code.unbind(), digest));
        Ok(digest)
    }
}
