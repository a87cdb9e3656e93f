use super::*;

fn rows(dim: usize) -> Layout {
    Layout { dim, blocks: 1, counts: vec![3, 2] }
}

fn tensor(shape: &[u64], cut: Option<Layout>) -> Operand {
    Operand { shape: shape.to_vec(), cut, is_mask: false, is_written: false }
}

fn cut(shape: &[u64], dim: usize) -> Operand {
    tensor(shape, Some(rows(dim)))
}

fn whole(shape: &[u64]) -> Operand {
    tensor(shape, None)
}

fn call(name: &str, tensors: Vec<(&str, Operand)>, others: &[(&str, Value)]) -> Plan {
    let named = tensors.iter().enumerate().map(|(index, (key, _))| (*key, Value::Tensor(index)));
    let op = Op {
        name: name.into(),
        is_pointwise: matches!(name, "add" | "add_" | "mul"),
        args: named.chain(others.iter().cloned()).map(|(key, v)| (key.into(), v)).collect(),
        operands: tensors.into_iter().map(|(_, operand)| operand).collect(),
    };
    plan(&op, &[1, 1])
}

fn split(plan: Plan) -> (Vec<Option<usize>>, Vec<Fate>) {
    let Plan::Split(split) = plan else { panic!("not split: {plan:?}") };
    (split.cuts.iter().map(|cut| cut.as_ref().map(|cut| cut.dim)).collect(), split.fates)
}

#[test]
fn a_whole_operand_is_cut_to_match_unless_it_broadcasts() {
    let add = |other| call("add", vec![("self", cut(&[5, 4], 0)), ("other", whole(other))], &[]);
    assert_eq!(split(add(&[5, 1])), (vec![Some(0), Some(0)], vec![Fate::Rows(0)]));
    assert_eq!(split(add(&[2, 1, 4])), (vec![Some(0), None], vec![Fate::Rows(1)]));
}

#[test]
fn of_two_operands_cut_differently_the_smaller_is_joined() {
    let operands = vec![("self", cut(&[1, 5, 8], 1)), ("other", cut(&[5, 5, 8], 0))];
    assert_eq!(split(call("add", operands, &[])).0, [None, Some(0)]);
}

#[test]
fn a_product_over_the_batch_is_summed() {
    let operands = vec![("self", cut(&[8, 5], 1)), ("mat2", cut(&[5, 4], 0))];
    assert_eq!(split(call("mm", operands, &[])).1, [Fate::Folded(Fold::Sum)]);
}

#[test]
fn what_mixes_rows_or_is_unknown_runs_whole() {
    let x = || vec![("self", cut(&[5, 4], 0))];
    assert_eq!(call("_softmax", x(), &[("dim", Value::Int(-2))]), Plan::Whole(Reason::MixesRows));
    assert_eq!(call("argmax", x(), &[]), Plan::Whole(Reason::MixesRows));
    assert_eq!(call("something_new", x(), &[]), Plan::Whole(Reason::Unknown));
}

#[test]
fn an_index_of_size_one_is_not_taken_for_a_broadcast() {
    let operands = vec![("self", cut(&[5, 4], 0)), ("index", whole(&[1, 2]))];
    let plan = call("gather", operands, &[("dim", Value::Int(1))]);
    assert_eq!(plan, Plan::Whole(Reason::MixesRows));
}

#[test]
fn rows_are_never_written_into_a_whole_tensor() {
    let target = Operand { is_written: true, ..whole(&[5, 4]) };
    let plan = call("add_", vec![("self", target), ("other", cut(&[5, 4], 0))], &[]);
    assert_eq!(plan, Plan::Whole(Reason::WritesWhole));
}

#[test]
fn a_convolution_cut_along_the_wrong_axis_is_cut_again() {
    let operands = vec![("input", cut(&[4, 3, 5], 2)), ("weight", whole(&[8, 3, 3]))];
    assert_eq!(split(call("convolution", operands, &[])).0, [Some(0), None]);
}

#[test]
fn a_lookup_whose_derivative_counts_the_whole_batch_runs_whole() {
    let operands = || vec![("weight", whole(&[9, 4])), ("indices", cut(&[5], 0))];
    let plan =
        |counts| call("embedding", operands(), &[("scale_grad_by_freq", Value::Int(counts))]);
    assert_eq!(split(plan(0)).1, [Fate::Rows(0)]);
    assert_eq!(plan(1), Plan::Whole(Reason::MixesRows));
}

#[test]
fn no_rule_panics_on_arguments_that_it_did_not_expect() {
    for name in ruled_names() {
        let plan = call(name, vec![("unexpected", cut(&[5], 0))], &[]);
        assert!(matches!(plan, Plan::Split(_) | Plan::Whole(_)), "{name}: {plan:?}");
    }
}
