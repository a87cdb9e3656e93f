//! The owners of an optimizer's state.

use abreast_core::owners::{self, Estimate, Weight};
use pyo3::prelude::*;

/// Each weight is its bytes and its rows.
#[pyfunction]
fn assign(loads: Vec<u64>, weights: Vec<(u64, u64)>) -> Vec<Vec<u64>> {
    let weights: Vec<_> = weights.into_iter().map(|(bytes, rows)| Weight { bytes, rows }).collect();
    owners::assign(&loads, &weights)
}

/// Whether dividing is needed, and whether it pays. Each estimate is its fields, in order.
#[pyfunction]
fn judge(estimates: Vec<(f64, f64, u64, Option<u64>)>, weights: usize) -> (bool, bool) {
    let estimate = |(update, sending, needed, room)| Estimate { update, sending, needed, room };
    let estimates: Vec<_> = estimates.into_iter().map(estimate).collect();
    (owners::is_needed(&estimates), owners::pays(&estimates, weights))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(assign, module)?)?;
    module.add_function(wrap_pyfunction!(judge, module)?)
}
