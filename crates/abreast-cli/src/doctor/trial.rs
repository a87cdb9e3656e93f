//! `--trial`: runs `abreast._commands.doctor.trial` on the workers, and sums up the file that it writes.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

use super::Finding;
use crate::launch::{Count, DeviceOptions, Devices, Launch, Options, Output, Program};
use crate::{Context, Failure};

/// For each model, a step's milliseconds.
type Times = BTreeMap<String, Sides>;

#[derive(Deserialize)]
struct Sides {
    abreast: f64,
    #[serde(rename = "DDP")]
    ddp: f64,
    #[serde(rename = "one process")]
    alone: f64,
}

#[derive(Deserialize)]
struct Comparison {
    model: String,
    precision: String,
    rows: u64,
    verdict: String,
}

#[derive(Deserialize)]
struct Found {
    comparisons: Vec<Comparison>,
    host_ms: Times,
    step_ms: Times,
}

pub fn run(file: &Path, devices: DeviceOptions, context: &Context) -> Vec<(&'static str, Finding)> {
    let found = match launch(file, devices, context) {
        Ok(found) => found,
        Err(why) => {
            let remedy = "mend what is named above; the file has the parts that were finished";
            return vec![("trial", Finding::failed(why.summary(), remedy))];
        }
    };
    let mut findings = vec![("results", sameness(&found.comparisons, file))];
    for (topic, times) in [("host time", found.host_ms), ("step", found.step_ms)] {
        findings.extend(times.into_iter().map(|(model, Sides { abreast, ddp, alone })| {
            let peers = format!("DDP takes {ddp:.0} ms, and one process {alone:.0} ms");
            (topic, Finding::fine(format!("{model}: {abreast:.0} ms; {peers}")))
        }));
    }
    findings
}

fn launch(file: &Path, devices: DeviceOptions, context: &Context) -> Result<Found, Failure> {
    // A file that can't be written is told of before the minutes are spent.
    fs_err::File::create(file)?;
    let workers = match &devices.devices {
        Some(Devices::Named(named)) => named.len().max(2),
        _ => 2,
    };
    let (workers, hang_timeout) = (Count::Exactly(workers), Some(Duration::from_secs(300)));
    let options = Options { workers, devices, hang_timeout, ..Options::default() };
    let program = Program::module("abreast._commands.doctor.trial", &[file]);
    Launch { output: Output::Logged, announce: false, ..Launch::new(program, options) }
        .run(context)?;
    Ok(serde_json::from_slice(&fs_err::read(file)?)?)
}

fn sameness(comparisons: &[Comparison], file: &Path) -> Finding {
    let count = comparisons.len();
    let differing: Vec<_> = comparisons.iter().filter(|each| each.verdict == "differs").collect();
    match differing.first() {
        None => Finding::fine(format!("{count} steps gave the gradients of one process")),
        Some(Comparison { model, precision, rows, .. }) => Finding::failed(
            format!(
                "{} of {count} steps differ from one process's; the first is {model} in \
                 {precision} on {rows} rows",
                differing.len()
            ),
            format!(
                "this is a fault in abreast or in a kernel: report it, with {}",
                file.display()
            ),
        ),
    }
}
