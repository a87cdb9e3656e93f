//! `abreast doctor`: looks at what a run depends on, and gives each fault's remedy.

mod machine;
mod software;
mod trial;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use clap::builder::styling::AnsiColor;

use crate::inventory::Inventory;
use crate::launch::{DeviceOptions, Devices};
use crate::{Context, Exit, Failure, say};

const EXAMPLES: &str = "\
Examples:
  abreast doctor                     Check this machine
  abreast doctor --devices 2,3       Measure the exchange between these two GPUs
  abreast doctor --trial gpus.json   Train real models too, and keep the results";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where to measure the exchange.
    #[command(flatten)]
    devices: DeviceOptions,

    /// Also train real architectures, against one process and DDP, and write the results to FILE.
    #[arg(long, value_name = "FILE")]
    trial: Option<PathBuf>,
}

pub fn main(args: Args, context: &Context) -> Result<Exit, Failure> {
    let mut has_failed = false;
    let mut report = |topic: &str, finding: Finding| {
        has_failed |= finding.grade == Grade::Failed;
        finding.print(topic);
    };
    let inventory = Inventory::open(context);
    let gpus = inventory.iter().flat_map(Inventory::gpus).flatten().collect::<Vec<_>>();
    report("driver", machine::driver(&inventory, &gpus));
    for finding in machine::faulty_gpus(&inventory) {
        report("GPUs", finding);
    }
    let torch = context.ask_python::<software::Torch>("abreast._commands.doctor.build");
    report("torch", software::torch(&torch, &inventory, &gpus));
    report("NCCL", software::nccl(&torch, &gpus));
    report("peer links", machine::links(&gpus));
    report("/dev/shm", machine::shared_memory());
    report("leases", machine::leases());

    let mut devices = args.devices;
    if devices.devices.is_none() && !torch.as_ref().is_ok_and(|torch| torch.gpus > 0) {
        devices.devices = Some(Devices::Cpu);
    }
    devices.share_devices |= gpus.len() == 1;
    report("exchange", software::exchange(devices.clone(), context));
    if let Some(file) = args.trial {
        for (topic, finding) in trial::run(&file, devices, context) {
            report(topic, finding);
        }
    }
    Ok(if has_failed { Exit::FAILURE } else { Exit::SUCCESS })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Grade {
    Fine,
    /// Runs work, but not as well as they could.
    Warning,
    Failed,
}

/// What one check found. Only a fine one can be without a remedy.
struct Finding {
    grade: Grade,
    found: String,
    remedy: Option<String>,
}

impl Finding {
    fn fine(found: impl Display) -> Self {
        Self { grade: Grade::Fine, found: found.to_string(), remedy: None }
    }

    fn warning(found: impl Display, remedy: impl Display) -> Self {
        Self { grade: Grade::Warning, found: found.to_string(), remedy: Some(remedy.to_string()) }
    }

    fn failed(found: impl Display, remedy: impl Display) -> Self {
        Self { grade: Grade::Failed, ..Self::warning(found, remedy) }
    }

    fn print(&self, topic: &str) {
        let (style, word) = match self.grade {
            Grade::Fine => (AnsiColor::Green.on_default(), "ok"),
            Grade::Warning => (say::WARNING, "warning"),
            Grade::Failed => (say::ERROR, "failed"),
        };
        let mut text = format!("{style}{word:<8}{style:#}{topic:<12}{}\n", self.found);
        if let Some(remedy) = &self.remedy {
            let hint = say::HINT;
            text += &format!("{:20}{hint}remedy{hint:#}: {remedy}\n", "");
        }
        // A closed pipe leaves nowhere to complain.
        let _ = anstream::stdout().write_all(text.as_bytes());
    }
}
