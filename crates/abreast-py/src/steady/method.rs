//! A share's methods, which reach a known plan without the detour through torch's argument parser.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::{Dispatcher, Object};

/// The stub describes its arguments.
#[pyclass(frozen, module = "abreast._native.steady")]
pub struct Method {
    dispatcher: Py<Dispatcher>,
    name: Py<PyString>,
    stock: Py<PyAny>,
    func: Py<PyAny>,
}

#[pymethods]
impl Method {
    #[new]
    fn new(
        dispatcher: Py<Dispatcher>,
        name: Py<PyString>,
        stock: Py<PyAny>,
        func: Py<PyAny>,
    ) -> Self {
        Self { dispatcher, name, stock, func }
    }

    #[getter(__name__)]
    fn name(&self) -> &Py<PyString> {
        &self.name
    }

    fn __get__<'py>(
        this: &Bound<'py, Self>,
        share: Option<&Object<'py>>,
        _kind: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, front) = (this.py(), this.get().dispatcher.get().front()?);
        match share {
            Some(share) => front.bind.bind(py).call1((this, share)),
            None => front.tensor.bind(py).getattr(&this.get().name),
        }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (py, dispatcher) = (args.py(), self.dispatcher.get());
        let method = dispatcher.front()?.tensor.bind(py).getattr(&self.name)?;
        let known = match method.is(&self.stock) {
            true => dispatcher.call_directly(self.func.bind(py), args, kwargs, false)?,
            false => None,
        };
        known.map_or_else(|| method.call(args, kwargs), Ok)
    }
}
