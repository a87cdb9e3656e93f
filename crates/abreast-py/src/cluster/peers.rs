//! The part of `abreast._native.cluster` that connects a job's ranks to its lead.

use std::time::Duration;

use abreast_devices::peers::{self, Broken, MESSAGE_BYTES, SECRET_VARIABLE};
use pyo3::exceptions::{PyConnectionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Rank;

/// How long a call waits, so that its caller can hear Ctrl-C and look at its deadline.
const GLANCE: Duration = Duration::from_millis(250);

/// What this rank proves itself with.
#[pyclass(frozen, module = "abreast._native.cluster")]
struct Secrets(peers::Secrets);

#[pymethods]
impl Secrets {
    #[new]
    fn new(job: &Rank, handed: Option<&str>) -> Self {
        Self(peers::Secrets::of(&job.0, handed))
    }

    #[getter]
    fn sources(&self) -> &str {
        &self.0.sources
    }
}

/// Where the lead admits the other ranks.
#[pyclass(module = "abreast._native.cluster")]
struct Door(peers::Door);

#[pymethods]
impl Door {
    #[new]
    fn new(secrets: &Secrets, size: usize, is_local: bool) -> PyResult<Self> {
        Ok(Self(peers::Door::open(secrets.0.clone(), size, is_local)?))
    }

    #[getter]
    fn port(&self) -> PyResult<u16> {
        Ok(self.0.port()?)
    }

    #[getter]
    fn absent(&self) -> Vec<usize> {
        self.0.absent()
    }

    #[getter]
    fn refused(&self) -> Option<String> {
        self.0.refused.map(|address| address.to_string())
    }

    #[getter]
    fn has_guessed(&self) -> bool {
        self.0.has_guessed
    }

    fn admit(&mut self, py: Python<'_>) -> PyResult<Option<Star>> {
        Ok(py.detach(|| self.0.admit(GLANCE))?.map(Star))
    }
}

/// A rank's attempt to be admitted.
#[pyclass(module = "abreast._native.cluster")]
struct Knock(peers::Knock);

#[pymethods]
impl Knock {
    #[new]
    fn new(py: Python<'_>, host: &str, port: u16, secrets: &Secrets, job: &Rank) -> PyResult<Self> {
        let (secrets, job) = (secrets.0.clone(), &job.0);
        Ok(Self(py.detach(|| peers::Knock::at((host, port), secrets, job.rank, job.size))?))
    }

    /// Raises `PermissionError` if either side's proof fails.
    fn enter(&mut self, py: Python<'_>) -> PyResult<Option<Star>> {
        Ok(py.detach(|| self.0.enter(GLANCE))?.map(Star))
    }
}

/// Swaps short, signed messages among all ranks.
#[pyclass(module = "abreast._native.cluster")]
struct Star(peers::Star);

#[pymethods]
impl Star {
    fn post(&mut self, message: &[u8]) -> PyResult<()> {
        if message.len() > MESSAGE_BYTES {
            let length = message.len();
            return Err(PyValueError::new_err(format!("{length} bytes are over {MESSAGE_BYTES}")));
        }
        self.0.post(message);
        Ok(())
    }

    /// A `ConnectionError` has one argument: a rank, with what has become of it.
    fn collect<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Vec<Bound<'py, PyBytes>>>> {
        let messages = py.detach(|| self.0.collect(GLANCE)).map_err(|broken| {
            let (Broken::Closed(rank) | Broken::Forged(rank)) = broken;
            PyConnectionError::new_err(((rank, broken.to_string()),))
        })?;
        Ok(messages.map(|all| all.iter().map(|message| PyBytes::new(py, message)).collect()))
    }
}

/// BLAKE3, for a message that is too long for the star.
#[pyfunction]
fn digest<'py>(py: Python<'py>, message: &[u8]) -> Bound<'py, PyBytes> {
    PyBytes::new(py, blake3::hash(message).as_bytes())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MESSAGE_BYTES", MESSAGE_BYTES)?;
    module.add("SECRET_VARIABLE", SECRET_VARIABLE)?;
    module.add_class::<Secrets>()?;
    module.add_class::<Door>()?;
    module.add_class::<Knock>()?;
    module.add_class::<Star>()?;
    module.add_function(wrap_pyfunction!(digest, module)?)
}
