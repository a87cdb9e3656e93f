//! What a check found, and its form as JSON.

use std::collections::HashSet;

use abreast_core::compare::{Comparison, Difference, Kind};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Exit, Failure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Same,
    Different,
    /// Two plain runs differ from each other.
    Unrepeatable,
    Failed,
}

impl Verdict {
    pub fn exit(self) -> Exit {
        match self {
            Self::Same => Exit::SUCCESS,
            Self::Different => Exit::FAILURE,
            Self::Unrepeatable | Self::Failed => Exit(2),
        }
    }
}

pub struct Outcome {
    pub verdict: Verdict,
    pub workers: usize,
    pub seed: u32,
    /// The first plain run against the workers or, if it is unrepeatable, against the second.
    pub comparison: Comparison,
    /// The first plain run against the second, where that is not `comparison`.
    pub repetition: Option<Comparison>,
    /// Why the workers stopped, where the plain script went on.
    pub stopped: Option<Failure>,
}

/// One kind of tensor, up to the step of the first real difference.
#[derive(Serialize)]
pub struct Row<'a> {
    pub kind: Kind,
    pub tensors: usize,
    /// The difference that is largest for its limit.
    pub worst: &'a Difference,
}

impl Outcome {
    /// After a real difference all else differs too, so later steps say nothing.
    pub fn last_telling_step(&self) -> usize {
        self.comparison.first_real().map_or(self.comparison.steps(), |first| first.step)
    }

    pub fn rows(&self) -> Vec<Row<'_>> {
        let last = self.last_telling_step();
        let row = |kind| {
            let all = self.comparison.differences().iter();
            let all = all.filter(|difference| difference.kind == kind && difference.step <= last);
            let tensors = all.clone().map(|d| &d.tensor).collect::<HashSet<_>>().len();
            let worst = all.rev().max_by(|a, b| a.severity().total_cmp(&b.severity()))?;
            Some(Row { kind, tensors, worst })
        };
        Kind::ALL.into_iter().filter_map(row).collect()
    }

    /// What makes a verdict of "same" say less than it seems to.
    pub fn warnings(&self) -> Vec<String> {
        let comparison = &self.comparison;
        let learns = comparison.differences().iter().any(|d| d.kind == Kind::Gradient);
        let warnings = [
            (!comparison.split()).then(|| {
                "the script never split anything, so every worker did all the work; does it \
                 call a module with weights? `abreast run --explain` says what runs whole"
                    .to_owned()
            }),
            (!learns).then(|| {
                "no backward pass left a gradient in these steps; `--steps` compares more"
                    .to_owned()
            }),
            comparison.drowned().then(|| {
                format!(
                    "after step {} rounding had grown as large as a fault, so later steps were not \
                     judged; a finer dtype tells more",
                    comparison.steps()
                )
            }),
        ];
        warnings.into_iter().flatten().filter(|_| self.verdict == Verdict::Same).collect()
    }

    pub fn json(&self) -> Value {
        json!({
            "verdict": self.verdict,
            "workers": self.workers,
            "seed": self.seed,
            "steps": self.last_telling_step(),
            "precision": self.comparison.precision(),
            "split": self.comparison.split(),
            "first_difference": self.comparison.first_real(),
            "kinds": self.rows(),
            "warnings": self.warnings(),
            "error": self.stopped.as_ref().map(Failure::summary),
        })
    }
}

pub fn json_of_failure(failure: &Failure) -> Value {
    json!({ "verdict": Verdict::Failed, "first_difference": null, "error": failure.to_string() })
}
