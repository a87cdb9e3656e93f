//! Runs one planned call on this worker's rows.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use super::cell::Cell;
use super::key::Kind;
use super::{Dispatcher, Front, Named, Object, locked};
use crate::steps::runs_split;

type Few<'py> = SmallVec<[Object<'py>; 6]>;

/// What the script gets for one of a call's results.
enum Output {
    /// The result itself.
    Kept,
    /// The same, but it took the place of the call's own, and so must be made each time.
    Replaced,
    /// The operand at this position.
    Operand(usize),
    /// A new share on that operand's cell.
    View(usize, Wrapper),
    /// A share on a new cell, provided that the rows have these strides and this dtype.
    Fresh(Wrapper, Py<PyAny>, Py<PyAny>),
}

struct Wrapper {
    spec: Py<PyAny>,
    arguments: Py<PyTuple>,
}

/// The arguments with which torch makes a wrapper of type `kind`.
pub fn wrapper_arguments<'py>(
    kind: &Object<'py>,
    spec: &Object<'py>,
) -> PyResult<Bound<'py, PyTuple>> {
    let rest = spec.getattr(intern!(kind.py(), "as_wrapper"))?.cast_into::<PyTuple>()?;
    PyTuple::new(kind.py(), std::iter::once(kind.clone()).chain(rest).collect::<Vec<_>>())
}

/// The stub describes its arguments.
#[pyclass(frozen, module = "abreast._native.steady")]
pub struct Plan {
    recipe: Py<PyAny>,
    call: Py<PyAny>,
    prepare: Vec<Option<Py<PyAny>>>,
    settings: Option<Py<PyTuple>>,
    digest: u32,
    outputs: Mutex<Option<Arc<[Output]>>>,
}

#[pymethods]
impl Plan {
    #[new]
    fn new(
        recipe: Py<PyAny>,
        call: Py<PyAny>,
        prepare: Vec<Option<Py<PyAny>>>,
        settings: Option<Py<PyTuple>>,
        digest: u32,
    ) -> Self {
        Self { recipe, call, prepare, settings, digest, outputs: Mutex::default() }
    }
}

/// A call's tensors, as the script gave them and as the function gets them.
struct Operands<'a, 'py> {
    plan: &'a Plan,
    dispatcher: &'a Dispatcher,
    given: Few<'py>,
    local: Few<'py>,
    origin: Option<Py<PyAny>>,
}

impl<'py> Operands<'_, 'py> {
    fn unwrap(&mut self, value: Object<'py>) -> PyResult<Object<'py>> {
        let (py, front) = (value.py(), self.dispatcher.front()?);
        let is_share = match Kind::of(front, &value) {
            Kind::Share => true,
            Kind::Plain => false,
            Kind::Other => return Ok(value),
            Kind::Sequence => {
                let before = self.given.len();
                let items = self.unwrap_all(&value)?;
                return match (self.given.len() > before, value.is_instance_of::<PyList>()) {
                    (false, _) => Ok(value),
                    (true, true) => Ok(PyList::new(py, items)?.into_any()),
                    (true, false) => Ok(PyTuple::new(py, items)?.into_any()),
                };
            }
        };
        if is_share && self.plan.digest != 0 {
            let cell = front.cell.of(&value)?.cast_into::<Cell>()?;
            let mut cell = cell.borrow_mut();
            cell.was_read = true;
            if self.origin.is_none() && !cell.origin.is_none(py) {
                self.origin = Some(cell.origin.clone_ref(py));
            }
        }
        let local = match self.plan.prepare.get(self.given.len()) {
            Some(Some(prepare)) => self.prepared(prepare, &value)?,
            _ if is_share => front.rows.of(&value)?,
            _ => self.dispatcher.used(&value)?,
        };
        self.given.push(value);
        self.local.push(local.clone());
        Ok(local)
    }

    fn unwrap_all(&mut self, values: &Object<'py>) -> PyResult<Few<'py>> {
        values.try_iter()?.map(|value| self.unwrap(value?)).collect()
    }

    /// A tensor that is given twice stays one tensor, as self-attention looks for that.
    fn prepared(&self, prepare: &Py<PyAny>, value: &Object<'py>) -> PyResult<Object<'py>> {
        let is_alike = |(given, how): (&Object<'py>, &Option<Py<PyAny>>)| {
            given.is(value) && how.as_ref().is_some_and(|how| how.is(prepare))
        };
        match self.given.iter().zip(&self.plan.prepare).position(is_alike) {
            Some(earlier) => Ok(self.local[earlier].clone()),
            None => prepare.bind(value.py()).call1((value,)),
        }
    }
}

impl Plan {
    pub fn run<'py>(
        &self,
        dispatcher: &Dispatcher,
        began: Instant,
        func: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        let py = func.py();
        if self.digest != 0 {
            dispatcher.mark(self.digest);
            runs_split();
        }
        let (given, local) = (Few::new(), Few::new());
        let mut operands = Operands { plan: self, dispatcher, given, local, origin: None };
        let mut local_kwargs = None;
        let local_args = match &self.settings {
            Some(settings) => {
                let first = operands.unwrap(args.get_item(0)?)?;
                std::iter::once(first).chain(settings.bind(py)).collect()
            }
            None => {
                let all = args.iter().map(|value| operands.unwrap(value));
                let all = all.collect::<PyResult<Few>>()?;
                for (name, value) in kwargs.into_iter().flat_map(Bound::<PyDict>::iter) {
                    let named = local_kwargs.get_or_insert_with(|| PyDict::new(py));
                    named.set_item(name, operands.unwrap(value)?)?;
                }
                all
            }
        };
        let local_args = PyTuple::new(py, local_args)?;
        let observer = locked(&dispatcher.observer).as_ref().map(|seer| seer.clone_ref(py));
        if let Some(observer) = observer.filter(|_| self.digest != 0) {
            observer.call1(py, (&self.recipe, func, args, kwargs))?;
        }

        dispatcher.spend(began);
        let result = match self.call.bind(py).call(local_args, local_kwargs.as_ref()) {
            Ok(result) => result,
            Err(error) => {
                let arguments = (error.into_value(py), func, args, kwargs);
                return self.recipe.bind(py).call_method1(intern!(py, "failed"), arguments);
            }
        };
        let began = Instant::now();
        let result = self.finish(&operands, result);
        dispatcher.spend(began);
        result
    }

    fn finish<'py>(
        &self,
        operands: &Operands<'_, 'py>,
        result: Object<'py>,
    ) -> PyResult<Object<'py>> {
        let py = result.py();
        let is_many = result.is_instance_of::<PyTuple>() || result.is_instance_of::<PyList>();
        let mut results: Few = match is_many {
            true => result.try_iter()?.collect::<PyResult<_>>()?,
            false => smallvec![result.clone()],
        };
        let known = locked(&self.outputs).clone();
        let outputs = match known {
            Some(outputs) if fit(operands.dispatcher.front()?, &outputs, &results)? => outputs,
            _ => {
                let arguments = (&*results, &*operands.given, &*operands.local);
                let (fitted, described): (Vec<_>, _) =
                    self.recipe.bind(py).call_method1(intern!(py, "fit"), arguments)?.extract()?;
                results = fitted.into();
                let outputs = describe(operands.dispatcher, described, &results)?;
                let _earlier = locked(&self.outputs).replace(outputs.clone());
                outputs
            }
        };
        let mut wrapped = outputs.iter().zip(results).map(|(how, rows)| how.wrap(operands, rows));
        match is_many {
            true => result.get_type().call1((wrapped.collect::<PyResult<Vec<_>>>()?,)),
            false => wrapped.next().expect("there is one result"),
        }
    }
}

/// A kernel's choice of dtype and memory format can depend on more than its arguments.
fn fit(front: &Front, outputs: &[Output], results: &[Object<'_>]) -> PyResult<bool> {
    for (output, rows) in outputs.iter().zip(results) {
        let fits = match output {
            Output::Fresh(_, stride, dtype) => {
                front.dtype.of(rows)?.is(dtype)
                    && front.stride.bind(rows.py()).call1((rows,))?.eq(stride)?
            }
            Output::Replaced => false,
            _ => true,
        };
        if !fits {
            return Ok(false);
        }
    }
    Ok(outputs.len() == results.len())
}

/// The operand that a result is, or is a view of; its spec; and whether it came ready for use.
type Described<'py> = (Option<usize>, Option<Object<'py>>, bool);

fn describe<'py>(
    dispatcher: &Dispatcher,
    described: Vec<Described<'py>>,
    results: &[Object<'py>],
) -> PyResult<Arc<[Output]>> {
    if described.len() != results.len() {
        return Err(PyValueError::new_err("each result must be described"));
    }
    let output = |((operand, spec, is_ready), rows): (Described<'py>, &Object<'py>)| {
        let py = rows.py();
        let Some(spec) = spec else {
            let itself = if is_ready { Output::Kept } else { Output::Replaced };
            return Ok(operand.map_or(itself, Output::Operand));
        };
        let arguments = wrapper_arguments(dispatcher.front()?.share.bind(py), &spec)?.unbind();
        let wrapper = Wrapper { spec: spec.unbind(), arguments };
        if let Some(operand) = operand {
            return Ok(Output::View(operand, wrapper));
        }
        // No tensor has None for its dtype, so rows that had to be copied are looked at each time.
        let dtype = if is_ready { rows.getattr("dtype")?.unbind() } else { py.None() };
        Ok(Output::Fresh(wrapper, rows.call_method0("stride")?.unbind(), dtype))
    };
    described.into_iter().zip(results).map(output).collect()
}

impl Output {
    fn wrap<'py>(&self, operands: &Operands<'_, 'py>, rows: Object<'py>) -> PyResult<Object<'py>> {
        let (py, dispatcher) = (rows.py(), operands.dispatcher);
        let (cell, Wrapper { spec, arguments }) = match self {
            Self::Kept | Self::Replaced => return Ok(rows),
            Self::Operand(position) => return Ok(operands.given[*position].clone()),
            Self::View(position, wrapper) => {
                (dispatcher.front()?.cell.of(&operands.given[*position])?.cast_into()?, wrapper)
            }
            Self::Fresh(wrapper, ..) => {
                let origin =
                    operands.origin.as_ref().map_or_else(|| py.None(), |o| o.clone_ref(py));
                (dispatcher.cell(&rows, wrapper.spec.bind(py), origin)?, wrapper)
            }
        };
        dispatcher.wrap(arguments.bind(py), &cell, spec.bind(py), &rows)
    }
}
