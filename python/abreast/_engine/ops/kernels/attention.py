"""Scaled dot-product attention. Torch chooses its kernel for the rows that it really gets."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from abreast._compat.dispatch import is_autocasting, no_autocast
from abreast._compat.tensors import attention_backend, safe_softmax
from abreast._engine.ops.kernels import draws
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.ops.whole import run_whole
from abreast._engine.tensor.layout import Layout, contiguous_strides
from abreast._engine.world import world

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MATH = SDPBackend.MATH.value
_HALVES = (torch.float16, torch.bfloat16)
_fused = torch.ops.aten.scaled_dot_product_attention.default


def _attention(request: Request) -> Way:
    given = dict(zip(_NAMES, request.args, strict=False), **request.kwargs)
    query, key, value, mask = (given.get(name) for name in _NAMES[:4])
    assert query is not None and key is not None and value is not None
    axes = []
    if query.ndim >= 3 and len(query) > 1:
        has_rows = (t for t in (key, value, mask) if t is not None and t.ndim == query.ndim)
        axes = [(query, 0), *((tensor, 0) for tensor in has_rows if len(tensor) > 1)]
    # Cut along another axis, this much work is worth a join and a new cut.
    cuts = axes and (
        request.cuts_along(*axes) or request.cuts_as(Layout.even(query.shape, 0), *axes)
    )
    if not cuts or max(t.ndim for t in request.tensors) > query.ndim:
        return partial(run_whole, reason="mixes rows")
    layout = next(cut for cut in cuts if cut)
    recipe = Recipe(cuts, [layout], rows_lead=True)
    if given.get("dropout_p"):
        size = [*map(max, query.shape[:-2], _broadcast(key, query)), query.size(-2), key.size(-2)]
        draw = draws.WholeDraw(size, contiguous_strides(size), layout)
        # No fused kernel takes keys that all rows share, though one would for a single row.
        may_fuse = not query.is_cpu and len(query) == len(key) == len(value)
        recipe.call = partial(_with_dropout, draw, may_fuse)
        recipe.generator = draws.generator_of_call
    return planned(request, recipe)


def _broadcast(key: Tensor, query: Tensor) -> list[int]:
    return [1] * (query.ndim - key.ndim) + list(key.shape[:-2])


def _with_dropout(
    draw: draws.WholeDraw,
    may_fuse: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    operands: Any = query, key, value, attn_mask
    if is_autocasting():
        if torch.is_autocast_enabled(device := query.device.type):
            operands = [_cast(tensor, torch.get_autocast_dtype(device)) for tensor in operands]
        with no_autocast():
            return _with_dropout(draw, may_fuse, *operands, dropout_p, is_causal, **options)  # type: ignore[call-arg]

    arguments: Any = *operands, dropout_p, is_causal
    backend = attention_backend(*arguments, **options) if may_fuse else _MATH
    if backend != _MATH:
        with draws.fused_attention(query.device, draw, backend, is_padded=True):
            if not (ahead := draws.rows_ahead(draw, backend)):
                return _fused(*arguments, **options)
            padded = (_after_rows(ahead, tensor, query) for tensor in operands)
            return _fused(*padded, dropout_p, is_causal, **options)[ahead:].clone()
    if not world.independent_draws:
        return _step_by_recipe(draw, *arguments, **options)
    with draws.own_stream(draws.generator_of(query.device)):
        return _fused(*arguments, **options)


def _after_rows(count: int, tensor: Tensor | None, query: Tensor) -> Tensor | None:
    if tensor is None or tensor.ndim < query.ndim or len(tensor) < len(query):
        return tensor
    return torch.cat([*[tensor.detach()[:1]] * count, tensor])


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    is_eligible = tensor is not None and tensor.is_floating_point() and tensor.itemsize < 8
    return tensor.to(dtype) if is_eligible else tensor  # type: ignore[union-attr]


def _step_by_recipe(
    draw: draws.WholeDraw,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What torch does where it has no fused kernel, with the dropout drawn for the whole batch."""
    dtype = query.dtype
    if dtype in _HALVES and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
        query, key, value = query.float(), key.float(), value.float()
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        if mask is not None:
            raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    if mask is not None:
        scores = scores.add_(mask)
    weights = safe_softmax(scores, -1)
    weights = draw.dropout(weights, dropout_p) if dropout_p < 1 else weights * 0
    return (weights @ value).to(dtype)


KERNELS: dict[str, Callable[[Request], Way | None]] = {"scaled_dot_product_attention": _attention}
