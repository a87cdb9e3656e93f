//! `abreast._native.fingerprint`: digests and magnitudes of contiguous host tensors.

use std::num::NonZero;

use abreast_core::fingerprint::{self, DIGEST_SAMPLES, MAGNITUDE_SAMPLES, READ_WHOLE_BYTES};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::memory::{Lent, Span};

#[pyfunction]
fn sampling_step(len: usize, most: NonZero<usize>) -> usize {
    fingerprint::sampling_step(len, most.get())
}

#[pyfunction]
fn digest(span: Span, width: NonZero<usize>, earlier: u64) -> PyResult<u64> {
    Ok(fingerprint::digest(Lent::<u8>::new(span)?.as_ref(), width.get(), earlier))
}

#[pyfunction]
fn digest_of_all(span: Span) -> PyResult<u64> {
    Ok(xxhash_rust::xxh3::xxh3_64(Lent::<u8>::new(span)?.as_ref()))
}

#[pyfunction]
fn magnitude(span: Span, dtype: &str) -> PyResult<f64> {
    use fingerprint::magnitude as of;
    Ok(match dtype {
        "float32" => of(Lent::<f32>::new(span)?.as_ref().iter().map(|&value| value.into())),
        "float64" => of(Lent::<f64>::new(span)?.as_ref().iter().copied()),
        _ => return Err(PyValueError::new_err(format!("{dtype} values have no magnitude"))),
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("READ_WHOLE_BYTES", READ_WHOLE_BYTES)?;
    module.add("DIGEST_SAMPLES", DIGEST_SAMPLES)?;
    module.add("MAGNITUDE_SAMPLES", MAGNITUDE_SAMPLES)?;
    module.add_function(wrap_pyfunction!(sampling_step, module)?)?;
    module.add_function(wrap_pyfunction!(digest, module)?)?;
    module.add_function(wrap_pyfunction!(digest_of_all, module)?)?;
    module.add_function(wrap_pyfunction!(magnitude, module)?)
}
