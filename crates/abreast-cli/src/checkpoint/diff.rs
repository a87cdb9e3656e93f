//! `diff`: where two checkpoints, or files of weights, differ.

use std::path::{Path, PathBuf};

use abreast_store::weights::{Object, Weights};
use abreast_store::{Difference, Distance, State, Value, differences};

use super::{MODEL, PROGRESS, brief, failure, newest, object, print, print_table, quoted};
use crate::{Exit, Failure, say};

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint, a folder whose newest good one is meant, or a file or folder of weights
    first: PathBuf,
    /// Another
    second: PathBuf,
    /// Compare only this object, which is a key in a `.pt` file [default with a file: model]
    #[arg(long, value_name = "NAME")]
    object: Option<String>,
    /// Take numbers as equal if they are at most this far apart
    #[arg(long, value_name = "DISTANCE", default_value_t = 0.0, value_parser = tolerance)]
    #[arg(allow_negative_numbers = true)]
    tolerance: f64,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&t| t >= 0.0).ok_or("it must be a number of 0 or more, such as 1e-9")
}

fn is_weights(path: &Path) -> bool {
    path.is_file() && !path.ends_with("manifest.json") || Weights::are_in(path)
}

fn read(path: &Path, only: Option<&str>, is_chosen: bool) -> Result<State, Failure> {
    let Some(name) = only else { return Ok(newest(path)?.1) };
    let value = if is_weights(path) {
        let Object { value, key } = Object::read(path, name).map_err(failure)?;
        if let Some(key) = key.filter(|key| !is_chosen || key != name) {
            let (key, path) = (quoted([key]), path.display());
            say::note(format_args!("comparing only {key} of `{path}`; `--object` chooses"));
        }
        value
    } else {
        let (checkpoint, state) = newest(path)?;
        object(&checkpoint, &state, name)?.clone()
    };
    Ok(State::default().with(name, value))
}

pub fn main(args: &Args) -> Result<Exit, Failure> {
    let has_file = is_weights(&args.first) || is_weights(&args.second);
    let only = args.object.as_deref().or(has_file.then_some(MODEL));
    let read = |path| read(path, only, args.object.is_some());
    let (first, second) = (read(&args.first)?, read(&args.second)?);

    let (mut rows, mut largest) = (Vec::new(), 0.0_f64);
    let count = |number: Option<u64>| number.map_or("none".to_owned(), |n| n.to_string());
    for (what, a, b) in
        [("step", Some(first.step), Some(second.step)), ("epoch", first.epoch, second.epoch)]
    {
        if a != b {
            rows.push([what.to_owned(), format!("{} against {}", count(a), count(b))]);
        }
    }
    let only_second = second.objects.iter().filter(|(name, _)| first.get(name).is_none());
    for (name, _) in first.objects.iter().chain(only_second) {
        let (a, b) = (first.get(name), second.get(name));
        let Some((a, b)) = a.zip(b) else {
            rows.push([name.clone(), only_in(a.is_some())]);
            continue;
        };
        let mut found = differences(a, b);
        found.retain(|each| each.distance.is_none_or(|apart| apart.largest > args.tolerance));
        // How a run began, and its way back after a `break`, are not where it is.
        let is_history = |path: &str| matches!(path.split('.').next(), Some("origin" | "back"));
        found.retain(|each| name != PROGRESS || !is_history(&each.path));
        largest = found
            .iter()
            .filter_map(|each| each.distance)
            .fold(largest, |most, apart| most.max(apart.largest));
        if name == PROGRESS && only.is_none() && !found.is_empty() {
            let what = "the generators, the loaders' positions or pending gradients differ";
            rows.push([name.clone(), what.to_owned()]);
        } else {
            rows.extend(found.iter().map(|each| [path(name, each), describe(each)]));
        }
    }

    if rows.is_empty() {
        print(match args.tolerance {
            0.0 => "no differences".to_owned(),
            tolerance => format!("no differences beyond {tolerance:e}"),
        });
        return Ok(Exit::SUCCESS);
    }
    print_table("", &rows);
    print(say::count(rows.len(), "difference"));
    if largest > 0.0 {
        let allowed = args.tolerance;
        say::note(format_args!(
            "numbers differ by up to {largest:.2e}; `--tolerance` allows {allowed}"
        ));
    }
    Ok(Exit::FAILURE)
}

fn path(object: &str, difference: &Difference) -> String {
    match difference.path.as_str() {
        "" => object.to_owned(),
        path => format!("{object}.{path}"),
    }
}

fn only_in(first: bool) -> String {
    format!("only in the {}", if first { "first" } else { "second" })
}

fn describe(difference: &Difference) -> String {
    match (difference.left, difference.right, difference.distance) {
        (Some(Value::Tensor(_)), _, Some(Distance { differing, elements, largest })) => {
            format!("{differing} of {elements} values differ, by up to {largest:.2e}")
        }
        (Some(a @ Value::Tensor(_)), Some(b), _) if a.to_string() == b.to_string() => {
            "the values differ".to_owned()
        }
        (Some(a), Some(b), _) => format!("{} against {}", brief(a), brief(b)),
        (a, _, _) => only_in(a.is_some()),
    }
}
