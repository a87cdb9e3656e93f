//! What a log holds. These types are the stored format: add to them, but never rename or remove.

use serde::{Deserialize, Serialize};

use crate::Span;

/// One line of a log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
    /// When, in seconds since 1970.
    pub time: f64,
}

/// Something that happened in a run. All text may come from the script, and is not to be trusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The first line of every log.
    Log {
        /// Of the format.
        version: u32,
    },
    /// The launcher has started.
    Run {
        /// The script or program, with its arguments.
        command: String,
        /// Whether that is an executable, and so no PyTorch script.
        #[serde(default)]
        executable: bool,
        /// The working directory.
        directory: String,
        /// The machine's name.
        host: String,
        /// The launcher's process.
        pid: u32,
        /// The seed of all workers.
        seed: u32,
        /// The release of abreast.
        abreast: String,
    },
    /// The launcher starts workers, for the first time or after a fault.
    Attempt {
        /// How many.
        workers: usize,
        /// Completes "3 workers on ...".
        place: String,
    },
    /// An attempt has failed.
    Fault {
        /// The workers that had the fault.
        workers: Vec<usize>,
        /// What happened, on one line.
        message: String,
        /// The worker's own error, if it had one.
        #[serde(default)]
        detail: String,
    },
    /// The run is over.
    End {
        /// The launcher's exit code.
        code: u8,
    },
    /// A worker has started.
    Worker {
        /// Its process.
        pid: u32,
        /// `cpu` or `cuda`.
        device: String,
    },
    /// A worker has finished some steps.
    Steps(Span),
    /// How the modules of a call were treated. It replaces any earlier event of the same name.
    Model {
        /// The module that was called.
        name: String,
        /// It and all beneath it, each before its children.
        modules: Vec<Module>,
    },
    /// The planner has chosen how many workers to keep.
    Decision {
        /// How many.
        workers: usize,
        /// Why, on one line.
        why: String,
    },
    /// A checkpoint is being saved.
    Checkpoint {
        /// The checkpoint's own step number.
        step: u64,
        /// Where it goes.
        path: String,
    },
    /// A checkpoint has been restored. Steps are counted on from it.
    Resumed {
        /// The checkpoint's own step number.
        step: u64,
        /// Where it is.
        path: String,
    },
    /// A line that the user was shown.
    Note {
        /// The line.
        message: String,
    },
}

/// One module of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// Its dotted path in the model; empty for the model itself.
    pub name: String,
    /// Its class.
    pub class: String,
    /// How many modules it is inside.
    pub depth: usize,
    /// How many weights it has, with its children's.
    pub parameters: u64,
    /// How its work was shared.
    pub treatment: Treatment,
    /// How long its forward took in one call, with its children's.
    #[serde(default)]
    pub seconds: f64,
    /// Why it, or an operation of its own, ran whole.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub why: String,
}

/// How a module's work was shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Treatment {
    /// Each worker computed its own rows.
    Split,
    /// Some of its work was split, and some ran whole.
    Mixed,
    /// Every worker computed all of it.
    Whole,
    /// It was not called.
    #[serde(other)]
    Unused,
}

const TEXT_BYTES: usize = 4000;
const NAME_BYTES: usize = 400;
const MOST_MODULES: usize = 1000;

impl Event {
    /// Shortens whatever a script could make as long as it likes.
    pub(crate) fn clip(&mut self) {
        match self {
            Self::Run { command: text, .. }
            | Self::Decision { why: text, .. }
            | Self::Note { message: text } => clip(text, TEXT_BYTES),
            Self::Fault { message, detail, .. } => {
                clip(message, TEXT_BYTES);
                clip(detail, TEXT_BYTES);
            }
            Self::Model { name, modules } => {
                clip(name, NAME_BYTES);
                let mut depths: Vec<_> = modules.iter().map(|module| module.depth).collect();
                depths.sort_unstable();
                if let Some(&too_deep) = depths.get(MOST_MODULES) {
                    modules.retain(|module| module.depth < too_deep.max(2));
                    modules.truncate(MOST_MODULES);
                }
                for Module { name, class, why, .. } in modules {
                    [name, class, why].into_iter().for_each(|text| clip(text, NAME_BYTES));
                }
            }
            _ => {}
        }
    }
}

/// Takes out the middle, as a traceback says most at its end.
fn clip(text: &mut String, bytes: usize) {
    if text.len() > bytes {
        let boundary = |from: usize| (from..).find(|&at| text.is_char_boundary(at)).unwrap_or(0);
        let middle = boundary(bytes / 2)..boundary(text.len() - bytes / 2);
        text.replace_range(middle, " ... ");
    }
}
