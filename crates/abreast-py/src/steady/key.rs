//! All that a plan can depend on in a call's arguments, as a row of words.

use std::collections::HashMap;
use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyComplex, PyDict, PyFloat, PyInt, PyList, PySlice, PyString, PyTuple, PyType,
};
use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::{Front, Named, Object, locked};

/// What an argument is to the dispatcher.
pub enum Kind {
    Share,
    /// A tensor of torch's own types.
    Plain,
    /// A list or a tuple.
    Sequence,
    Other,
}

impl Kind {
    pub fn of(front: &Front, value: &Object<'_>) -> Self {
        let kind = value.get_type_ptr().cast();
        if kind == front.share.as_ptr() {
            Self::Share
        } else if kind == front.parameter.as_ptr() || kind == front.tensor.as_ptr() {
            Self::Plain
        } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            Self::Sequence
        } else if value.is_instance_of::<PyInt>() || value.is_none() {
            Self::Other
        } else if is_a(value, &front.share) {
            Self::Share
        } else {
            Self::Other
        }
    }
}

fn is_a(value: &Object<'_>, kind: &Py<PyType>) -> bool {
    value.get_type().is_subclass(kind.bind(value.py())).unwrap_or(false)
}

/// A plan, and the objects whose addresses are in its key.
type Kept = (Py<PyAny>, Vec<Py<PyAny>>);

/// The plans of one function.
#[pyclass(frozen, module = "abreast._native.steady")]
pub struct Table {
    #[pyo3(get)]
    pub handler: Option<Py<PyAny>>,
    ignores_numbers: bool,
    plans: Mutex<HashMap<Vec<u64>, Kept, Xxh3DefaultBuilder>>,
}

#[pymethods]
impl Table {
    #[new]
    fn new(handler: Option<Py<PyAny>>, ignores_numbers: bool) -> Self {
        Self { handler, ignores_numbers, plans: Mutex::default() }
    }
}

impl Table {
    pub fn find<'py>(&self, py: Python<'py>, key: &Key<'py>) -> Option<Object<'py>> {
        locked(&self.plans).get(&*key.words).map(|(way, _)| way.bind(py).clone())
    }

    pub fn keep(&self, key: Key<'_>, way: &Object<'_>) {
        let kept = (way.clone().unbind(), key.objects.into_iter().map(Bound::unbind).collect());
        let _earlier = locked(&self.plans).insert(key.words.into_vec(), kept);
    }
}

/// Each value begins with the address of its type, which settles how many words follow.
pub struct Key<'py> {
    words: SmallVec<[u64; 32]>,
    objects: SmallVec<[Object<'py>; 4]>,
    /// Whether a share has a type of the script's, which has its own `__torch_function__`.
    pub has_own_types: bool,
}

impl<'py> Key<'py> {
    /// `None` if an argument is of a kind that can't be told from others by a few words.
    pub fn of(
        front: &Front,
        circumstances: u64,
        table: &Table,
        args: &Bound<'py, PyTuple>,
        kwargs: Named<'_, 'py>,
    ) -> Option<Self> {
        let mut key =
            Self { words: SmallVec::new(), objects: SmallVec::new(), has_own_types: false };
        key.words.extend([circumstances, args.len() as u64]);
        for value in args.iter_borrowed() {
            key.add(front, table.ignores_numbers, &value)?;
        }
        for (name, value) in kwargs.into_iter().flat_map(Bound::<PyDict>::iter) {
            key.add(front, false, &name)?;
            key.add(front, table.ignores_numbers, &value)?;
        }
        Some(key)
    }

    fn add(&mut self, front: &Front, ignores_numbers: bool, value: &Object<'py>) -> Option<()> {
        let py = value.py();
        self.words.push(value.get_type_ptr() as u64);
        match Kind::of(front, value) {
            Kind::Share => {
                self.has_own_types |= !value.get_type().is(&front.share);
                self.words.push(front.plain.of(value).ok()?.is_none().into());
                self.add_identity(front.spec.of(value).ok()?);
            }
            Kind::Plain => {
                front.layout.of(value).ok()?.is(&front.strided).then_some(())?;
                self.add_sizes(&front.shape.of(value).ok()?)?;
                self.add_sizes(&front.stride.bind(py).call1((value,)).ok()?)?;
                // Both are constants.
                self.words.push(front.dtype.of(value).ok()?.as_ptr() as u64);
                self.words.push(front.is_cpu.of(value).ok()?.as_ptr() as u64);
            }
            Kind::Sequence => {
                self.words.push(value.len().ok()? as u64);
                for item in value.try_iter().ok()? {
                    self.add(front, false, &item.ok()?)?;
                }
            }
            Kind::Other => self.add_setting(front, ignores_numbers, value)?,
        }
        Some(())
    }

    fn add_setting(
        &mut self,
        front: &Front,
        ignores_numbers: bool,
        value: &Object<'py>,
    ) -> Option<()> {
        let py = value.py();
        let is_number = value.is_instance_of::<PyFloat>()
            || value.is_instance_of::<PyComplex>()
            || (value.is_instance_of::<PyInt>() && !value.is_instance_of::<PyBool>());
        if value.is_none() || (is_number && ignores_numbers) {
            // Its type says all.
        } else if value.is_instance_of::<PyInt>() {
            self.words.push(value.extract::<i64>().ok()? as u64);
        } else if let Ok(number) = value.cast::<PyFloat>() {
            self.words.push(number.value().to_bits());
        } else if let Ok(text) = value.cast::<PyString>() {
            let text = text.to_str().ok()?;
            self.words.push(text.len() as u64);
            let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &b| word << 8 | u64::from(b));
            self.words.extend(text.as_bytes().chunks(8).map(word));
        } else if value.is_instance_of::<PySlice>() {
            for name in [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")] {
                let bound = value.getattr(name).ok()?;
                self.words.push(bound.get_type_ptr() as u64);
                if !bound.is_none() {
                    self.words.push(bound.cast::<PyInt>().ok()?.extract::<i64>().ok()? as u64);
                }
            }
        } else if front.constants.bind(py).iter_borrowed().any(|kind| kind.is(value.get_type())) {
            self.add_identity(value.clone());
        } else if is_a(value, &front.device) {
            self.words.push(value.hash().ok()? as u64);
        } else if !is_a(value, &front.generator) {
            // NumPy's integers. A tensor of another type has no `item` that may be called here.
            (!is_a(value, &front.tensor)).then_some(())?;
            self.words.push(value.extract::<i64>().ok()? as u64);
        }
        Some(())
    }

    fn add_sizes(&mut self, sizes: &Object<'py>) -> Option<()> {
        let sizes = sizes.cast::<PyTuple>().ok()?;
        self.words.push(sizes.len() as u64);
        for size in sizes.iter_borrowed() {
            self.words.push(size.extract().ok()?);
        }
        Some(())
    }

    fn add_identity(&mut self, object: Object<'py>) {
        self.words.push(object.as_ptr() as u64);
        self.objects.push(object);
    }
}
