//! The record of a run: what happened in it, and where its time went.
//!
//! The launcher and each worker write a log of [`Event`]s into the run's folder, as JSON Lines.
//! A worker does it through a [`Recorder`]. [`Record`] reads a folder, and [`Summary`] adds it up.
//!
//! ```
//! use abreast_record::{Phase, Record, Recorder, Summary};
//!
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! // Under `abreast run`, a program calls `Recorder::from_environment()`.
//! let recorder = Recorder::new(folder, 0, "cpu");
//! for _ in 0..10 {
//!     let batch = recorder.spend(Phase::Data, || vec![0.0; 64]);
//!     recorder.trained_on(batch.len() as u64, 32);
//!     recorder.step();
//! }
//! drop(recorder);
//!
//! let summary = Summary::of(&Record::read(folder)?).unwrap();
//! assert_eq!((summary.steps, summary.samples), (10, 640));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! * **Recording never fails a run.** A log that cannot be written is given up.
//! * **A step costs no system call**, but for a few a second: steps are written in [`Span`]s.
//! * **A log is bounded.** Old spans are merged, so totals stay exact and no period goes missing.
//! * **A log cut short still reads.** A line is one write, and a broken line is passed over.

mod advice;
mod event;
mod log;
mod record;
mod recorder;
mod span;
mod steps;
mod summary;

pub use advice::Advice;
pub use event::{Entry, Event, Module, Treatment};
pub use log::{LOG_BYTES, Log, VERSION};
pub use record::{ReadError, Record};
pub use recorder::{FOLDER_VARIABLE, Mark, Phase, Recorder};
pub use span::{Span, Times};
pub use steps::{Batch, Rounds, Steps};
pub use summary::{Summary, WorkerSummary};
