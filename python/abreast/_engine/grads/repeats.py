"""Gives all workers the lead's gradients where each has computed them whole, for itself.

GPU kernels with atomics don't repeat their last bits, and an optimizer such as Adam magnifies the
difference. So the weights of a part that runs whole, or outside the model, would drift apart. A sum
over the workers gives all the same bits, and needs none of this.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abreast._compat.autograd import AccumulateGrad
from abreast._compat.tensors import flatten, has_hooks, unflatten
from abreast._engine import peers
from abreast._engine.grads import owned
from abreast._engine.world import Backward, world

# What a penalty or a norm on the weights is made of. Any other kernel is taken not to repeat.
_REPEATS = re.compile(
    "(Add|Sub|Mul|Div|Neg|Pow|Abs|Exp|Sqrt|Rsqrt|Sum|Mean|Norm|LinalgVectorNorm|WeightNormInterface"
    "|Cat|Stack|Clone|ToCopy|View|UnsafeView|Expand|Select|Slice|Split|T|Transpose|Permute|Squeeze"
    r"|Unsqueeze|Alias)Backward\d"
)


@cache
def _repeats(name: str) -> bool:
    return _REPEATS.fullmatch(name) is not None


def follow(backward: Backward, nodes: Iterable[Any]) -> None:
    """Finds the weights that these nodes lead to before any rows, if their gradients may differ."""
    waiting = [node for node in nodes if node is not None]
    seen, weights, is_noisy = set(waiting), [], False
    for node in waiting:
        if type(node) is AccumulateGrad:
            weights.append(node.variable)
        elif not hasattr(node, "leads_to_rows"):
            is_noisy = is_noisy or not _repeats(type(node).__name__)
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)
    for weight in weights:
        if has_hooks(weight) or (is_noisy and not weight.is_cpu):
            backward.unsummed[id(weight)] = weight


def follow_from(node: Any) -> None:
    """For a crossing, in its backward."""
    if world.backward and world.backward.stores:
        follow(world.backward, [earlier for earlier, _ in node.next_functions])


def take_the_leads(backward: Backward) -> None:
    kinds: dict[object, list[Tensor]] = {}
    for address, weight in backward.unsummed.items():
        if address in owned.claims:
            continue  # All will get its owner's bits with the new weight.
        if type(grad := weight.grad) is Tensor and grad.layout is torch.strided:
            kinds.setdefault((grad.dtype, grad.device), []).append(grad.data)
    for grads in kinds.values():
        flat = flatten(grads)
        peers.broadcast(flat, f"the lead's gradients of {len(grads)} weights that are used whole")
        if world.rank:
            for grad, leads in zip(grads, unflatten(flat, grads), strict=True):
                grad.copy_(leads)
