//! `abreast._native.cluster`: this process's place in another launcher's job.

mod peers;

use std::collections::BTreeMap;

use abreast_devices::{cluster, connections, machine};
use pyo3::prelude::*;

/// One process's place in a job of several.
#[pyclass(frozen, module = "abreast._native.cluster")]
struct Rank(cluster::Rank);

#[pymethods]
impl Rank {
    #[getter]
    fn launcher(&self) -> &'static str {
        self.0.launcher
    }

    #[getter]
    fn rank(&self) -> usize {
        self.0.rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size
    }

    #[getter]
    fn local_rank(&self) -> usize {
        self.0.local_rank
    }

    #[getter]
    fn local_size(&self) -> Option<usize> {
        self.0.local_size
    }

    #[getter]
    fn address(&self) -> Option<(String, u16)> {
        self.0.address.clone()
    }

    /// A name that this job's ranks on this machine compute alike, and no other job does.
    fn local_name(&self) -> String {
        self.0.local_name()
    }
}

/// This process's rank, if it is one.
#[pyfunction]
fn current() -> Option<Rank> {
    cluster::Rank::current().map(Rank)
}

/// Equal for processes that share a kernel and a network.
#[pyfunction]
fn machine_identity() -> String {
    machine::identity()
}

/// The address from which this machine reaches `host`.
#[pyfunction]
fn address_towards(py: Python<'_>, host: &str) -> String {
    py.detach(|| machine::address_towards(host).to_string())
}

/// Where to listen for all ranks, given `everyones` address towards the lead and this rank's `own`.
#[pyfunction]
fn address_among(own: &str, everyones: Vec<String>) -> PyResult<String> {
    let everyones = everyones.iter().map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?;
    Ok(machine::address_among(own.parse()?, &everyones).to_string())
}

/// Watches the TCP connections to other workers that are opened after it has been made.
#[pyclass(module = "abreast._native.cluster")]
struct Connections(connections::Connections);

#[pymethods]
impl Connections {
    #[new]
    fn new(patience_seconds: f64) -> PyResult<Self> {
        Ok(Self(connections::Connections::expect(patience_seconds.ceil() as u32)?))
    }

    /// Takes those that have been opened, and returns what the others need for `name`.
    fn adopt(&mut self) -> PyResult<String> {
        Ok(self.0.adopt()?)
    }

    fn name(&mut self, ends: Vec<String>) -> PyResult<()> {
        Ok(self.0.name(&ends)?)
    }

    fn lost(&self) -> BTreeMap<usize, String> {
        self.0.lost()
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("JOINED_VARIABLE", cluster::JOINED_VARIABLE)?;
    peers::register(module)?;
    module.add_class::<Rank>()?;
    module.add_class::<Connections>()?;
    module.add_function(wrap_pyfunction!(machine_identity, module)?)?;
    module.add_function(wrap_pyfunction!(address_towards, module)?)?;
    module.add_function(wrap_pyfunction!(address_among, module)?)?;
    module.add_function(wrap_pyfunction!(current, module)?)
}
