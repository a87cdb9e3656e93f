"""Gives all ranks the lead's generators and weights, which each may have drawn without a seed."""

import pickle
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from abreast._generators import set_states_of_process, states_of_process
from abreast._report import note, script_line
from abreast._tensors import is_dense
from abreast._transport import connect


def take_generators() -> None:
    states = states_of_process()
    said = connect().exchange(pickle.dumps((torch.initial_seed(), states)), "agreeing on seeds")
    seeds, everyones = zip(*map(pickle.loads, said), strict=True)
    if len(set(seeds)) > 1:
        note(
            f"the ranks take the lead's seed at {script_line()}; random data made before that line "
            "differs between them, so seed first, or put `abreast run` before the script"
        )
        torch.manual_seed(seeds[0])  # This reaches CUDA's generator, even before it exists.
    set_states_of_process(everyones[0])


def take_weights(model: nn.Module) -> None:
    link = connect()
    for name, tensor in _tensors_of(model):
        link.broadcast(tensor.detach(), f"taking the lead's `{name}`")


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain attributes, such as a random projection."""
    attributes = (
        (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in sorted(vars(module).items())
        if type(value) is Tensor
    )
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *attributes):
        if nn.parameter.is_lazy(tensor) or type(tensor) not in (Tensor, nn.Parameter):
            continue
        if is_dense(tensor):
            # An expanded tensor can be written only where it has elements of its own.
            yield name, tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
