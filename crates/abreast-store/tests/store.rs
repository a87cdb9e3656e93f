//! The store as a program uses it, with one case for each way in which a checkpoint can fail.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use abreast_store::{
    Checkpoint, Damage, Dtype, Error, Options, State, Store, Tensor, Value, Writer, differences,
};
use tempfile::tempdir;

fn floats(values: &[f32]) -> Value {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Tensor::new(Dtype::F32, vec![values.len()], bytes).unwrap().into()
}

fn state(step: u64) -> State {
    State::at(step).with("model", Value::dict([("weight", floats(&[step as f32, 1.0]))]))
}

fn open(folder: &Path, keep: usize) -> Store {
    Store::open(folder, Options { keep: NonZeroUsize::new(keep), ..Options::default() }).unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| name != ".lock");
    names.sort();
    names
}

fn edit(file: PathBuf, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    fs::write(&file, change(fs::read(&file).unwrap())).unwrap();
}

fn replace(file: PathBuf, old: &str, new: &str) {
    edit(file, |bytes| String::from_utf8(bytes).unwrap().replace(old, new).into());
}

/// Saves steps 1 and 2, harms the second, and returns what a restore has to say of it.
fn damage_after(harm: impl FnOnce(&Path)) -> Damage {
    let folder = tempdir().unwrap();
    let mut store = open(folder.path(), 3);
    store.save(&state(1)).unwrap();
    harm(&store.save(&state(2)).unwrap());

    let mut restored = store.restore().unwrap();
    assert_eq!(restored.newest.unwrap().1, state(1));
    match restored.damaged.pop() {
        Some(Error::Damaged { checkpoint, source }) if checkpoint.ends_with("step-00000002") => {
            source
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_kind_of_damage_is_named_and_passed_over() {
    let (tensors, manifest) = ("model.safetensors", "manifest.json");
    for file in [tensors, manifest] {
        let missing = damage_after(|path| fs::remove_file(path.join(file)).unwrap());
        assert!(matches!(missing, Damage::Missing { file: named } if named == file));
    }
    let cut = |bytes: Vec<u8>| bytes[..20].to_vec();
    let short = damage_after(|path| edit(path.join(tensors), cut));
    assert!(matches!(short, Damage::Size { found: 20, .. }));
    let unparsable = damage_after(|path| edit(path.join(manifest), cut));
    assert!(matches!(unparsable, Damage::Malformed { .. }));

    let reversed = damage_after(|path| edit(path.join(tensors), |b| b.into_iter().rev().collect()));
    assert!(matches!(reversed, Damage::Checksum { file } if file == tensors));
    let edited = damage_after(|path| replace(path.join(manifest), "\"step\": 2", "\"step\": 3"));
    assert!(matches!(edited, Damage::Checksum { file } if file == manifest));
}

#[test]
fn a_manifest_survives_an_editor_that_changes_no_value() {
    let folder = tempdir().unwrap();
    let path = open(folder.path(), 3).save(&state(1)).unwrap();
    replace(path.join("manifest.json"), "\n", "\r\n\t");
    edit(path.join("manifest.json"), |bytes| ["\u{feff}".as_bytes(), &bytes].concat());
    assert_eq!(Checkpoint::open(&path).unwrap().load().unwrap(), state(1));
    edit(path.join("manifest.json"), |bytes| {
        str::from_utf8(&bytes).unwrap().encode_utf16().flat_map(u16::to_le_bytes).collect()
    });
    assert_eq!(Checkpoint::open(path).unwrap().load().unwrap(), state(1));
}

#[test]
fn pruning_spares_the_new_the_damaged_and_the_users_own() {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("step-1")).unwrap();
    let mut store = open(folder.path(), 1);
    let damaged = store.save(&state(9)).unwrap();
    fs::write(damaged.join("model.safetensors"), "").unwrap();
    assert!(store.restore().unwrap().newest.is_none());

    for step in [1, 2, 2] {
        store.save(&state(step)).unwrap();
    }
    assert_eq!(names(folder.path()), ["damaged-step-00000009", "step-00000002-1", "step-1"]);
}

#[test]
fn a_failed_or_interrupted_save_leaves_the_folder_as_it_was() {
    let folder = tempdir().unwrap();
    fs::create_dir_all(folder.path().join(".incoming/left-by-a-crash")).unwrap();
    let mut store = open(folder.path(), 1);
    store.save(&state(1)).unwrap();

    let deep = (0..40).fold(Value::None, |inner, _| Value::List(vec![inner]));
    for bad in [state(2).with("../up", Value::None), state(2).with("deep", deep)] {
        assert!(matches!(store.save(&bad), Err(Error::Unstorable { .. })));
        assert_eq!(names(folder.path()), ["step-00000001"]);
    }
}

#[test]
fn the_deepest_value_that_may_be_written_can_be_read() {
    let folder = tempdir().unwrap();
    let nest = |inner, _| Value::dict([("k", inner)]);
    let deepest = State::at(1).with("deep", (0..abreast_store::MAX_DEPTH).fold(floats(&[]), nest));
    let path = open(folder.path(), 1).save(&deepest).unwrap();
    assert_eq!(Checkpoint::open(path).unwrap().load().unwrap(), deepest);
}

#[test]
fn a_second_writer_is_refused_until_the_first_is_gone() {
    let folder = tempdir().unwrap();
    let first = open(folder.path(), 3);
    let second = Store::open(folder.path(), Options { patience: Duration::ZERO, keep: None });
    assert!(
        matches!(second, Err(Error::Locked { holder, .. }) if holder == Some(std::process::id()))
    );
    drop(first);
    open(folder.path(), 3);
}

#[test]
fn the_writer_reports_each_result_once_and_finishes_when_dropped() {
    let folder = tempdir().unwrap();
    let mut writer = Writer::new(open(folder.path(), 3));
    writer.save(state(1).with("", Value::None)).unwrap();
    assert!(writer.wait().is_err());
    assert!(writer.wait().unwrap().is_none());
    writer.save(state(2)).unwrap();
    drop(writer);
    assert_eq!(names(folder.path()), ["step-00000002"]);
}

#[test]
fn differences_say_where_and_how_far() {
    let left = Value::dict([("same", floats(&[f32::NAN])), ("w", floats(&[1.0, 2.0, 3.0]))]);
    let right = Value::dict([
        ("w", floats(&[1.0, 2.5, 2.0])),
        ("same", floats(&[-f32::NAN])),
        ("new", Value::None),
    ]);
    let found = differences(&left, &right);
    let found: Vec<_> =
        found.iter().map(|d| (&*d.path, d.distance.map(|by| (by.differing, by.largest)))).collect();
    assert_eq!(found, [("w", Some((2, 1.0))), ("new", None)]);
}
