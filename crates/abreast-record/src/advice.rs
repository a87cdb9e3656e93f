//! Chooses the one change that would help a run most: the remedy for its largest loss.

use serde::Serialize;

use crate::{Event, Record, Summary, Treatment};

/// A smaller loss is not worth a change.
const WORTHWHILE: f64 = 0.1;
/// Every script does something outside its model, so only this much of that is a loss.
const OUTSIDE_ALLOWED: f64 = 0.4;
/// Splitting even the smallest PyTorch model adds a millisecond or two to its step.
const SHORT_STEP_SECONDS: f64 = 0.005;

/// What to change.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Advice {
    /// What limits the run: a field of [`Times`](crate::Times), or `outside` for the script's
    /// own work outside its model.
    pub limit: &'static str,
    /// The finding and its remedy, as a sentence with no capital or full stop.
    pub text: String,
}

impl Advice {
    pub(crate) fn of(summary: &Summary, record: &Record) -> Self {
        let (time, is_alone) = (summary.time, summary.workers.len() == 1);
        let collectives: u64 = summary.workers.iter().map(|w| w.total.collectives).sum();
        if !is_alone && collectives == 0 && record.models().is_empty() && !is_executable(record) {
            let text = "no parallel model was called, so every worker did all the work; unless \
                        the run is `--explicit`, a module with weights is one if all workers \
                        call it on the same batch, and `abreast.parallel(model)` names one";
            return Self { limit: "whole", text: text.to_owned() };
        }
        let longest_wait = summary.workers.iter().map(|w| w.time.slowest).fold(0.0, f64::max);
        let waiting = if summary.straggler.is_some() { longest_wait } else { time.slowest };
        let outside = if is_alone || is_on_gpus(record) { 0.0 } else { outside(summary) };
        // Twice the devices save half of the model's compute at best, and none of abreast's time.
        let own = if time.own >= (time.compute - outside) / 2.0 { time.own } else { 0.0 };
        let losses = [
            ("data", time.data),
            ("slowest", waiting),
            ("exchange", time.exchange),
            ("whole", time.whole),
            ("saving", time.saving),
            ("own", own),
            ("outside", outside - OUTSIDE_ALLOWED),
        ];
        let worthwhile = losses.into_iter().filter(|&(_, loss)| loss >= WORTHWHILE);
        let (limit, loss) =
            worthwhile.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(("compute", 0.0));
        let part = |fraction: f64| {
            // The figure that the summary shows, where it has one.
            let shown = time.parts().into_iter().zip(time.percents()).find(|p| p.0 == fraction);
            format!("{}% of the time", shown.map_or((100.0 * fraction).round() as u32, |p| p.1))
        };
        let lost = part(loss);
        let text = match (limit, summary.straggler) {
            ("data", _) if is_executable(record) => format!(
                "loading data takes {lost}; load the next batch on another thread, or prepare \
                 samples ahead of time"
            ),
            ("data", _) if is_alone => format!(
                "loading data takes {lost}; raise the DataLoader's `num_workers`, or prepare \
                 samples ahead of time"
            ),
            ("data", _) => format!(
                "loading data takes {lost}; raise the DataLoader's `num_workers`, or divide the \
                 loading with `abreast.loader(loader, spread=True)`"
            ),
            ("slowest", Some(rank)) => format!(
                "worker {rank} is the slowest, and keeps the others waiting for {lost}; free its \
                 device of other work, or run without it"
            ),
            ("slowest", None) => format!(
                "the workers wait for one another in turn for {lost}; free the machine of other \
                 work, or use fewer workers (`-n`)"
            ),
            ("exchange", _) => {
                format!("exchange takes {lost}; use a larger batch, or fewer workers (`-n`)")
            }
            ("whole", _) => format!(
                "every worker repeats {}, for {lost}; the report says what would let it split",
                slowest_whole_module(record).unwrap_or_else(|| "some operations".to_owned())
            ),
            ("saving", _) => format!("checkpoints take {lost}; save less often"),
            ("own", _) => format!(
                "abreast itself takes {lost}, as a step is many small operations, and more devices \
                 won't shorten that; use a larger batch{}{}",
                if is_executable(record) { "" } else { ", or `torch.compile`" },
                if is_alone { "" } else { ", or fewer workers (`-n`)" },
            ),
            ("outside", _) => format!(
                "{} goes on work outside the parallel model, such as the optimizer, which every \
                 worker repeats; use a larger batch, or move that work into the model",
                part(outside)
            ),
            _ => about_compute(summary, record, &part),
        };
        Self { limit, text }
    }
}

fn is_executable(record: &Record) -> bool {
    record.launcher.iter().any(|entry| matches!(entry.event, Event::Run { executable: true, .. }))
}

/// There the host's time outside the model is mostly a wait for the model's kernels.
fn is_on_gpus(record: &Record) -> bool {
    let mut entries = record.workers.values().flatten();
    entries.any(|entry| matches!(&entry.event, Event::Worker { device, .. } if device != "cpu"))
}

/// The least that any worker spends outside its model; 0 if the program doesn't time its model.
fn outside(summary: &Summary) -> f64 {
    let totals = summary.workers.iter().map(|worker| &worker.total);
    let timed = totals.filter(|total| total.in_model > 0.0);
    let parts = timed.map(|total| (total.seconds.compute - total.in_model) / total.seconds.total());
    parts.reduce(f64::min).unwrap_or(0.0)
}

/// With no loss to remedy, the question is whether more workers would pay.
fn about_compute(summary: &Summary, record: &Record, part: &dyn Fn(f64) -> String) -> String {
    let (part, own) = (part(summary.time.compute), part(summary.time.own));
    let totals = summary.workers.iter().map(|worker| &worker.total);
    let step = totals.map(|total| total.seconds.compute / total.count as f64).fold(0.0, f64::max);
    let has_shed = record.happenings().iter().any(|entry| match entry.event {
        Event::Decision { workers, .. } => workers < record.workers.len(),
        _ => false,
    });
    if summary.workers.len() > 1 && !is_executable(record) && step < SHORT_STEP_SECONDS {
        format!(
            "a step's compute takes only {:.1} ms, too little to gain from splitting it; use a \
             larger batch, or fewer workers (`-n`)",
            1e3 * step
        )
    } else if has_shed {
        format!(
            "{part} is compute, and the planner let workers go; use faster devices, or a larger \
             batch, for which it may keep more"
        )
    } else if summary.time.own >= WORTHWHILE {
        format!(
            "{part} is compute, so more or faster devices would help, though not with the {own} \
             that abreast itself takes"
        )
    } else {
        format!("{part} is compute, so more or faster devices would help")
    }
}

fn slowest_whole_module(record: &Record) -> Option<String> {
    let modules = record.models().into_iter().flat_map(|(_, modules)| modules);
    let whole = modules.filter(|m| m.treatment != Treatment::Split && !m.why.is_empty());
    let module = whole.max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
    let part = if module.treatment == Treatment::Whole { "" } else { "a part of " };
    Some(match module.name.as_str() {
        "" => format!("{part}{}", module.class),
        name => format!("{part}`{name}` ({})", module.class),
    })
}
