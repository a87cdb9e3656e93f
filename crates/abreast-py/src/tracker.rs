//! The tracker's plans and geometry, as plain Python data.

use abreast_core::shares::{self, Layout};
use abreast_core::tracker::geometry::{self, View};
use abreast_core::tracker::{self, Fate, Fold, Op, Operand, Reason, Value, sites};
use pyo3::prelude::*;

/// `(dim, blocks, counts)`
type LayoutData = (usize, u64, Vec<u64>);
/// `(size, stride, offset)`
type ViewData = (Vec<u64>, Vec<u64>, u64);

fn layout((dim, blocks, counts): LayoutData) -> Layout {
    Layout { dim, blocks, counts }
}

fn layout_data(Layout { dim, blocks, counts }: Layout) -> LayoutData {
    (dim, blocks, counts)
}

fn view((size, stride, offset): ViewData) -> View {
    View { size, stride, offset }
}

fn view_data(View { size, stride, offset }: View) -> ViewData {
    (size, stride, offset)
}

/// An operation being described, one argument at a time.
#[pyclass(name = "Op", module = "abreast._native.tracker")]
struct OpBuilder(Op);

#[pymethods]
impl OpBuilder {
    #[new]
    fn new(name: String, is_pointwise: bool) -> Self {
        Self(Op { name, is_pointwise, args: Vec::new(), operands: Vec::new() })
    }

    /// Adds an operand, and returns its position.
    #[pyo3(signature = (shape, *, cut, is_mask, is_written))]
    fn operand(
        &mut self,
        shape: Vec<u64>,
        cut: Option<LayoutData>,
        is_mask: bool,
        is_written: bool,
    ) -> usize {
        self.0.operands.push(Operand { shape, cut: cut.map(layout), is_mask, is_written });
        self.0.operands.len() - 1
    }

    fn tensor(&mut self, name: String, position: usize) {
        self.0.args.push((name, Value::Tensor(position)));
    }

    fn tensors(&mut self, name: String, positions: Vec<Option<usize>>) {
        self.0.args.push((name, Value::Tensors(positions)));
    }

    fn value(&mut self, name: String, value: &Bound<'_, PyAny>) {
        let value = match value.is_none() {
            true => Value::Absent,
            false => (value.extract().map(Value::Int))
                .or_else(|_| value.extract().map(Value::Ints))
                .unwrap_or(Value::Other),
        };
        self.0.args.push((name, value));
    }

    fn plan(&self, speeds: Vec<u64>) -> Plan {
        match tracker::plan(&self.0, &speeds) {
            tracker::Plan::Whole(why) => Plan { reason: reason(why), ..Plan::default() },
            tracker::Plan::Split(split) => Plan {
                joins: split.joins(&self.0).collect(),
                cuts: split.cuts.into_iter().map(|cut| cut.map(layout_data)).collect(),
                layout: layout_data(split.layout),
                output_blocks: split.output_blocks,
                fates: split.fates.into_iter().map(fate).collect(),
                size_arg: split.size_arg.map(|arg| (arg.name, arg.index)),
                can_raise: split.can_raise,
                reason: "",
            },
        }
    }
}

/// [`tracker::Plan`], flattened: with a `reason` it runs whole, and the rest has no meaning.
#[pyclass(frozen, get_all, module = "abreast._native.tracker")]
#[derive(Default)]
struct Plan {
    reason: &'static str,
    cuts: Vec<Option<LayoutData>>,
    joins: Vec<usize>,
    layout: LayoutData,
    output_blocks: u64,
    fates: Vec<(&'static str, usize)>,
    size_arg: Option<(&'static str, Option<usize>)>,
    can_raise: bool,
}

fn reason(reason: Reason) -> &'static str {
    match reason {
        Reason::Unknown => "unknown",
        Reason::MixesRows => "mixes rows",
        Reason::WritesWhole => "writes whole",
    }
}

fn fate(fate: Fate) -> (&'static str, usize) {
    match fate {
        Fate::Rows(dim) => ("rows", dim),
        Fate::Folded(Fold::Sum) => ("sum", 0),
        Fate::Folded(Fold::Mean) => ("mean", 0),
        Fate::Folded(Fold::Max) => ("max", 0),
        Fate::Folded(Fold::Min) => ("min", 0),
        Fate::Kept => ("kept", 0),
        Fate::OfTheBatch => ("of the batch", 0),
    }
}

#[pyclass(module = "abreast._native.tracker")]
struct Site(sites::Site);

#[pymethods]
impl Site {
    #[new]
    fn new(dims: Vec<usize>, is_light: bool) -> Self {
        Self(sites::Site::new(&dims, is_light))
    }

    fn choose(&self, shape: Vec<u64>) -> Option<usize> {
        self.0.choose(&shape)
    }

    fn learn(&mut self, shape: Vec<u64>, dim: usize, bytes_undone: u64, was_used: bool) -> bool {
        self.0.learn(&shape, sites::Outcome { dim, bytes_undone, was_used })
    }
}

#[pyfunction]
fn divide(rows: u64, speeds: Vec<u64>) -> Vec<u64> {
    shares::divide(rows, &speeds)
}

#[pyfunction]
fn follow(whole: ViewData, grain: Vec<u64>, rank: usize) -> Option<(LayoutData, ViewData)> {
    let (layout, local) = geometry::follow(&view(whole), &grain, rank)?;
    Some((layout_data(layout), view_data(local)))
}

#[pyfunction]
fn widen(local: ViewData, dim: usize, whole_size: u64) -> Option<ViewData> {
    geometry::widen(&view(local), dim, whole_size).map(view_data)
}

#[pyfunction]
fn is_dense(size: Vec<u64>, stride: Vec<u64>) -> bool {
    View { size, stride, offset: 0 }.is_dense()
}

#[pyfunction]
fn ruled_names() -> Vec<&'static str> {
    tracker::ruled_names().collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<OpBuilder>()?;
    module.add_class::<Plan>()?;
    module.add_class::<Site>()?;
    module.add_function(wrap_pyfunction!(divide, module)?)?;
    module.add_function(wrap_pyfunction!(follow, module)?)?;
    module.add_function(wrap_pyfunction!(widen, module)?)?;
    module.add_function(wrap_pyfunction!(is_dense, module)?)?;
    module.add_function(wrap_pyfunction!(ruled_names, module)?)
}
