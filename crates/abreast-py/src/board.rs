//! `abreast._native.board`: this worker's row on the launcher's board.

use std::fs::File;
use std::os::fd::{AsFd, RawFd};

use abreast_comm::board;
use pyo3::prelude::*;

/// Something that may take long.
#[pyclass(frozen, from_py_object, module = "abreast._native.board")]
#[derive(Clone, Copy)]
enum Activity {
    #[pyo3(name = "ALONE")]
    Alone,
    #[pyo3(name = "PROMPTING")]
    Prompting,
    #[pyo3(name = "SAVING")]
    Saving,
    #[pyo3(name = "ON_DEVICE")]
    OnDevice,
}

impl From<Activity> for board::Activity {
    fn from(activity: Activity) -> Self {
        match activity {
            Activity::Alone => Self::Alone,
            Activity::Prompting => Self::Prompting,
            Activity::Saving => Self::Saving,
            Activity::OnDevice => Self::OnDevice,
        }
    }
}

/// A worker's row. A new one is on no board, and shows nothing.
#[pyclass(frozen, module = "abreast._native.board")]
struct Row(board::Row);

#[pymethods]
impl Row {
    #[new]
    fn new() -> Self {
        Self(board::Row::default())
    }

    /// The row of worker `rank` on the board behind `fd`, which may then be closed.
    #[staticmethod]
    fn open(fd: RawFd, rank: usize) -> PyResult<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/self/fd/{fd}"))?;
        Ok(Self(board::Row::open(memory.as_fd(), rank)?))
    }

    fn show_step(&self, finished: u64) {
        self.0.show_step(finished);
    }

    fn begin(&self, activity: Activity) {
        self.0.begin(activity.into());
    }

    fn end(&self, activity: Activity) {
        self.0.end(activity.into());
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Activity>()?;
    module.add_class::<Row>()
}
