//! The planner of `-n auto`, and pinned plans.

use abreast_core::planner::{self, Advice, Decision, Devices, Memory, Plan, Rehearsal, Report};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The fields of a [`Report`], in order.
type Reported = (bool, f64, f64, f64, f64, f64, Option<(u64, u64)>);
type Decided = (Vec<u64>, String);
type Changes = Vec<(u64, Vec<u64>)>;

#[pyclass(module = "abreast._native.planner")]
struct Planner {
    planner: planner::Planner,
    /// Whether the last step calls for a rehearsal.
    #[pyo3(get)]
    wants_rehearsal: bool,
}

#[pymethods]
impl Planner {
    /// `threads_gained` is `None` on GPUs.
    #[new]
    fn new(workers: usize, threads_gained: Option<f64>) -> Self {
        let cpu = threads_gained.map(|threads_gained| Devices::Cpu { threads_gained });
        let planner = planner::Planner::new(cpu.unwrap_or(Devices::Gpu), workers);
        Self { planner, wants_rehearsal: false }
    }

    fn begin(&mut self, has_gradients: bool) -> bool {
        self.planner.begin(has_gradients)
    }

    fn check_host(&self, available: u64, needed: u64) -> Option<Decided> {
        self.planner.check_host(available, needed).map(decided)
    }

    fn observe(&mut self, reports: Vec<Reported>) -> Option<Decided> {
        let report = |(trains, wall, operations, rows, loading, exchange, memory): Reported| {
            let memory = memory.map(|(room, share)| Memory { room, share });
            Report { trains, wall, operations, rows, loading, exchange, memory }
        };
        let advice = self.planner.observe(reports.into_iter().map(report).collect());
        self.follow(advice)
    }

    /// `growth` is `None` if there was nothing to rehearse, and infinite if memory ran out.
    fn rehearsed(&mut self, growth: Option<f64>) -> Option<Decided> {
        let advice = self.planner.rehearsed(match growth {
            None => Rehearsal::Nothing,
            Some(f64::INFINITY) => Rehearsal::TooLarge,
            Some(times) => Rehearsal::Took(times),
        });
        self.follow(advice)
    }
}

impl Planner {
    fn follow(&mut self, advice: Advice) -> Option<Decided> {
        self.wants_rehearsal = advice == Advice::Rehearse;
        match advice {
            Advice::Settle(decision) => Some(decided(decision)),
            Advice::Measure | Advice::Rehearse => None,
        }
    }
}

fn decided(decision: Decision) -> Decided {
    (decision.speeds, decision.why)
}

#[pyfunction]
fn describe(workers: usize, speeds: Vec<u64>) -> String {
    planner::describe(workers, &speeds)
}

#[pyfunction]
fn read_plan(text: &str) -> PyResult<Changes> {
    let plan = text.parse::<Plan>().map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(plan.changes)
}

#[pyfunction]
fn write_plan(workers: usize, changes: Changes) -> String {
    Plan { workers, changes }.to_string()
}

#[pyfunction]
fn available_memory() -> Option<u64> {
    abreast_cli::launch::available_memory()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Planner>()?;
    module.add_function(wrap_pyfunction!(describe, module)?)?;
    module.add_function(wrap_pyfunction!(read_plan, module)?)?;
    module.add_function(wrap_pyfunction!(write_plan, module)?)?;
    module.add_function(wrap_pyfunction!(available_memory, module)?)
}
