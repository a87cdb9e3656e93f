//! How a tensor's memory crosses from Python: as an address, a length in bytes and a [`Dtype`].
//!
//! The Python caller vouches that the memory is a contiguous host tensor's, and keeps that tensor
//! alive and to itself until the call, or the sum that it starts, is over. All else is checked here.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use abreast_comm::{Element, Tag};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// An address and a length in bytes.
pub type Span = (usize, usize);

/// A type of tensor element, with the number type that it is reduced as.
#[pyclass(frozen, module = "abreast._native.comm")]
pub struct Dtype {
    name: String,
    pub bytes: usize,
    pub reduced_as: String,
}

#[pymethods]
impl Dtype {
    #[new]
    fn new(name: String, bytes: usize, reduced_as: String) -> Self {
        Self { name, bytes, reduced_as }
    }
}

impl Dtype {
    pub fn tag<'a>(&'a self, text: &'a str) -> Tag<'a> {
        Tag::from(text).holding(&self.name, self.bytes)
    }
}

/// Runs `$body` with `$T` as the number type that a [`Dtype`] is reduced as.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!(
            $dtype, $T => $body;
            f32, f64, abreast_comm::bf16, abreast_comm::f16, i64, i32, i16, i8, u8, u16, u32, u64
        )
    };
    ($dtype:expr, $T:ident => $body:expr; $($type:ty),*) => {
        match $dtype.reduced_as.as_str() {
            $(<$type as abreast_comm::Element>::NAME => {
                type $T = $type;
                $body
            })*
            other => Err(PyValueError::new_err(format!("{other} values cannot be reduced"))),
        }
    };
}
pub(crate) use with_element;

/// Memory that Python has lent.
#[derive(Clone)]
pub struct Lent<T> {
    address: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Lent<T> {
    pub fn new((address, bytes): Span) -> PyResult<Self> {
        // An empty tensor may have any address.
        let address = if bytes == 0 { NonNull::<T>::dangling().as_ptr() as usize } else { address };
        if address == 0 || address % align_of::<T>() != 0 || bytes % size_of::<T>() != 0 {
            let what = format!("{bytes} bytes at {address:#x} are no array of {}", T::NAME);
            return Err(PyValueError::new_err(what));
        }
        Ok(Self { address, len: bytes / size_of::<T>(), element: PhantomData })
    }

    /// Refuses spans that overlap, as their values would be summed twice.
    pub fn all(spans: &[Span]) -> PyResult<Vec<Self>> {
        let mut sorted: Vec<_> = spans.iter().copied().filter(|&(_, bytes)| bytes > 0).collect();
        sorted.sort_unstable();
        if sorted.windows(2).any(|pair| overlap(pair[0], pair[1])) {
            return Err(PyValueError::new_err("the tensors of one sum share memory"));
        }
        spans.iter().copied().map(Self::new).collect()
    }
}

pub fn overlap(a: Span, b: Span) -> bool {
    a.0 < b.0.saturating_add(b.1) && b.0 < a.0.saturating_add(a.1)
}

impl<T: Element> AsRef<[T]> for Lent<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: `new` checked the address, any bits are a valid `T`, and the lender vouches for
        // the rest (see the top of this file).
        unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) }
    }
}

impl<T: Element> AsMut<[T]> for Lent<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: As for `as_ref`; and no two spans of one call overlap.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) }
    }
}
