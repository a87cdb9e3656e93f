//! Blocks that one worker writes and the others map copy-on-write.

use pyo3::prelude::*;

use crate::memory::{Lent, Span};

#[pyclass(frozen, module = "abreast._native.comm")]
pub struct Parcel(abreast_comm::Parcel);

#[pymethods]
impl Parcel {
    #[new]
    fn new(py: Python<'_>, span: Span) -> PyResult<Self> {
        let bytes = Lent::<u8>::new(span)?;
        Ok(Self(py.detach(|| abreast_comm::Parcel::new(bytes.as_ref()))?))
    }

    /// What `Contents` takes. It is good on this machine while this object lives.
    fn ticket(&self) -> PyResult<String> {
        Ok(self.0.ticket()?.to_string())
    }
}

#[pyclass(frozen, module = "abreast._native.comm")]
pub struct Contents {
    /// Readable and writable while this object lives.
    #[pyo3(get)]
    span: Span,
    _mapping: abreast_comm::Contents,
}

#[pymethods]
impl Contents {
    #[new]
    fn new(ticket: &str) -> PyResult<Self> {
        let mut mapping = abreast_comm::Contents::open(&ticket.parse()?)?;
        Ok(Self { span: (mapping.as_mut_ptr() as usize, mapping.len()), _mapping: mapping })
    }
}
