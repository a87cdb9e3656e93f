//! Checkpoints that load on any device and worker count.
//!
//! A checkpoint is a folder of safetensors files and a JSON manifest with their checksums. It holds
//! a [`State`]: named trees of [`Value`]s. A [`Store`] owns a folder of checkpoints, and a
//! [`Writer`] saves to it in the background. Reading a [`Checkpoint`] needs no lock.
//!
//! ```
//! use abreast_store::{Dtype, Options, State, Store, Tensor, Value};
//!
//! # let folder = tempfile::tempdir()?;
//! let mut store = Store::open(folder.path(), Options::default())?;
//! let bias = Tensor::new(Dtype::F32, vec![1], 0.5f32.to_le_bytes().to_vec())?;
//! store.save(&State::at(500).with("model", Value::dict([("bias", bias.clone())])))?;
//!
//! let (_checkpoint, state) = store.restore()?.newest.expect("one was saved");
//! assert_eq!(state.step, 500);
//! assert_eq!(state.get("model").and_then(|model| model.get("bias")), Some(&bias.into()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checkpoint;
mod diff;
mod disk;
mod error;
mod manifest;
mod receipt;
mod schedule;
mod store;
mod tensor;
mod tensor_file;
mod value;
pub mod weights;
mod writer;

pub use checkpoint::Checkpoint;
pub use diff::{Difference, Distance, differences};
pub use error::{Damage, Error, Result};
pub use manifest::FORMAT_VERSION;
pub use receipt::Drift;
pub use schedule::{Every, Schedule};
pub use store::{Options, Restored, Store};
pub use tensor::{Bytes, Dtype, Tensor};
pub use value::{MAX_DEPTH, PROGRESS, State, Value};
pub use writer::Writer;
