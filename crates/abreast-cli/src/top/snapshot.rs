//! One reading of the machine: its devices, its running runs, and the last few that have ended.

use std::time::SystemTime;

use abreast_devices::machine;
use abreast_record::Summary;
use serde_json::{Value, json};

use super::devices::{Device, Probe};
use crate::runs::{self, Run, State};

/// The figures of a running run are of its latest steps, within this many seconds.
const WINDOW: f64 = 10.0;
const ENDED_SHOWN: usize = 3;
/// A run is called quiet when its last step is this many steps' time ago, and this many seconds.
const QUIET: f64 = 5.0;

pub struct Snapshot {
    pub host: String,
    pub now: f64,
    pub devices: Vec<Device>,
    pub running: Vec<Live>,
    pub ended: Vec<Run>,
}

/// A run that is going on.
pub struct Live {
    pub run: Run,
    /// Of the latest steps of the workers that it has now.
    pub summary: Option<Summary>,
    /// For how long it has taken no step, if that is unusual.
    pub quiet: Option<f64>,
}

impl Snapshot {
    pub fn take(probe: &Probe) -> Self {
        let (host, mut runs) = (machine::name(), runs::outlines());
        // Machines may share a home folder.
        runs.retain(|run| run.start().host == host);
        let (running, mut ended): (Vec<_>, _) =
            runs.into_iter().partition(|run| run.state == State::Running);
        ended.truncate(ENDED_SHOWN);
        let running: Vec<_> =
            running.iter().filter_map(|run| Run::read(&run.folder).ok()).collect();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let running = running.into_iter().map(|run| Live::of(run, now)).collect();
        Self { host, now, devices: probe.read(), running, ended }
    }

    pub fn json(&self) -> Value {
        let running = self.running.iter().map(|live| live.run.json(live.summary.as_ref()));
        let ended = self.ended.iter().map(|run| run.json(None));
        json!({
            "host": self.host,
            "devices": self.devices,
            "runs": running.collect::<Vec<_>>(),
            "ended": ended.collect::<Vec<_>>(),
        })
    }
}

impl Live {
    pub fn of(run: Run, now: f64) -> Self {
        let (began, workers, _) = run.attempt();
        let ends = (0..workers).filter_map(|rank| run.record.spans(rank).next_back());
        let ends = ends.map(|(end, _)| end).filter(|&end| end > began);
        let (earliest, latest) = (ends.clone().reduce(f64::min), ends.reduce(f64::max));
        let mut summary =
            earliest.and_then(|end| Summary::since(&run.record, began.max(end - WINDOW)));
        if let Some(summary) = &mut summary {
            summary.workers.retain(|worker| worker.rank < workers);
        }
        let usual = summary.as_ref().map_or(0.0, |summary| summary.steps_per_second.recip());
        let quiet = latest.map(|end| now - end).filter(|&quiet| quiet > QUIET * usual.max(1.0));
        Self { run, summary, quiet }
    }
}
