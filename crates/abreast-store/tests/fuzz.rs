//! Whatever a file holds, reading it gives a result or an error: no panic, no hang, no wrong state.
//!
//! The cases are the same in every `cargo test`. `make fuzz` runs many more, from a new seed.

use std::fs;
use std::path::Path;

use abreast_store::weights::{self, Format, Weights};
use abreast_store::{Checkpoint, Dtype, Options, State, Store, Tensor, Value, differences};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tempfile::tempdir;

/// From `torch.save`: a model in `DataParallel`, and views of one storage under a key. The zip
/// archive has no checksums, which would stop a changed byte before it met the parser.
const SAMPLES: [&[u8]; 3] = [
    include_bytes!("samples/wrapped-legacy.pt"),
    include_bytes!("samples/views-legacy.pt"),
    include_bytes!("samples/views-zip.pt"),
];

fn config(cases: u32) -> ProptestConfig {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    ProptestConfig {
        cases: cases * number("FUZZ_FACTOR").unwrap_or(1),
        rng_seed: RngSeed::Fixed(number("FUZZ_SEED").unwrap_or(0).into()),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[derive(Clone, Debug)]
enum Edit {
    Set(Index, u8),
    Insert(Index, Vec<u8>),
    /// Cuts from here to the end, or this many bytes.
    Remove(Index, usize),
    Repeat(Index, Index, usize),
}

/// Runs of pickle instructions that are valid in themselves, with extreme numbers among them.
fn instructions() -> impl Strategy<Value = Vec<u8>> {
    #[rustfmt::skip]
    let pieces: &[&[u8]] = &[
        b"(", b")", b"]", b"}", b"t", b"a", b"e", b"s", b"u", b"b", b"R", b"Q", b"N", b"2", b"0",
        b"\x85", b"\x86", b"\x81", b"\x94", b"q\x01", b"h\x01", b"h\x02", b"K\x00", b"K\x02",
        b"J\xff\xff\xff\x7f", b"J\xff\xff\xff\xff", b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f",
        b"U\x08_modules", b"U\x0b_parameters", b"ccollections\nOrderedDict\n",
        b"ctorch._utils\n_rebuild_parameter\n",
    ];
    vec(select(pieces), 1..12).prop_map(|pieces| pieces.concat())
}

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let byte = prop_oneof![any::<u8>(), select(&[0, 1, 0x7f, 0xff, b'9'][..])];
    let edit = prop_oneof![
        4 => (any::<Index>(), byte).prop_map(|(at, byte)| Edit::Set(at, byte)),
        2 => (any::<Index>(), instructions()).prop_map(|(at, code)| Edit::Insert(at, code)),
        1 => (any::<Index>(), select(&[1, 2, 9, usize::MAX][..])).prop_map(|(at, n)| Edit::Remove(at, n)),
        1 => (any::<(Index, Index)>(), 1..40usize).prop_map(|((a, b), n)| Edit::Repeat(a, b, n)),
    ];
    vec(edit, 1..4)
}

fn edited(original: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for edit in edits {
        let span = |at: &Index, count: usize| {
            let start = at.index(bytes.len() + 1);
            start..start.saturating_add(count).min(bytes.len())
        };
        let (span, new) = match edit {
            Edit::Set(at, byte) => (span(at, 1), vec![*byte]),
            Edit::Insert(at, code) => (span(at, 0), code.clone()),
            Edit::Remove(at, count) => (span(at, *count), Vec::new()),
            Edit::Repeat(from, to, count) => (span(to, 0), bytes[span(from, *count)].to_vec()),
        };
        bytes.splice(span, new);
    }
    bytes
}

fn tensor() -> impl Strategy<Value = Tensor> {
    let dtypes = [Dtype::F64, Dtype::BF16, Dtype::I32, Dtype::U8, Dtype::U16, Dtype::F8_E4M3];
    (select(dtypes.to_vec()), vec(0..4usize, 0..4)).prop_flat_map(|(dtype, shape)| {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        vec(any::<u8>(), bytes)
            .prop_map(move |data| Tensor::new(dtype, shape.clone(), data).unwrap())
    })
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::None),
        any::<bool>().prop_map(Value::Bool),
        any::<i64>().prop_map(Value::Int),
        proptest::num::f64::ANY.prop_map(Value::Float),
        "[ab.#\"é\\n]{0,3}".prop_map(Value::Str),
        tensor().prop_map(Value::Tensor),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::List),
            vec(inner.clone(), 0..4).prop_map(Value::Tuple),
            vec((inner.clone(), inner.clone()), 0..4).prop_map(Value::Dict),
            inner.prop_map(|content| Value::Typed("set".into(), Box::new(content))),
        ]
    })
}

fn saved(folder: &Path, value: &Value) -> std::path::PathBuf {
    let state = State::at(1).with("object", value.clone());
    Store::open(folder, Options::default()).unwrap().save(&state).unwrap()
}

fn assert_same(found: &Value, expected: &Value) {
    // The text has the structure and the floats' every digit; the comparison has the tensors' data.
    assert_eq!(found.to_string(), expected.to_string());
    assert_eq!(differences(found, expected), []);
}

#[test]
fn the_samples_are_read_as_they_are() {
    let read = |file: &'static [u8]| Weights::parse(&file.into(), None).unwrap();
    assert_eq!(read(SAMPLES[0]).tensors[0].0, "0.weight");
    for views in [read(SAMPLES[1]), read(SAMPLES[2])] {
        let (name, columns) = &views.tensors[1];
        let expected = [0f32, 4., 8., 2., 6., 10.].map(f32::to_le_bytes).concat();
        assert_eq!((&*views.key, &**name, columns.data()), ("state_dict", "columns", &*expected));
    }
}

proptest! {
    #![proptest_config(config(3000))]

    #[test]
    fn a_damaged_torch_file_is_read_or_refused(sample in select(&SAMPLES[..]), edits in edits()) {
        let file = edited(sample, &edits).into();
        let _ = Weights::parse(&file, None);
        let _ = weights::Object::parse(&file, "state_dict");
        let _ = weights::Object::parse(&file, "optimizer");
    }

    #[test]
    fn any_pickle_is_read_or_refused(code in vec(instructions(), 1..6)) {
        let magic = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
        // With objects and marks to spare, most instructions get past the stack's checks.
        let file = [&magic[..], b"}q\x01]q\x02(}](}]", &code.concat(), b".]."].concat();
        let _ = weights::Object::parse(&file.clone().into(), "scheduler");
        prop_assert!(Weights::parse(&file.into(), None).is_err(), "it has no storages");
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn a_value_comes_back_and_a_damaged_one_never_comes_back_changed(
        value in value(),
        attempts in vec((any::<Index>(), edits()), 20),
    ) {
        let folder = tempdir().unwrap();
        let path = saved(folder.path(), &value);
        let load = || Checkpoint::open(&path).and_then(|checkpoint| checkpoint.load());
        assert_same(&load().unwrap().objects[0].1, &value);

        let files: Vec<_> = fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()).collect();
        for (which, edits) in attempts {
            let file = which.get(&files);
            let original = fs::read(file).unwrap();
            fs::write(file, edited(&original, &edits)).unwrap();
            if let Ok(state) = load() {
                assert_same(&state.objects[0].1, &value);
            }
            fs::write(file, original).unwrap();
        }
    }

    #[test]
    fn an_export_is_imported_unchanged_and_a_damaged_one_is_read_or_refused(
        tensors in vec(tensor(), 1..5),
        format in select(&[Format::Torch, Format::Safetensors][..]),
        attempts in vec(edits(), 20),
    ) {
        let folder = tempdir().unwrap();
        let path = folder.path().join("weights");
        let value = Value::dict(tensors.into_iter().enumerate().map(|(n, t)| (n.to_string(), t)));
        weights::export(&value, &path, format).unwrap();
        let imported = Value::dict(Weights::read(&path, None).unwrap().tensors);
        prop_assert_eq!(differences(&imported, &value), []);

        let original = fs::read(&path).unwrap();
        for edits in attempts {
            let _ = Weights::parse(&edited(&original, &edits).into(), None);
        }
    }
}
