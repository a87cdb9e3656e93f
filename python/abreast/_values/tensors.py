"""Which tensors are ordinary, and how their memory is described to Rust."""

import torch
from torch import Tensor

Span = tuple[int, int]
"""An address and a length in bytes."""


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an array of plain numbers in some memory, laid out by its strides."""
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout is torch.strided and not is_special


def is_readable(tensor: Tensor) -> bool:
    """Whether the bytes of a dense tensor are on the host, and are its values in order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def span(tensor: Tensor | None) -> Span:
    """The memory of a gapless host tensor, which the caller keeps alive while it is used."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
