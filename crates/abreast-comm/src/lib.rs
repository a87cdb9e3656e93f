//! Collectives between the workers of one machine, through shared memory.
//!
//! One process creates a [`Segment`], and each worker joins it as a [`Group`]. Workers are usually
//! processes that inherit the segment's descriptor, but threads will do:
//!
//! ```
//! use std::os::fd::AsFd;
//!
//! use abreast_comm::{Group, Segment};
//!
//! let segment = Segment::create(3)?;
//! std::thread::scope(|scope| {
//!     for rank in 0..3 {
//!         let mut group = Group::join(segment.as_fd(), rank).unwrap();
//!         scope.spawn(move || {
//!             let mut gradient = [rank as f32, 1.0];
//!             group.sum(&mut gradient, "the gradient").unwrap();
//!             assert_eq!(gradient, [3.0, 3.0]);
//!         });
//!     }
//! });
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! * **Every worker gets the same bits**, run after run: values are combined in rank order, and
//!   16-bit floats in `f32`.
//! * **A mistake is an error, not a hang.** Each collective has a [`Tag`]. Workers that disagree
//!   get [`Error::OutOfStep`], and workers that wait for a dead one get [`Error::WorkerLost`].
//! * **Memory is bounded.** Data of any size passes through about 1 MiB a worker.

mod attendance;
mod background;
mod barrier;
pub mod board;
mod book;
mod cores;
mod element;
mod error;
mod group;
mod lane;
mod ledger;
#[cfg(test)]
mod model_check;
mod moving;
mod parcel;
mod parts;
mod process;
mod reducing;
mod segment;
mod step;
mod ticket;

pub use attendance::Attendance;
pub use background::Pending;
pub use book::Book;
pub use element::{Element, Reduction};
pub use error::Error;
pub use group::Group;
pub use half::{bf16, f16};
pub use ledger::{Ledger, Terms, Turn, Visit};
pub use parcel::{Contents, Parcel};
pub use segment::{MAX_WORKERS, Segment};
pub use step::{Attempt, Tag};
pub use ticket::Ticket;
