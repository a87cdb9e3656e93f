//! `abreast demo`: trains one small network on one worker and on several, and compares the runs.

mod data;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use abreast_devices::cpu;
use serde::Deserialize;

use self::data::{Data, Images};
use crate::launch::{Count, DeviceOptions, Launch, Options, Program};
use crate::{Context, Exit, Failure, OrFail, say};

/// Later on, rounding has had time to grow, as it does between any two thread counts.
const COMPARED_STEPS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Train on the MNIST-format files in DIR, plain or gzipped, and not on the built-in digits
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,

    /// How many workers to compare with one; `auto` is one for each core, from 2 to 4
    #[arg(short = 'n', long, value_name = "COUNT|auto", default_value = "auto")]
    #[arg(allow_negative_numbers = true)]
    workers: Count,

    /// How many steps to train for
    #[arg(long, value_name = "COUNT", default_value = "64", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

/// What the script reports of one run.
#[derive(Deserialize)]
struct Training {
    accuracy: f64,
    losses: Vec<f64>,
    seconds: Vec<f64>,
}

pub fn main(args: Args, context: &Context) -> Result<Exit, Failure> {
    let data = args.data.as_deref().map_or_else(|| Ok(Data::digits()), Data::read)?;
    let workers = match args.workers {
        Count::Exactly(workers) => workers,
        Count::Auto => cpu::cores().clamp(2, 4),
    };
    let scratch = tempfile::Builder::new().prefix("abreast-demo-").tempdir();
    let scratch = scratch.or_fail(|| "cannot make a folder for the demo")?;
    let folder = scratch.path();
    stage(&data.train, &folder.join("train"))?;
    stage(&data.test, &folder.join("test"))?;
    say::note(format_args!("training a batch-norm convnet on {}", data.source));

    let mut runs = vec![];
    for count in [1, workers] {
        let words: [OsString; 2] = [folder.into(), args.steps.to_string().into()];
        let options = Options {
            workers: Count::Exactly(count),
            devices: DeviceOptions::cpu(),
            ..Options::default()
        };
        let launch = Launch::new(Program::module("abreast._commands.demo", &words), options);
        let environment = ["OMP_NUM_THREADS", "MKL_NUM_THREADS"].map(|n| (n.into(), "1".into()));
        match (Launch { environment: environment.into(), announce: false, ..launch })
            .run(context)?
        {
            Exit::SUCCESS => {}
            exit => return Ok(exit),
        }
        let report = fs_err::read(folder.join("report.json"))?;
        runs.push((count, serde_json::from_slice(&report).or_fail(|| "the training diverged")?));
    }
    let _ = writeln!(anstream::stdout(), "{}", table(&runs, &data));
    Ok(Exit::SUCCESS)
}

/// Height and width as little-endian `u32`s, then each image's pixels, then the labels.
fn stage(images: &Images, path: &Path) -> Result<(), Failure> {
    let size = [images.height, images.width].map(|length| (length as u32).to_le_bytes());
    let bytes = [size.as_flattened(), &images.pixels, &images.labels].concat();
    fs_err::write(path, bytes).or_fail(|| "cannot pass the images to the workers")
}

fn table(runs: &[(usize, Training)], data: &Data) -> String {
    let ((_, alone), (workers, _)) = (&runs[0], &runs[1]);
    let compared = COMPARED_STEPS.min(alone.losses.len());
    let mut lines = vec![
        String::new(),
        "workers  accuracy  step time  speed-up  largest loss difference".to_owned(),
    ];
    for (count, run) in runs {
        let gaps = alone.losses.iter().zip(&run.losses).take(compared).map(|(a, b)| (a - b).abs());
        lines.push(format!(
            "{count:>7}  {:>7.1}%  {:>6.1} ms  {:>7.2}x  {:>23}",
            100.0 * run.accuracy,
            1000.0 * run.step_seconds(),
            alone.step_seconds() / run.step_seconds(),
            if std::ptr::eq(run, alone) {
                "-".into()
            } else {
                format!("{:.1e}", gaps.fold(0.0, f64::max))
            },
        ));
    }
    lines.push(format!(
        "\nThe same script, batches and seed in float32, with one CPU thread for each worker.\n\
         Accuracy is on {} unseen images, step time is the median of {}, and losses are\n\
         compared over the first {compared}.",
        data.test.labels.len(),
        say::count(alone.seconds.len(), "step"),
    ));
    if *workers > cpu::cores() {
        let cores = say::count(cpu::cores(), "core");
        lines.push(format!("The {workers} workers had only {cores} to share."));
    }
    lines.join("\n")
}

impl Training {
    fn step_seconds(&self) -> f64 {
        let mut sorted = self.seconds.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2]
    }
}
