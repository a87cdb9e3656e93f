//! Divides rows by each device's speed and free memory.

use super::{Memory, Report, seconds};

/// One worker is clearly slower than another if its rows take this many times as long.
const CLEAR: f64 = 1.2;
/// The difference is lasting if every one of this many steps shows it, over this many seconds.
const LASTING: (usize, f64) = (8, 3.0);
/// The part of a GPU's free memory that a share may fill. The allocator wastes the rest.
const USABLE: f64 = 0.9;
/// The speed of an average worker.
const GRAIN: f64 = 16.0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Shift {
    Nothing,
    To { speeds: Vec<u64>, because: String },
}

/// Whether the first `kept` GPUs could hold every worker's share among them, in even parts.
pub(super) fn fits_on(kept: usize, reports: &[Report]) -> bool {
    let memories = reports.iter().filter_map(|report| report.memory);
    let part = memories.clone().map(|memory| memory.share).sum::<u64>() as f64 / kept as f64;
    memories.take(kept).all(|memory| part <= USABLE * memory.room as f64)
}

/// How `speeds` should change, or `None` if more steps must show whether a difference lasts.
pub(super) fn weigh(speeds: &[u64], steps: &[Vec<Report>]) -> Option<Shift> {
    let Some(last) = steps.last() else { return Some(Shift::Nothing) };
    let ranks = 0..speeds.len();
    let work = |reports: &[Report], rank: usize| reports[rank].operations + reports[rank].rows;
    let total = |rank| steps.iter().map(|reports| work(reports, rank)).sum::<f64>();
    let by_total = |a: &usize, b: &usize| total(*a).total_cmp(&total(*b));
    let (fast, slow) = (ranks.clone().min_by(by_total)?, ranks.clone().max_by(by_total)?);
    let is_uneven = total(fast) > 0.0
        && steps.iter().all(|reports| work(reports, slow) > CLEAR * work(reports, fast));
    if is_uneven && (steps.len() < LASTING.0 || seconds(steps) < LASTING.1) {
        return None;
    }

    let pace = |rank: usize| speeds[rank] as f64 / if is_uneven { total(rank) } else { 1.0 };
    let paces: Vec<_> = ranks.clone().map(pace).collect();
    let sum = speeds.iter().sum::<u64>() as f64;
    let most = |rank: usize| match last[rank].memory {
        Some(Memory { room, share }) if share > 0 => {
            speeds[rank] as f64 / sum * USABLE * room as f64 / share as f64
        }
        _ => f64::INFINITY,
    };
    let caps: Vec<_> = ranks.clone().map(most).collect();
    let Some((parts, full)) = fill(&paces, &caps) else { return Some(Shift::Nothing) };
    let because = match full {
        Some(rank) => format!("worker {rank} is short of memory"),
        None if is_uneven => format!("worker {slow} is slower than worker {fast}"),
        None => return Some(Shift::Nothing),
    };
    let scale = GRAIN * speeds.len() as f64;
    // Rounding down keeps a full device within its memory. The addend absorbs floating-point error.
    let speeds = parts.iter().map(|part| ((part * scale + 1e-6) as u64).max(1)).collect();
    Some(Shift::To { speeds, because })
}

/// Parts of 1 in proportion to `speeds`, none above its cap, and a worker that reached its own.
fn fill(speeds: &[f64], caps: &[f64]) -> Option<(Vec<f64>, Option<usize>)> {
    let mut full: Vec<usize> = vec![];
    loop {
        let open = || (0..speeds.len()).filter(|rank| !full.contains(rank));
        open().next()?;
        let left = 1.0 - full.iter().map(|&rank| caps[rank]).sum::<f64>();
        let scale = left / open().map(|rank| speeds[rank]).sum::<f64>();
        let Some(over) = open().find(|&rank| speeds[rank] * scale > caps[rank]) else {
            let part = |rank| if full.contains(&rank) { caps[rank] } else { speeds[rank] * scale };
            return Some(((0..speeds.len()).map(part).collect(), full.first().copied()));
        };
        full.push(over);
    }
}
