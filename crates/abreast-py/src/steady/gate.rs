//! The call of a module inside a model that is running split, when there is nothing to decide.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyWeakrefReference};

use super::cell::Cell;
use super::{Dispatcher, Front, Named, Object};

type Name = Py<PyString>;

/// A stock layer's `forward`, as one torch function. The stub describes its fields.
#[derive(FromPyObject)]
struct Shortcut {
    kind: Py<PyAny>,
    func: Py<PyAny>,
    arguments: Vec<Name>,
    settings: Vec<(Name, Py<PyAny>)>,
    stock: Vec<(Py<PyAny>, Name, Py<PyAny>)>,
}

/// The stub describes its arguments, and what its subclass must have.
#[pyclass(frozen, subclass, module = "abreast._native.steady")]
pub struct Gate {
    dispatcher: Py<Dispatcher>,
    #[pyo3(get)]
    module: Py<PyWeakrefReference>,
    inputs: Option<usize>,
    shortcut: Option<Shortcut>,
}

#[pymethods]
impl Gate {
    #[new]
    fn new(
        dispatcher: Py<Dispatcher>,
        module: &Object<'_>,
        inputs: Option<usize>,
        shortcut: Option<Shortcut>,
    ) -> PyResult<Self> {
        Ok(Self { dispatcher, module: PyWeakrefReference::new(module)?.unbind(), inputs, shortcut })
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (py, gate) = (this.py(), this.get());
        let front = gate.dispatcher.get().front()?;
        let own = gate.module.bind(py).upgrade();
        let named = || kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
        if !front.compiler.bind(py).call0()?.is_none() {
            return this.call_method1(intern!(py, "enter_compiled"), (own, args, named()));
        }
        let called = module_called(py, front)?.or_else(|| own.clone());
        if let Some(module) = own.filter(|own| called.as_ref().is_some_and(|c| c.is(own)))
            && let Some(attributes) = gate.has_nothing_to_decide(&module, args)?
        {
            return gate.pass(&module, &attributes, args, kwargs).or_else(|error| {
                this.call_method1(intern!(py, "failed"), (error.into_value(py),))
            });
        }
        this.call_method1(intern!(py, "enter"), (called, args, named()))
    }
}

/// A module that was cloned by copying its `__dict__` has the original's gate.
fn module_called<'py>(py: Python<'py>, front: &Front) -> PyResult<Option<Object<'py>>> {
    let caller = front.current_frame.bind(py).call0()?;
    match caller.getattr(intern!(py, "f_code"))?.is(&front.module_call) {
        true => caller.getattr(intern!(py, "f_locals"))?.get_item(intern!(py, "self")).map(Some),
        false => Ok(None),
    }
}

fn is_set(attributes: &Bound<'_, PyDict>, name: &Name) -> PyResult<bool> {
    attributes.get_item(name)?.map_or(Ok(false), |value| value.is_truthy())
}

impl Gate {
    /// If so, the module's attributes.
    fn has_nothing_to_decide<'py>(
        &self,
        module: &Object<'py>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (py, dispatcher) = (module.py(), self.dispatcher.get());
        let front = dispatcher.front()?;
        let Some(inputs) = self.inputs.filter(|&n| n <= args.len() && dispatcher.is_steady(py))
        else {
            return Ok(None);
        };
        for input in args.iter_borrowed().take(inputs) {
            if !input.get_type().is(&front.share) || !front.plain.of(&input)?.is_none() {
                return Ok(None);
            }
            // A cut is told once that another layer has made use of it.
            let origin = front.cell.of(&input)?.cast_into::<Cell>()?.borrow().origin.clone_ref(py);
            if !origin.is_none(py) && !origin.getattr(py, intern!(py, "was_used"))?.is_truthy(py)? {
                return Ok(None);
            }
        }
        let attributes = module.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?;
        Ok((!is_set(&attributes, &front.backward_hooks)?).then_some(attributes))
    }

    fn pass<'py>(
        &self,
        module: &Object<'py>,
        attributes: &Bound<'py, PyDict>,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        let (py, dispatcher) = (module.py(), self.dispatcher.get());
        let front = dispatcher.front()?;
        if let Some(shortcut) = &self.shortcut
            && args.len() == 1
            && kwargs.is_none_or(|named| named.is_empty())
            && shortcut.holds(front, module, attributes)?
            && let Some(args) = shortcut.arguments(front, args.get_item(0)?, attributes)?
            && let Some(result) =
                dispatcher.call_directly(shortcut.func.bind(py), &args, None, true)?
        {
            return Ok(result);
        }
        module.getattr(&front.call_plainly)?.call(args, kwargs)
    }
}

impl Shortcut {
    fn holds(
        &self,
        front: &Front,
        module: &Object<'_>,
        attributes: &Bound<'_, PyDict>,
    ) -> PyResult<bool> {
        let py = module.py();
        let mut holds = module.get_type().is(&self.kind);
        for name in &front.overrides {
            holds = holds && !is_set(attributes, name)?;
        }
        for hooks in &front.global_hooks {
            holds = holds && !hooks.is_truthy(py)?;
        }
        for (name, wanted) in &self.settings {
            holds = holds && attributes.get_item(name)?.map_or(Ok(false), |v| v.eq(wanted))?;
        }
        for (names, name, stock) in &self.stock {
            holds = holds && names.bind(py).get_item(name).is_ok_and(|value| value.is(stock));
        }
        Ok(holds)
    }

    fn arguments<'py>(
        &self,
        front: &Front,
        input: Object<'py>,
        attributes: &Bound<'py, PyDict>,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let py = input.py();
        if !input.get_type().is(&front.share) {
            return Ok(None);
        }
        let parameters = attributes.as_any().get_item(&front.parameters)?;
        let mut values = vec![input];
        for name in &self.arguments {
            match attributes.get_item(name)?.or_else(|| parameters.get_item(name).ok()) {
                Some(value) => values.push(value),
                None => return Ok(None),
            }
        }
        PyTuple::new(py, values).map(Some)
    }
}
