"""Holds the tracker to torch's own catalogue of operations and their sample inputs.

Each sample is run plainly, and then with each tensor cut along each of its dimensions, forward and
backward. A wrong rule shows as a difference; an operation without a rule must merely survive.

    abreast run -n 3 torch_samples.py SAMPLES_PER_OPERATION [NAME...]
"""

import contextlib
import io
import random
import sys
import warnings

import abreast
import torch
from abreast._engine import peers, whole
from abreast._engine.grads import crossings, stand_ins
from abreast._engine.tensor.joining import share_of
from abreast._engine.tensor.layout import Layout, cut_spec
from abreast._engine.tensor.share import can_cut, hold, is_cut
from abreast._engine.world import world
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# Their results are uninitialised memory.
UNDEFINED = {"empty_like", "new_empty", "new_empty_strided", "empty", "empty_strided", "resize_"}
UNDEFINED |= {"resize_as_", "empty_permuted"}
# Their samples address memory outside the tensor, which a copy doesn't have.
UNDEFINED |= {"as_strided", "as_strided_copy", "as_strided_scatter"}


def cut(tensor, layout):
    """A share with the strides that a copy of `tensor` has."""
    spec = cut_spec(tensor.shape, tensor.clone().stride(), tensor.dtype, tensor.device, layout)
    share = share_of(crossings.cut(tensor, layout).clone(), spec)
    assert is_cut(share)
    return share


def evaluate(function, leaves, structure, cuts):
    """The results and the gradients of a fixed random projection of them."""
    torch.manual_seed(0)
    inputs, given = [], []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            source = leaf.detach().clone().requires_grad_(leaf.requires_grad)
            inputs += [source] if source.requires_grad else []
            if position in cuts:
                leaf = cut(source, Layout.even(source.shape, cuts[position]))
            else:
                leaf = source.clone()
        given.append(leaf)
    first, args, kwargs = tree_unflatten(given, structure)
    results = tree_leaves(function(first, *args, **kwargs))
    stayed_cut = any(map(is_cut, results))

    dense = [r for r in results if isinstance(r, torch.Tensor) and r.layout is torch.strided]
    outputs = [r for r in dense if r.requires_grad]
    if outputs and inputs:
        directions = [torch.randn(r.shape, dtype=r.dtype) for r in outputs]
        for n, (output, direction) in enumerate(zip(outputs, directions, strict=True)):
            if is_cut(output) and n % 2:
                directions[n] = hold(direction, output._spec.layout) * 1
        results += torch.autograd.grad(outputs, inputs, directions, allow_unused=True)
    results += [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    return [whole(r.detach()) if isinstance(r, torch.Tensor) else r for r in results], stayed_cut


def ways_to_cut(leaves):
    """Each tensor alone along each dimension, and all that have a dimension's size together."""
    tensors = {n: t for n, t in enumerate(leaves) if type(t) is torch.Tensor and can_cut(t)}
    ways = [{n: d} for n, t in tensors.items() for d in range(t.ndim) if t.size(d) > 1]
    for way in list(ways):
        ((n, d),) = way.items()
        alike = {m: d for m, t in tensors.items() if t.shape[d : d + 1] == (tensors[n].size(d),)}
        ways += [alike] if alike not in ways else []
    return ways


def check(info, function, limit):
    """Returns the differences found, the ways tried and how many of them stayed split."""
    dtypes = info.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if d in dtypes), None)
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = info.sample_inputs("cpu", dtype, requires_grad=differentiable) if dtype else []
    trials = []
    for sample in samples:
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        trials += [(sample, leaves, structure, way) for way in ways_to_cut(leaves)]
    random.Random(0).shuffle(trials)

    faults, tried, split = [], 0, 0
    for sample, leaves, structure, way in trials[:limit]:
        try:
            want, _ = evaluate(function, leaves, structure, {})
        except Exception:
            continue  # The sample isn't valid for this variant.
        tried += 1
        try:
            got, stayed_cut = evaluate(function, leaves, structure, way)
            split += stayed_cut
            for ours, plain in zip(got, want, strict=True):
                # A float64 sample may have a float32 argument, and so a float32 gradient.
                is_single = getattr(plain, "dtype", None) is torch.float32
                tight = {"rtol": 1e-9, "atol": 1e-9} if dtype is torch.float64 else {}
                torch.testing.assert_close(
                    ours, plain, equal_nan=True, **{} if is_single else tight
                )
        except Exception as error:
            faults.append(f"{info.full_name} {sample.summary()} cut {way}: {error!r}"[:700])
    return faults, tried, split


def main(limit, names):
    warnings.simplefilter("ignore")
    abreast.parallel(torch.nn.Identity())  # Sets the engine into torch.
    faults = tried = split = 0
    for info in op_db:
        if info.name in UNDEFINED or (names and info.name not in names):
            continue
        for function in filter(None, (info.op, info.inplace_variant)):
            with contextlib.redirect_stderr(io.StringIO()), world.within(is_inside=True):
                found, *counts = check(info, function, limit)
            tried, split = tried + counts[0], split + counts[1]
            stand_ins.end_call()
            reports = peers.exchange("\n".join(found[:2]).encode(), "collecting faults")
            if report := next(filter(None, reports), None):
                faults += 1
                print(report.decode())
    print(f"{tried} tried, {split} stayed split, {faults} operations differ")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main(int(sys.argv[1]), set(sys.argv[2:]))
