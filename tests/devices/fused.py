"""CUDA's fused attention for the simulated device: the CPU's values, under CUDA's conditions.

The conditions are those of torch's attention.cu, sdp_utils.cpp, flash_api.cpp, MHA.cpp and
mem_eff_attention/kernel_{forward,backward}.h.
"""

import math
import os
import struct
from functools import partial

import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def choose(query, key, value, mask=None, p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    is_half = query.itemsize == 2
    if query.ndim != 4 or query.itemsize == 8 or not query.numel() or len(query) != len(key):
        return SDPBackend.MATH.value
    if is_half and mask is None and cuda.flash_sdp_enabled():
        return SDPBackend.FLASH_ATTENTION.value
    if query.size(1) == key.size(1) and cuda.mem_efficient_sdp_enabled():
        return SDPBackend.EFFICIENT_ATTENTION.value
    return (
        SDPBackend.CUDNN_ATTENTION if is_half and cuda.cudnn_sdp_enabled() else SDPBackend.MATH
    ).value


def attend(query, key, value, mask=None, p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The CUDA branches of `scaled_dot_product_attention`."""
    backend, heads = SDPBackend(choose(query, key, value, mask)), (query, key, value)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    if backend == SDPBackend.MATH:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(*heads, mask, p, is_causal, **options)[0]
    if backend == SDPBackend.FLASH_ATTENTION:
        return aten._scaled_dot_product_flash_attention(*heads, p, is_causal, scale=scale)[0]
    kernel = aten._scaled_dot_product_cudnn_attention
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        kernel = aten._scaled_dot_product_efficient_attention
        if mask is not None:
            if any(stride % 8 for stride in mask.stride()[:-1]):
                mask = F.pad(mask, (0, 8 - mask.size(-1) % 8))[..., : mask.size(-1)]
            mask = mask.expand(*query.shape[:3], key.size(2))
    return kernel(*heads, mask, True, p, is_causal, scale=scale)[0]


class _Kernel:
    """Works on host tensors. A head's dropout depends on the seed and on that head's offset."""

    def __init__(self, name, generator):
        self.name, self.generator = name, generator

    def _offsets_a_head(self, query, key):
        return 32 if self.name == "flash" else query.size(2) * key.size(2)

    def _weights(self, query, key, mask, p, is_causal, scale, state):
        if not query.numel():
            raise RuntimeError("batch size must be positive")
        if mask is not None and mask.storage_offset() * mask.itemsize % 16:
            raise RuntimeError("attn_bias is not correctly aligned")
        scores = query.float() @ _repeated(key, query).mT * (scale or query.size(-1) ** -0.5)
        scores = scores if mask is None else scores + mask
        if is_causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
        kept, (seed, offset) = torch.ones_like(scores), state
        for n, head in enumerate(kept.flatten(0, 1) if p else ()):
            own = hash((seed, offset + n * self._offsets_a_head(query, key)))
            head.bernoulli_(1 - p, generator=torch.Generator().manual_seed(own)).div_(1 - p)
        return scores.softmax(-1).nan_to_num(), kept

    def forward(self, query, key, value, mask, p, is_causal, scale):
        # Without dropout the kernels leave these two uninitialised.
        state = (
            (self.generator.seed, self.generator.offset)
            if p
            else struct.unpack("qq", os.urandom(16))
        )
        weights, kept = self._weights(query, key, mask, p, is_causal, scale, state)
        if p:
            self.generator.advance(query.size(0) * query.size(1) * self._offsets_a_head(query, key))
        out = _by_position((weights * kept) @ _repeated(value, query), query)
        return out, weights.new_zeros(query.shape[:3]), *map(torch.tensor, state)

    def backward(self, grad, query, key, value, mask, out, state, p, is_causal, scale):
        weights, kept = self._weights(query, key, mask, p, is_causal, scale, map(int, state))
        if self.name == "efficient" and out.itemsize == 2:
            # It takes the stride between positions for granted.
            memory = F.pad(out.as_strided((out.numel(),), (1,)), (0, out.numel() * out.size(1)))
            out = memory.as_strided(out.shape, (*out.stride()[:2], out.size(1) * out.size(3), 1))
        grad = grad.float()
        of_weights = grad @ _repeated(value, query).mT * kept
        of_scores = weights * (of_weights - (grad * out).sum(-1, keepdim=True))
        of_scores *= scale or query.size(-1) ** -0.5
        shared = of_scores.mT @ query.float(), (weights * kept).mT @ grad
        shared = (each.unflatten(1, (key.size(1), -1)).sum(2) for each in shared)
        return [_by_position(each, query) for each in (of_scores @ _repeated(key, query), *shared)]


def _repeated(tensor, query):
    return tensor.float().repeat_interleave(query.size(1) // tensor.size(1), 1)


def _by_position(values, like):
    return torch.empty_permuted(values.shape, (0, 2, 1, 3), dtype=like.dtype).copy_(values)


def _flash(kernel, q, k, v, p=0.0, is_causal=False, debug=False, *, scale=None):
    out, sums, seed, offset = kernel.forward(q, k, v, None, p, is_causal, scale)
    return out, sums, None, None, q.size(2), k.size(2), seed, offset, q.new_empty(0)


def _flash_backward(kernel, grad, q, k, v, out, *more, scale=None):
    p, is_causal, *state = more[-4:]
    return tuple(kernel.backward(grad, q, k, v, None, out, state, p, is_causal, scale))


def _efficient(kernel, q, k, v, mask, _, p=0.0, is_causal=False, *, scale=None):
    return kernel.forward(q, k, v, mask, p, is_causal, scale)


def _efficient_backward(kernel, grad, q, k, v, mask, out, _, seed, offset, p, *more, scale=None):
    return *kernel.backward(grad, q, k, v, mask, out, (seed, offset), p, any(more[1:]), scale), None


def _cudnn(kernel, q, k, v, mask, _, p=0.0, is_causal=False, debug=False, *, scale=None):
    out, sums, seed, offset = kernel.forward(q, k, v, mask, p, is_causal, scale)
    return out, sums.unsqueeze(-1), None, None, q.size(2), k.size(2), seed, offset, None


def _cudnn_backward(kernel, grad, q, k, v, out, _, seed, offset, mask, *more, scale=None):
    return tuple(kernel.backward(grad, q, k, v, mask, out, (seed, offset), *more[-2:], scale))


def register(generator):
    from simulated import DEVICE, _alias, _to_host

    def on_host(function, /, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            args = [_to_host(a) if isinstance(a, torch.Tensor) else a for a in args]
            results = function(*args, **kwargs)
            return tuple(_alias(r, DEVICE) if isinstance(r, torch.Tensor) else r for r in results)

    for name, forward, backward in [
        ("flash", _flash, _flash_backward),
        ("efficient", _efficient, _efficient_backward),
        ("cudnn", _cudnn, _cudnn_backward),
    ]:
        kernel, op = _Kernel(name, generator), f"_scaled_dot_product_{name}_attention"
        _library.impl(op, partial(on_host, partial(forward, kernel)), "PrivateUse1")
        _library.impl(f"{op}_backward", partial(on_host, partial(backward, kernel)), "PrivateUse1")
    _library.impl("_fused_sdp_choice", choose, "PrivateUse1")
    _library.impl("scaled_dot_product_attention", attend, "AutogradPrivateUse1")
