//! `abreast._native.cli`: the command line, and what a worker needs of the launcher's code.

use std::ffi::OsString;
use std::path::PathBuf;

use abreast_cli::Context;
use pyo3::prelude::*;

pyo3::import_exception!(abreast._errors, AbreastError);

/// Runs a command line and returns its exit code. `python` will run any script.
#[pyfunction]
#[pyo3(name = "main")]
fn command(py: Python<'_>, words: Vec<OsString>, python: PathBuf) -> u8 {
    py.detach(|| abreast_cli::main(words, Context::in_python(python)).0)
}

/// Has the kernel kill this worker when `keeper`, which has adopted it, ends.
#[pyfunction]
fn die_with(keeper: i32) -> PyResult<()> {
    Ok(abreast_cli::launch::die_with(keeper)?)
}

/// Makes this process end with 0 as soon as Python has shut down.
#[pyfunction]
fn skip_native_exit_handlers() {
    abreast_cli::launch::skip_native_exit_handlers();
}

/// Whether `variable` turns a switch on.
#[pyfunction]
fn is_on(variable: &str) -> bool {
    abreast_cli::is_on(variable)
}

/// The seconds that `variable` allows a wait, or else `default`.
#[pyfunction]
fn time_limit(variable: &str, default: f64) -> PyResult<f64> {
    let limit = abreast_cli::time_limit(variable).map_err(AbreastError::new_err)?;
    Ok(limit.map_or(default, |limit| limit.as_secs_f64()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(is_on, module)?)?;
    module.add_function(wrap_pyfunction!(time_limit, module)?)?;
    module.add_function(wrap_pyfunction!(die_with, module)?)?;
    module.add_function(wrap_pyfunction!(skip_native_exit_handlers, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)
}
