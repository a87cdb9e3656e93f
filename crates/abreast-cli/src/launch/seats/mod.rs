//! Chooses the devices of a run: how many workers there are, and what each one gets.

mod options;
mod request;

use std::env;
use std::os::fd::{AsRawFd, OwnedFd};

use abreast_core::planner::affordable_workers;
use abreast_devices::claim::{Amount, Granted};
use abreast_devices::cluster::Rank;
use abreast_devices::{cpu, memory};

pub use self::options::{DeviceOptions, Devices};
use self::request::Request;
use super::Launch;
use super::options::Count;
use crate::inventory::{self, Inventory};
use crate::{Context, Exit, Failure, say};

/// More CPU workers than this seldom pay, and each one costs a copy of the model.
const MOST_AUTOMATIC_CPU_WORKERS: usize = 8;

/// What one worker gets.
#[derive(Debug, Default)]
pub struct Seat {
    /// Set for this worker alone, after all that the launcher sets, so it overrides that.
    pub environment: Vec<(String, String)>,
    /// Inherited by this worker alone, under the same numbers, and closed when it has exited.
    pub held: Vec<OwnedFd>,
}

/// The seats of one attempt at a run, by rank.
#[derive(Debug)]
pub struct Seating {
    pub seats: Vec<Seat>,
    /// Completes "3 workers on ...".
    pub place: String,
}

/// Finds a seat for each worker. `restarting` is set after a fault, when fewer devices may remain.
pub fn choose(launch: &Launch, context: &Context, restarting: bool) -> Result<Seating, Failure> {
    let (count, options) = (launch.options.workers, &launch.options.devices);
    let inventory = match find_gpus(options, context)? {
        Ok(inventory) => inventory,
        Err(place) => {
            let automatic = cpu::cores().min(MOST_AUTOMATIC_CPU_WORKERS);
            let automatic = affordable_workers(automatic, memory::available().unwrap_or(u64::MAX));
            return Ok(on_cpu(if let Count::Exactly(n) = count { n } else { automatic }, place));
        }
    };
    let amount = match (count, &options.devices) {
        (Count::Exactly(n), _) if restarting || options.share_devices => Amount::UpTo(n),
        (Count::Exactly(n), _) => Amount::Exactly(n),
        (Count::Auto, Some(Devices::Named(_))) if !restarting => {
            Amount::Exactly(request::candidates(&inventory, options)?.len())
        }
        (Count::Auto, _) => Amount::AllAlike,
    };
    let granted = Request::new(launch, &inventory, amount).grant()?;
    let workers = match count {
        Count::Exactly(workers) if options.share_devices => workers,
        _ => granted.len(),
    };
    if granted.iter().any(|other| other.gpu.name != granted[0].gpu.name) {
        say::warning(
            "these GPUs are of different models, whose random draws and speeds differ; \
             choose like ones with `--devices`",
        );
    }
    on_gpus(&granted, workers, &inventory, options)
}

/// Finds the seat of one rank of another launcher's job.
pub fn choose_for(rank: &Rank, launch: &Launch, context: &Context) -> Result<Seating, Failure> {
    let options = &launch.options.devices;
    let inventory = match find_gpus(options, context)? {
        Ok(inventory) => inventory,
        Err(place) => return Ok(on_cpu(1, place)),
    };
    let request = Request::new(launch, &inventory, Amount::OneFor(rank.local_rank));
    let granted =
        if options.share_devices { request.share(rank.local_rank)? } else { request.grant()? };
    on_gpus(&granted, 1, &inventory, options)
}

/// An inventory with GPUs in it, or else the words for running on the CPU.
fn find_gpus(
    options: &DeviceOptions,
    context: &Context,
) -> Result<Result<Inventory, String>, Failure> {
    if options.devices == Some(Devices::Cpu) {
        return Ok(Err("CPU".to_owned()));
    }
    let inventory = Inventory::open(context)?;
    if !inventory.gpus()?.is_empty() {
        Ok(Ok(inventory))
    } else if options.devices.is_none() {
        Ok(Err(format!("CPU ({})", inventory.why_none())))
    } else {
        Err(Failure::new("cannot use the GPUs that `--devices` asks for")
            .cause(inventory.why_none())
            .hint("`abreast doctor` looks for the reason; `--devices cpu` uses the CPU")
            .hint("a count of workers is given with `-n`")
            .exit(Exit::UNAVAILABLE))
    }
}

fn on_cpu(workers: usize, place: String) -> Seating {
    // Or a script that takes CUDA when it can would put every worker on one card, unleased.
    let mut environment = inventory::showing("");
    environment.push(("ABREAST_DEVICE".into(), "cpu".into()));
    let seat = |_| Seat { environment: environment.clone(), held: vec![] };
    Seating { seats: (0..workers).map(seat).collect(), place }
}

fn on_gpus(
    granted: &[Granted],
    workers: usize,
    inventory: &Inventory,
    options: &DeviceOptions,
) -> Result<Seating, Failure> {
    let seat = |rank: usize| {
        let Granted { gpu, lease } = &granted[rank * granted.len() / workers];
        let held = lease.iter().map(|lease| lease.descriptor()).collect::<Result<Vec<_>, _>>()?;
        let mut environment = inventory.showing(gpu);
        // Code that takes another launcher's `LOCAL_RANK` for a device must find the only one.
        let local = env::var_os("LOCAL_RANK").map(|_| ("LOCAL_RANK", "0"));
        let shared = options.share_devices.then_some(("ABREAST_SHARE_DEVICES", "1"));
        let fixed = [Some(("ABREAST_DEVICE", "cuda")), local, shared].into_iter().flatten();
        environment.extend(fixed.map(|(k, v)| (k.into(), v.into())));
        let number = |fd: &OwnedFd| ("ABREAST_LEASE_FD".to_owned(), fd.as_raw_fd().to_string());
        environment.extend(held.iter().map(number));
        Ok(Seat { environment, held })
    };
    let indices: Vec<_> = granted.iter().map(|granted| granted.gpu.index).collect();
    let place = format!("{} ({})", request::gpus(&indices), granted[0].gpu.name);
    Ok(Seating { seats: (0..workers).map(seat).collect::<Result<_, Failure>>()?, place })
}
