//! The checks that run Python: torch's build, NCCL, and a real exchange between two workers.

use std::time::Duration;

use abreast_core::units::format_size;
use abreast_devices::Gpu;
use serde::Deserialize;

use super::Finding;
use crate::inventory::Inventory;
use crate::launch::{Count, DeviceOptions, Launch, Options, Output, Program};
use crate::{Context, Failure, say};

/// Slower than any healthy path between two GPUs of one machine.
const SLOW_BYTES_PER_SECOND: u64 = 1 << 30;

/// What `abreast._commands.doctor.build` reports.
#[derive(Deserialize)]
pub struct Torch {
    version: String,
    /// `CUDA 13.0`, `ROCm 7.1`, or nothing for a CPU build.
    platform: Option<String>,
    nccl: Option<String>,
    /// How many GPUs it can compute on.
    pub gpus: usize,
    /// Why it cannot, in its own words.
    problem: Option<String>,
}

/// What `abreast._commands.doctor.exchange` reports.
#[derive(Deserialize)]
struct Measured {
    route: String,
    is_detour: bool,
    on_gpus: bool,
    is_right: bool,
    small_seconds: f64,
    bytes_per_second: u64,
}

pub fn torch(
    torch: &Result<Torch, Failure>,
    inventory: &Result<Inventory, Failure>,
    gpus: &[Gpu],
) -> Finding {
    let torch = match torch {
        Ok(torch) => torch,
        Err(why) => {
            return Finding::failed(why.summary(), "install torch 2.11 or later beside abreast");
        }
    };
    let build = format!("{} for {}", torch.version, torch.platform.as_deref().unwrap_or("the CPU"));
    if gpus.is_empty() || torch.gpus > 0 {
        return Finding::fine(build);
    }
    let supported = match inventory {
        Ok(Inventory::Nvidia(driver)) => driver.cuda_version(),
        _ => None,
    };
    let which = supported.map_or("these GPUs".to_owned(), |(major, minor)| {
        format!("CUDA {major}.{minor} or older, which this driver supports")
    });
    let problem = torch.problem.as_ref().map_or(String::new(), |why| format!(": {why}"));
    Finding::failed(
        format!("{build} cannot use the {}{problem}", say::count(gpus.len(), "GPU")),
        format!("install a build of torch for {which}, or update the driver"),
    )
}

pub fn nccl(torch: &Result<Torch, Failure>, gpus: &[Gpu]) -> Finding {
    match torch.as_ref().ok().and_then(|torch| torch.nccl.as_ref()) {
        Some(version) => Finding::fine(version),
        None if gpus.len() < 2 => Finding::fine("absent, and not needed with fewer than two GPUs"),
        None => Finding::warning(
            "torch has none, so GPUs exchange through host memory",
            "install a build of torch for CUDA or ROCm, which comes with it",
        ),
    }
}

pub fn exchange(devices: DeviceOptions, context: &Context) -> Finding {
    let measured = match measure(devices, context) {
        Ok(measured) => measured,
        Err(why) => {
            return Finding::failed(
                format!("it was not measured: {}", why.summary()),
                "mend what is named above; if the GPUs are busy, pass `--wait` or `--devices cpu`",
            );
        }
    };
    let found = format!(
        "2 workers through {}: a small sum takes {:.0} µs, a large one runs at {}/s",
        measured.route,
        measured.small_seconds * 1e6,
        format_size(measured.bytes_per_second)
    );
    let bios = "turn off PCIe ACS and the IOMMU's translation, in the firmware or with `iommu=pt`; \
                NCCL_DEBUG=WARN shows NCCL's own account";
    if !measured.is_right {
        Finding::failed(format!("a sum through {} came out wrong", measured.route), bios)
    } else if measured.is_detour {
        Finding::warning(found, bios)
    } else if measured.on_gpus && measured.bytes_per_second < SLOW_BYTES_PER_SECOND {
        Finding::warning(found, "that is slow: look at the slots' widths in `nvidia-smi -q`")
    } else {
        Finding::fine(found)
    }
}

fn measure(devices: DeviceOptions, context: &Context) -> Result<Measured, Failure> {
    let result = tempfile::NamedTempFile::new()?;
    let program = Program::module("abreast._commands.doctor.exchange", &[result.path()]);
    let hang_timeout = Some(Duration::from_secs(300));
    let options =
        Options { workers: Count::Exactly(2), devices, hang_timeout, ..Options::default() };
    Launch { output: Output::Logged, announce: false, ..Launch::new(program, options) }
        .run(context)?;
    Ok(serde_json::from_reader(result)?)
}
