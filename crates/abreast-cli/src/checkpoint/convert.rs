//! `export` and `import`.

use std::path::{Path, PathBuf};

use abreast_core::units::format_size;
use abreast_store::weights::{self, Format, Weights};
use abreast_store::{Checkpoint, Options, State, Store, Value};

use super::{MODEL, failure, named, newest, object, quoted};
use crate::{Exit, Failure, say};

#[derive(clap::Args)]
pub struct ExportArgs {
    /// A checkpoint, or a folder whose newest good one is meant
    path: PathBuf,
    #[command(flatten)]
    to: Destination,
    /// The object to export [default: model, or the only one]
    #[arg(long, value_name = "NAME")]
    object: Option<String>,
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A file from `torch.save` or safetensors, an index of shards, or a Hugging Face folder
    file: PathBuf,
    #[command(flatten)]
    to: Destination,
    /// Where the weights are in the file, such as `ema` or `state_dict.model`
    #[arg(long)]
    key: Option<String>,
    /// The name under which the script passes the model to `abreast.resume`
    #[arg(long, value_name = "NAME", default_value = MODEL)]
    object: String,
}

#[derive(clap::Args)]
struct Destination {
    /// A `.safetensors` or `.pt` file to write; for `import` also a new folder of checkpoints
    #[arg(value_name = "OUTPUT", required_unless_present = "output")]
    destination: Option<PathBuf>,
    /// OUTPUT, given as an option
    #[arg(short, long, conflicts_with = "destination")]
    output: Option<PathBuf>,
    /// Replace OUTPUT if it is a file that exists
    #[arg(long)]
    force: bool,
}

impl Destination {
    fn path(&self) -> &Path {
        self.destination.as_deref().or(self.output.as_deref()).expect("clap requires one")
    }

    fn write_file(&self, value: &Value, format: Format, source: &Path) -> Result<(), Failure> {
        let path = self.path();
        let refusal = || Failure::new(format!("cannot write `{}`", path.display()));
        if let Ok(existing) = path.canonicalize() {
            if source.canonicalize().is_ok_and(|source| existing.starts_with(source)) {
                return Err(refusal()
                    .cause("it is what is being read")
                    .hint("choose another name"));
            } else if !self.force {
                let hint = "choose another name, or pass `--force` to replace it";
                return Err(refusal().cause("it exists").hint(hint));
            }
        }
        weights::export(value, path, format).map_err(failure)
    }
}

/// As `12 tensors, 4.2 MiB`.
fn amount(value: &Value) -> String {
    let size = |(_, leaf): &(String, &Value)| match leaf {
        Value::Tensor(tensor) => Some(tensor.data().len() as u64),
        _ => None,
    };
    let sizes: Vec<_> = value.leaves().iter().filter_map(size).collect();
    format!("{}, {}", say::count(sizes.len(), "tensor"), format_size(sizes.iter().sum()))
}

pub fn export(args: &ExportArgs) -> Result<Exit, Failure> {
    let output = args.to.path();
    let format = Format::of(output).ok_or_else(|| {
        Failure::usage(format!("cannot tell which format `{}` is to have", output.display()))
            .hint("end its name with `.safetensors` or `.pt`")
    })?;
    let (checkpoint, state) = newest(&args.path)?;
    let only = named(&state).next().filter(|_| named(&state).count() == 1);
    let name = args.object.as_deref().or(only).unwrap_or(MODEL);
    let value = object(&checkpoint, &state, name)?;

    let leaves = value.leaves();
    let plain = leaves.iter().filter(|(_, leaf)| !matches!(leaf, Value::Tensor(_)));
    let left_out: Vec<_> = plain.filter(|_| format == Format::Safetensors).map(|l| &l.0).collect();
    if left_out.len() == leaves.len() {
        return Err(Failure::new(format!("`{name}` has no tensors for a safetensors file"))
            .hint("export it as `.pt`"));
    }
    args.to.write_file(value, format, checkpoint.path())?;
    if !left_out.is_empty() {
        let left_out = quoted(left_out);
        say::warning(format_args!(
            "left out {left_out}: only a `.pt` file holds more than tensors"
        ));
    }
    let (step, amount) = (state.step, amount(value));
    say::note(format_args!("wrote `{name}` of step {step} to `{}` ({amount})", output.display()));
    Ok(Exit::SUCCESS)
}

pub fn import(args: &ImportArgs) -> Result<Exit, Failure> {
    let weights = Weights::read(&args.file, args.key.as_deref()).map_err(failure)?;
    let (value, output) = (Value::dict(weights.tensors), args.to.path());
    let amount = amount(&value);
    match Format::of(output).filter(|_| !output.is_dir()) {
        Some(format) => args.to.write_file(&value, format, &args.file)?,
        None => start_folder(output, &State::at(0).with(&args.object, value))?,
    }

    let from =
        if weights.key == "." { String::new() } else { format!(" from {}", quoted([weights.key])) };
    say::note(format_args!("wrote the weights{from} to `{}` ({amount})", output.display()));
    if let Some(index) = Weights::index_of(&args.file) {
        say::warning(format_args!("that is one shard; import `{}` for all", index.display()));
    }
    if !weights.left_out.is_empty() {
        say::note(format_args!("left out what is no tensor: {}", quoted(weights.left_out)));
    }
    if args.key.is_none() && !weights.other_keys.is_empty() {
        let others = quoted(weights.other_keys);
        say::note(format_args!("the file also has weights under {others}; `--key` chooses"));
    }
    Ok(Exit::SUCCESS)
}

fn start_folder(folder: &Path, state: &State) -> Result<(), Failure> {
    // Among a run's own checkpoints, step 0 would never be restored and soon be pruned.
    if let Ok(found) = Checkpoint::find(folder) {
        return Err(Failure::new(format!("cannot import into `{}`", folder.display()))
            .cause(format!("it already holds {}", say::count(found.len(), "checkpoint")))
            .hint("name a new folder"));
    }
    let mut store = Store::open(folder, Options::default()).map_err(failure)?;
    store.save(state).map(drop).map_err(failure)
}
