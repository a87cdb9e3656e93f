//! The choices that shape a run.

use std::str::FromStr;
use std::time::Duration;

use abreast_comm::MAX_WORKERS;
use abreast_core::planner::Plan;
use abreast_core::units::parse_duration;
use clap::ValueEnum;

use super::seats::DeviceOptions;

/// The flags of `abreast run`.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// How many workers to start; `auto` keeps as many as pay
    #[arg(short = 'n', long, value_name = "COUNT|auto", default_value = "auto")]
    #[arg(allow_negative_numbers = true)]
    pub workers: Count,

    /// Repeat the choices that `-n auto` made in another run, as it printed them
    #[arg(long, value_parser = runnable_plan)]
    pub plan: Option<Plan>,

    /// Which devices they may use.
    #[command(flatten)]
    pub devices: DeviceOptions,

    /// The seed for torch, NumPy and `random` [default: a new one, which is printed]
    #[arg(long, allow_negative_numbers = true)]
    pub seed: Option<u32>,

    /// Say how each call of a model is split, and why any part of it runs whole
    #[arg(long)]
    pub explain: bool,

    /// Do only what the script asks for: find no models, and let every worker act on files
    #[arg(long)]
    pub explicit: bool,

    /// Which rows batch norm takes its statistics from
    #[arg(long, value_name = "ROWS", default_value = "whole")]
    pub batch_norm: BatchNorm,

    /// How dropout and other random numbers are drawn
    #[arg(long, value_name = "HOW", default_value = "exact")]
    pub draws: Draws,

    /// Whether each weight's optimizer state is held and stepped by one worker, or by all
    #[arg(long, value_name = "HOW", default_value = "auto")]
    pub optimizer_state: OptimizerState,

    /// Start again after a lost worker, up to K times
    #[arg(long, value_name = "K", default_value = "0", allow_negative_numbers = true)]
    pub restarts: u32,

    /// Fail when workers have waited this long for another, such as `90s` or `10min`
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    pub hang_timeout: Option<Duration>,
}

/// How many workers a run has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Count {
    /// One for each free device at first; the run may shed some.
    #[default]
    Auto,
    /// This many, from start to end.
    Exactly(usize),
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MOST: i64 = MAX_WORKERS as i64;
        match text.trim().parse::<i64>() {
            Ok(count @ 1..=MOST) => Ok(Self::Exactly(count as usize)),
            Ok(..1) => Err("a run needs at least 1 worker; give a count, or `auto`".to_owned()),
            Ok(_) => Err(format!("a machine can have at most {MOST} workers")),
            Err(_) if text.trim().eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            Err(_) if text.contains(',') => {
                Err(format!("this is a count of workers; to name devices, use `--devices {text}`"))
            }
            Err(_) => Err("give a whole number of workers, or `auto`".to_owned()),
        }
    }
}

/// Which rows batch norm takes its statistics from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum BatchNorm {
    /// The whole batch, as on one device
    #[default]
    Whole,
    /// Each worker's own rows: faster, with another result
    Local,
}

/// How random numbers are drawn inside a split call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Draws {
    /// The very numbers that one device would draw
    #[default]
    Exact,
    /// A stream for each worker: faster, and the same in distribution only
    Independent,
}

/// Where an optimizer's state is held. The result is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum OptimizerState {
    /// Divided where that is faster, or where it would not fit otherwise
    #[default]
    Auto,
    /// Each worker holds and steps its own part
    Divided,
    /// Each worker holds and steps all of it
    Whole,
}

impl Options {
    /// The variables that pass these choices on to the workers.
    pub(super) fn environment(&self) -> Vec<(&'static str, String)> {
        let mut variables = vec![
            ("ABREAST_BATCH_NORM", name_of(&self.batch_norm)),
            ("ABREAST_DRAWS", name_of(&self.draws)),
            ("ABREAST_OPTIMIZER_STATE", name_of(&self.optimizer_state)),
        ];
        variables.extend(self.explain.then(|| ("ABREAST_EXPLAIN", "1".to_owned())));
        variables.extend(self.explicit.then(|| ("ABREAST_EXPLICIT", "1".to_owned())));
        variables.extend((self.workers == Count::Auto).then(|| ("ABREAST_AUTO", "1".to_owned())));
        variables.extend(self.plan.as_ref().map(|plan| ("ABREAST_PINNED_PLAN", plan.to_string())));
        variables
    }
}

fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}

fn runnable_plan(text: &str) -> Result<Plan, String> {
    let plan = text.parse::<Plan>().map_err(|error| error.to_string())?;
    plan.workers.to_string().parse::<Count>().and(Ok(plan))
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    match parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be longer than 0".to_owned()),
        read => read.map_err(|error| error.to_string()),
    }
}
