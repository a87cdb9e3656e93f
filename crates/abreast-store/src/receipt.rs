//! A checkpoint's receipt: notes on the steps that followed it, for a resumed run to compare.
//!
//! It grows after the checkpoint is published, so it is a file beside the manifest and not in it.
//! It is never synced, and a checkpoint is good without one: whatever cannot be read is left out.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use crate::{Value, disk, manifest};

const FILE: &str = "receipt.json";
const END: &str = "\n]\n";

/// The receipt of a checkpoint that may still be on its way to the disk.
#[derive(Debug, Default)]
pub(crate) struct Receipt {
    checkpoint: Option<PathBuf>,
    unwritten: String,
    entries: usize,
    written: u64,
}

impl Receipt {
    pub fn add(&mut self, entry: &Value) {
        let Ok((entry, _)) = manifest::encode(entry) else { return };
        self.unwritten += if self.entries == 0 { "[\n" } else { ",\n" };
        self.unwritten +=
            &json!({ "blake3": manifest::checksum(&entry), "entry": entry }).to_string();
        self.entries += 1;
        let _ = self.write();
    }

    pub fn belongs_to(&mut self, checkpoint: &Path) {
        self.checkpoint = Some(checkpoint.to_owned());
        let _ = self.write();
    }

    /// One write replaces the closing bracket, so the file is JSON whenever the process ends.
    fn write(&mut self) -> io::Result<()> {
        let Some(checkpoint) = self.checkpoint.as_ref().filter(|_| !self.unwritten.is_empty())
        else {
            return Ok(());
        };
        let file =
            File::options().write(true).create(true).truncate(false).open(checkpoint.join(FILE))?;
        file.write_all_at(format!("{}{END}", self.unwritten).as_bytes(), self.written)?;
        self.written += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }
}

/// The entries of a checkpoint's receipt, up to the first that is damaged.
pub(crate) fn read(checkpoint: &Path) -> Vec<Value> {
    let text = disk::map(&checkpoint.join(FILE)).unwrap_or_default();
    let entries: Vec<Json> = serde_json::from_slice(&text).unwrap_or_default();
    let sound = |each: &Json| {
        let entry =
            each.get("entry").filter(|entry| each["blake3"] == manifest::checksum(entry))?;
        manifest::decode(entry, &Default::default()).ok()
    };
    entries.iter().map_while(sound).collect()
}

/// Tells a different course of training from different rounding, by samples of the weights.
///
/// Rounding starts small and grows from step to step, in some models very fast. Another batch or
/// rate shows at once. So a difference counts only if it comes after agreement.
#[derive(Clone, Debug, Default)]
pub struct Drift {
    last: Option<(Vec<f64>, Vec<f64>)>,
    is_blurred: bool,
}

impl Drift {
    /// Takes the next samples of both runs, of a type whose machine epsilon is `epsilon`. If they
    /// have parted, returns how far, as a part of the way that they have just moved.
    pub fn parted(&mut self, first: Vec<f64>, resumed: Vec<f64>, epsilon: f64) -> Option<f64> {
        let is_comparable = first.len() == resumed.len() && !self.is_blurred;
        let (was_first, was_resumed) = self.last.replace((first.clone(), resumed.clone()))?;
        if !is_comparable || was_first.len() != first.len() || was_resumed.len() != first.len() {
            return None;
        }
        let is_double = epsilon < 1e-12;
        let moves = (0..first.len()).filter_map(|n| {
            let (a, b) = (first[n] - was_first[n], resumed[n] - was_resumed[n]);
            let rounding = if is_double { 1e-9 } else { 4.0 * epsilon * first[n].abs() };
            let (way, apart) = (a.abs().max(b.abs()), (a - b).abs());
            (way > rounding).then_some((way, if apart > rounding { apart } else { 0.0 }))
        });
        let moves: Vec<_> = moves.collect();
        let longest = moves.iter().map(|&(way, _)| way).reduce(f64::max)?;
        let (distance, agreed, limit) = if is_double {
            (moves.iter().map(|&(_, apart)| apart / longest).fold(0.0, f64::max), 0.0, 1e-6)
        } else {
            // Most must differ, as Adam makes whole steps of a gradient that is nothing but rounding.
            let mut parts: Vec<_> = moves.iter().map(|(way, apart)| apart / way).collect();
            parts.sort_by(f64::total_cmp);
            (parts[(parts.len() - 1) * 2 / 5], 1e-3, 0.05)
        };
        self.is_blurred = distance > agreed;
        (distance > limit).then_some(distance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The step at which weights part that are off by `errors` of each step's way.
    fn parting(errors: &[f64], epsilon: f64) -> Option<usize> {
        let (mut drift, mut off) = (Drift::default(), 0.0);
        drift.parted(vec![0.0; 4], vec![0.0; 4], epsilon);
        errors.iter().enumerate().position(|(step, error)| {
            off += error;
            let first = step as f64 + 1.0;
            drift.parted(vec![first; 4], vec![first + off; 4], epsilon).is_some()
        })
    }

    #[test]
    fn a_jump_counts_and_rounding_that_grows_does_not() {
        assert_eq!(parting(&[0.0, 1e-5, 0.3], 1e-7), Some(2));
        assert_eq!(parting(&[1e-4, 1e-2, 0.3, 1.0], 1e-7), None);
        assert_eq!(parting(&[1e-13, 1e-4], 2e-16), Some(1));
        assert_eq!(parting(&[1e-13, 1e-10, 1e-7, 1e-4], 2e-16), None);
    }

    #[test]
    fn a_receipt_is_read_up_to_its_damage() {
        let folder = tempfile::tempdir().unwrap();
        let mut receipt = Receipt::default();
        receipt.add(&Value::Int(111_111));
        receipt.belongs_to(folder.path());
        receipt.add(&Value::Float(2.5));
        assert_eq!(read(folder.path()), [Value::Int(111_111), Value::Float(2.5)]);

        let file = folder.path().join(FILE);
        std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("2.5", "2.6"))
            .unwrap();
        assert_eq!(read(folder.path()), [Value::Int(111_111)]);
    }
}
