//! The GPUs that this process may use: from NVML, or from torch where there is no NVML.

use std::collections::HashSet;
use std::env;

use abreast_devices::nvml::{self, Driver};
use abreast_devices::{Gpu, visible};
use serde::Deserialize;

use crate::{Context, Exit, Failure, say};

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const VISIBLE_TO_HIP: &str = "HIP_VISIBLE_DEVICES";

/// Where the list of GPUs comes from.
pub enum Inventory {
    Nvidia(Box<Driver>),
    /// Torch has counted these, and can tell nothing of their load.
    Counted(Vec<Counted>),
}

/// A GPU as `abreast._commands.gpus` describes it.
#[derive(Deserialize)]
struct Described {
    name: String,
    uuid: Option<String>,
}

/// A GPU that torch has counted.
pub struct Counted {
    /// Jobs of a scheduler may all know their cards as number 0, so leases go by this.
    uuid: String,
    name: String,
    /// What a list of visible devices must say to show this one.
    entry: String,
}

impl Inventory {
    /// Also warns of a mistake in `CUDA_VISIBLE_DEVICES`.
    pub fn open(context: &Context) -> Result<Self, Failure> {
        let Some(driver) = Driver::open().map_err(explain)? else {
            let described = context.ask_python("abreast._commands.gpus").unwrap_or_default();
            let mut lists = [VISIBLE_TO_HIP, VISIBLE].into_iter().flat_map(env::var);
            let list = lists.find(|list| !list.is_empty());
            return Ok(Self::Counted(identify(described, list.as_deref())));
        };
        if let Ok(list) = env::var(VISIBLE)
            && let (shown, Some(mistake)) = visible::narrow(&driver.gpus().map_err(explain)?, &list)
        {
            let left = say::count(shown.len(), "GPU");
            say::warning(format_args!("{VISIBLE}={list} shows {left}, as {mistake}"));
        }
        Ok(Self::Nvidia(Box::new(driver)))
    }

    /// The visible GPUs as they are now.
    pub fn gpus(&self) -> Result<Vec<Gpu>, Failure> {
        match self {
            Self::Nvidia(driver) => {
                let all = driver.gpus().map_err(explain)?;
                Ok(env::var(VISIBLE).map(|list| visible::narrow(&all, &list).0).unwrap_or(all))
            }
            Self::Counted(counted) => {
                let gpu = |(index, counted): (usize, &Counted)| {
                    let (uuid, name) = (counted.uuid.clone(), counted.name.clone());
                    Gpu { index, card: index, uuid, name, ..Gpu::default() }
                };
                Ok(counted.iter().enumerate().map(gpu).collect())
            }
        }
    }

    /// Says why [`Self::gpus`] is empty.
    pub fn why_none(&self) -> String {
        match (self, env::var(VISIBLE)) {
            (Self::Nvidia(_), Ok(list)) => format!("no GPU is visible with {VISIBLE}=\"{list}\""),
            _ => "no GPU was found".to_owned(),
        }
    }

    /// The variables that show a worker `gpu` alone.
    pub fn showing(&self, gpu: &Gpu) -> Vec<(String, String)> {
        match self {
            Self::Nvidia(_) => showing(&gpu.uuid),
            Self::Counted(counted) => showing(&counted[gpu.index].entry),
        }
    }
}

/// The variables that show a worker the GPUs of `list` alone. ROCm reads the second, if it is set.
pub fn showing(list: &str) -> Vec<(String, String)> {
    let for_hip = env::var_os(VISIBLE_TO_HIP).map(|_| VISIBLE_TO_HIP);
    [VISIBLE].into_iter().chain(for_hip).map(|name| (name.to_owned(), list.to_owned())).collect()
}

/// `list` is the list of visible devices under which torch counted.
fn identify(described: Vec<Described>, list: Option<&str>) -> Vec<Counted> {
    // Some consumer cards have no UUID of their own.
    let mut seen = HashSet::new();
    let are_distinct = described.iter().flat_map(|gpu| &gpu.uuid).all(|uuid| seen.insert(uuid));
    let counted = |(index, Described { name, uuid }): (usize, Described)| {
        let listed = list.and_then(|list| list.split(',').nth(index));
        let entry = listed.map_or(index.to_string(), |entry| entry.trim().to_owned());
        let uuid = uuid.filter(|_| are_distinct).unwrap_or(format!("number-{entry}"));
        Counted { uuid: format!("GPU-{uuid}"), name, entry }
    };
    described.into_iter().enumerate().map(counted).collect()
}

fn explain(error: nvml::Error) -> Failure {
    let hint = match error {
        nvml::Error::Library { .. } => "unset it to use the driver's own `libnvidia-ml.so.1`",
        nvml::Error::Driver(_) => {
            "see whether `nvidia-smi` works; after a driver update, restart the machine"
        }
    };
    Failure::from(error)
        .hint(hint)
        .hint("pass `--devices cpu` to do without GPUs")
        .exit(Exit::UNAVAILABLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_without_uuids_of_their_own_are_leased_by_their_entries() {
        let leased_as = |uuids: [Option<&str>; 2], list| {
            let gpus = uuids.map(|id| Described { name: String::new(), uuid: id.map(Into::into) });
            identify(gpus.into(), list).into_iter().map(|gpu| gpu.uuid).collect::<Vec<_>>()
        };
        assert_eq!(leased_as([Some("a"), None], None), ["GPU-a", "GPU-number-1"]);
        assert_eq!(leased_as([Some("0"); 2], Some("5, 3")), ["GPU-number-5", "GPU-number-3"]);
    }
}
