//! Reads and writes one attribute of many objects, without looking its name up each time.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::transmute;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::Object;

/// A slot or a property, given as the descriptor that its class holds.
pub struct Field {
    descriptor: Py<PyAny>,
    get: ffi::descrgetfunc,
    set: ffi::descrsetfunc,
}

impl<'py> FromPyObject<'_, 'py> for Field {
    type Error = PyErr;

    fn extract(descriptor: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let kind = descriptor.get_type_ptr();
        // SAFETY: `kind` is a live type. Each of these slots is null, or a function of the type
        // that it is given here, which is how `Option` holds one.
        let slots = unsafe {
            let [get, set] =
                [ffi::Py_tp_descr_get, ffi::Py_tp_descr_set].map(|n| ffi::PyType_GetSlot(kind, n));
            transmute::<*mut c_void, Option<ffi::descrgetfunc>>(get)
                .zip(transmute::<*mut c_void, Option<ffi::descrsetfunc>>(set))
        };
        let (get, set) = slots.ok_or_else(|| PyTypeError::new_err("it is no data descriptor"))?;
        Ok(Self { descriptor: descriptor.to_owned().unbind(), get, set })
    }
}

impl Field {
    pub fn of<'py>(&self, object: &Object<'py>) -> PyResult<Object<'py>> {
        // SAFETY: This is the call that attribute access makes, with the GIL held and live
        // objects. The descriptor checks the object's type, and gives a new reference or an error.
        unsafe {
            let kind = object.get_type_ptr().cast();
            let value = (self.get)(self.descriptor.as_ptr(), object.as_ptr(), kind);
            Bound::from_owned_ptr_or_err(object.py(), value)
        }
    }

    pub fn set(&self, object: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        // SAFETY: As above. The descriptor takes a reference of its own to the value.
        match unsafe { (self.set)(self.descriptor.as_ptr(), object.as_ptr(), value.as_ptr()) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}
