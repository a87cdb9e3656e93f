//! `abreast._native.steps`: what torch's hooks tell the recorder. Each costs a step one call.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use abreast_record::{Batch, Mark, Phase, Steps};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefReference};

use crate::record::recorder;

#[derive(Default)]
struct Script {
    steps: Steps,
    /// By address, which another may have once one is gone.
    optimizers: Vec<(usize, Py<PyWeakrefReference>)>,
    whole_since: Option<Mark>,
    backward_begins_whole: bool,
}

/// It is held under the GIL and never while Python code runs, so nobody waits for it.
fn script() -> MutexGuard<'static, Script> {
    static SCRIPT: LazyLock<Mutex<Script>> = LazyLock::new(Mutex::default);
    SCRIPT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns whether the recorder asks for the device's memory.
fn record(step: Option<Batch>) -> bool {
    step.is_some_and(|Batch { samples, rows }| {
        recorder().trained_on(samples, rows);
        recorder().step()
    })
}

/// Notes a call of a model that a backward may follow.
#[pyfunction]
fn called(samples: u64, rows: u64) {
    script().steps.called(Batch { samples, rows });
}

#[pyfunction]
fn loaded(rows: u64) {
    script().steps.loaded(rows);
}

/// From here until `runs_split`, every worker does the same work.
#[pyfunction]
fn runs_whole() {
    script().whole_since.get_or_insert_with(|| recorder().begin());
}

#[pyfunction]
pub fn runs_split() {
    if let Some(mark) = script().whole_since.take() {
        recorder().end(mark, Phase::Whole);
    }
}

/// A backward begins as its forward ended.
#[pyfunction]
fn end_call(is_whole: bool) {
    let ends_whole = is_whole || script().whole_since.is_some();
    script().backward_begins_whole = ends_whole;
    runs_split();
}

#[pyfunction]
fn begin_backward() {
    let begins_whole = script().backward_begins_whole;
    if begins_whole {
        runs_whole();
    }
}

/// Takes the result and the keyword arguments of autograd's engine.
#[pyclass(frozen, module = "abreast._native.steps")]
struct EndBackward {
    graph_task: Py<PyAny>,
    expects_optimizer: Py<PyAny>,
    gauge: Py<PyAny>,
}

#[pymethods]
impl EndBackward {
    #[new]
    fn new(graph_task: Py<PyAny>, expects_optimizer: Py<PyAny>, gauge: Py<PyAny>) -> Self {
        Self { graph_task, expects_optimizer, gauge }
    }

    fn __call__(
        &self,
        result: Bound<'_, PyAny>,
        options: Option<Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let py = result.py();
        if self.graph_task.call0(py)?.extract::<i64>(py)? != -1 {
            return Ok(()); // A checkpoint runs a backward inside a backward.
        }
        runs_split();
        let stores = options.map(|options| options.get_item(intern!(py, "accumulate_grad")));
        if !stores.transpose()?.flatten().map_or(Ok(false), |stores| stores.is_truthy())? {
            return Ok(()); // This was `autograd.grad`.
        }
        let is_in_doubt = script().steps.is_in_doubt();
        if is_in_doubt {
            let is_expected = self.expects_optimizer.call0(py)?.is_truthy(py)?;
            script().steps.expect_optimizer(is_expected);
        }
        let step = script().steps.backward();
        if record(step) { self.gauge.call0(py).map(drop) } else { Ok(()) }
    }
}

#[pyfunction]
fn optimized(optimizer: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, key) = (optimizer.py(), optimizer.as_ptr() as usize);
    let is_it =
        |(known, weak): &(usize, Py<PyWeakrefReference>)| *known == key && is_alive(py, weak);
    if !script().optimizers.iter().any(is_it) {
        let weak = PyWeakrefReference::new(optimizer)?.unbind();
        let Script { steps, optimizers, .. } = &mut *script();
        for (gone, _) in optimizers.extract_if(.., |(_, weak)| !is_alive(py, weak)) {
            steps.forget(gone);
        }
        optimizers.push((key, weak));
    }
    let step = script().steps.optimized(key);
    Ok(record(step))
}

fn is_alive(py: Python<'_>, weak: &Py<PyWeakrefReference>) -> bool {
    weak.bind(py).upgrade().is_some()
}

#[pyclass(module = "abreast._native.steps")]
struct Rounds(abreast_record::Rounds);

#[pymethods]
impl Rounds {
    #[new]
    fn new(most_events: u32) -> Self {
        Self(abreast_record::Rounds::new(most_events))
    }

    fn begins_with(&mut self, is_call: bool) -> bool {
        self.0.begins_with(is_call)
    }

    fn backward(&mut self) {
        self.0.backward();
    }

    fn restart(&mut self) {
        self.0.restart();
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(called, module)?)?;
    module.add_function(wrap_pyfunction!(loaded, module)?)?;
    module.add_function(wrap_pyfunction!(runs_whole, module)?)?;
    module.add_function(wrap_pyfunction!(runs_split, module)?)?;
    module.add_function(wrap_pyfunction!(end_call, module)?)?;
    module.add_function(wrap_pyfunction!(begin_backward, module)?)?;
    module.add_class::<EndBackward>()?;
    module.add_class::<Rounds>()?;
    module.add_function(wrap_pyfunction!(optimized, module)?)
}
