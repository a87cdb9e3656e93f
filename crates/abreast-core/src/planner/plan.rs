//! A run's decisions in a form that `--plan` takes back.

use std::fmt;
use std::str::FromStr;

/// The largest speed, which keeps sums of them far from overflow.
const FASTEST: u64 = 1 << 20;

/// The workers that a run starts with, and each change to their shares.
///
/// It is written `4,9:20+16+16+12,300:1`: four workers with even shares, which from the 9th call
/// of a parallel model on divide rows in those proportions, and from the 300th leave all to the
/// lead. A change with fewer speeds than there are workers sheds the last of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// How many workers start.
    pub workers: usize,
    /// The number of a call, from 1, and the speeds that apply from it on.
    pub changes: Vec<(u64, Vec<u64>)>,
}

/// Why a text is no plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; copy the plan that a run has printed, such as `2` or `2,8:1`")]
pub struct PlanError(String);

impl FromStr for Plan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let number = |word: &str, most: u64, what: &str| {
            let read = word.trim().parse().ok().filter(|number| (1..=most).contains(number));
            read.ok_or_else(|| PlanError(format!("`{word}` is not {what}")))
        };
        let mut parts = text.split(',');
        let workers = number(parts.next().unwrap_or(""), FASTEST, "a count of workers")? as usize;
        let mut changes = Vec::new();
        let (mut previous, mut left) = (0, workers);
        for part in parts {
            let wrong = |why: &str| PlanError(format!("`{part}` {why}"));
            let (call, speeds) = part.split_once(':').ok_or_else(|| wrong("lacks a `:`"))?;
            let call = number(call, u64::MAX, "the number of a call")?;
            let speeds = speeds.split('+').map(|speed| number(speed, FASTEST, "a share"));
            let speeds = speeds.collect::<Result<Vec<_>, _>>()?;
            if call <= previous {
                return Err(wrong("must name a later call than the change before it"));
            }
            if left == 1 {
                return Err(wrong("changes the shares of a worker that is alone"));
            }
            if speeds.len() > left {
                return Err(wrong(&format!(
                    "has more shares than the {left} workers that are left"
                )));
            }
            (previous, left) = (call, speeds.len());
            changes.push((call, speeds));
        }
        Ok(Self { workers, changes })
    }
}

/// What a run that started with `workers` does from a change to these `speeds` on, in words.
pub fn describe(workers: usize, speeds: &[u64]) -> String {
    let who = match speeds.len() {
        1 => format!("going on with 1 worker of {workers}"),
        kept if kept < workers => format!("going on with {kept} workers of {workers}"),
        _ => format!("keeping {workers} workers"),
    };
    if speeds.iter().all(|&speed| speed == speeds[0]) {
        return who;
    }
    let sum = speeds.iter().sum::<u64>() as f64;
    let shares: Vec<_> =
        speeds.iter().map(|&w| format!("{:.0}%", 100.0 * w as f64 / sum)).collect();
    format!("{who}, with shares of {}", shares.join(" + "))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.workers)?;
        self.changes.iter().try_for_each(|(call, speeds)| {
            let speeds: Vec<_> = speeds.iter().map(u64::to_string).collect();
            write!(f, ",{call}:{}", speeds.join("+"))
        })
    }
}
