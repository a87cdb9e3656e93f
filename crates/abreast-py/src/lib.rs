//! `abreast._native`: one submodule for each part of the Rust side that Python calls.
//!
//! Nothing here links against torch. Tensors cross as descriptions, as an address and a length or,
//! in `steady`, as Python objects.
//! On a system other than Linux there are no submodules, so that the package still installs.

#[cfg(target_os = "linux")]
mod board;
#[cfg(target_os = "linux")]
mod check;
#[cfg(target_os = "linux")]
mod cli;
#[cfg(target_os = "linux")]
mod cluster;
#[cfg(target_os = "linux")]
mod comm;
#[cfg(target_os = "linux")]
mod fingerprint;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod norm;
#[cfg(target_os = "linux")]
mod owners;
#[cfg(target_os = "linux")]
mod planner;
#[cfg(target_os = "linux")]
mod record;
#[cfg(target_os = "linux")]
mod steady;
#[cfg(target_os = "linux")]
mod steps;
#[cfg(target_os = "linux")]
mod store;
#[cfg(target_os = "linux")]
mod tracker;

use pyo3::prelude::*;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

#[cfg(not(target_os = "linux"))]
const SUBMODULES: &[(&str, Register)] = &[];

#[cfg(target_os = "linux")]
const SUBMODULES: &[(&str, Register)] = &[
    ("board", board::register),
    ("check", check::register),
    ("cli", cli::register),
    ("cluster", cluster::register),
    ("comm", comm::register),
    ("fingerprint", fingerprint::register),
    ("norm", norm::register),
    ("owners", owners::register),
    ("planner", planner::register),
    ("record", record::register),
    ("steady", steady::register),
    ("steps", steps::register),
    ("store", store::register),
    ("tracker", tracker::register),
];

#[pymodule]
fn _native(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = parent.py();
    parent.add("__version__", env!("CARGO_PKG_VERSION"))?;
    let imported = py.import("sys")?.getattr("modules")?;
    for (name, register) in SUBMODULES {
        let path = format!("abreast._native.{name}");
        let module = PyModule::new(py, &path)?;
        register(&module)?;
        parent.add(*name, &module)?;
        // An extension module is no package, so `import` finds only what is entered here.
        imported.set_item(path, module)?;
    }
    Ok(())
}
