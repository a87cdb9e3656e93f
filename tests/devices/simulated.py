"""A device named "sim", which computes on the CPU and refuses to mix with CPU tensors as CUDA does.

Its tensors are plain ones of torch's spare backend, over host memory. So abreast treats them as it
would a GPU's: it cuts them, copies them to the host to exchange them, and runs their backward on
autograd's device thread. A process can have only one such device, and has it for good.
"""

from contextlib import nullcontext
from functools import cache

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration


class Module(backend_registration._DummyBackendModule):
    """`torch.sim`. The device draws from the CPU's generator."""

    device = staticmethod(lambda _: nullcontext())
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


backend_registration._setup_privateuseone_for_python_backend("sim", Module())
DEVICE, CPU = torch.device("sim", 0), torch.device("cpu")
aten = torch.ops.aten

_AS_CPU = DispatchKeySet(DispatchKey.CPU)
# These change a tensor's geometry alone, so the CPU's kernels serve.
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex"
# These have a generic kernel that would choose another operation for an unknown device.
_WHOLE = """convolution convolution_backward native_batch_norm native_batch_norm_backward
    native_layer_norm native_group_norm _embedding_bag"""
# The arguments that CUDA, too, takes on the host.
_MAY_BE_ON_HOST = {"indices", "lengths", "batch_sizes", "input_lengths", "target_lengths"}


def _alias(tensor, device):
    """The same memory as a tensor of the other device."""
    storage = tensor.untyped_storage()
    geometry = tensor.storage_offset(), tensor.size(), tensor.stride()
    if device == CPU:
        memory = getattr(storage, "on_host", None) or torch.UntypedStorage(0)
        result = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory, *geometry)
    else:
        memory = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), DEVICE, storage.nbytes()
        )
        memory.on_host = storage
        result = _set(torch._C._acc.create_empty_tensor((0,), tensor.dtype), memory, *geometry)
    torch._C._set_conj(result, tensor.is_conj())
    return result


def _set(tensor, *memory):
    with torch._C._DisableTorchDispatch():
        return aten.set_.source_Storage_storage_offset.redispatch(_AS_CPU, tensor, *memory)


def _to_host(tensor):
    return tensor if tensor.is_cpu else _alias(tensor, CPU)


def _on_cpu(op, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return _run_on_cpu(op, args, kwargs)


@cache
def _arguments(op):
    """For each argument by name: whether it is one tensor, and whether it may be on the host."""
    return {
        a.name: (str(a.type) == "Tensor", a.name in _MAY_BE_ON_HOST and "embed" not in op.name())
        for a in op._schema.arguments
    }


def _run_on_cpu(op, args, kwargs):
    arguments, originals = _arguments(op), {}

    def unwrap(name, value):
        is_tensor, may_be_on_host = arguments[name]
        if isinstance(value, list | tuple):
            return [unwrap(name, item) for item in value]
        if not isinstance(value, torch.Tensor):
            # Torch has turned the tensors that stand for Python's numbers back into those.
            if is_tensor and value is not None:
                return torch.tensor(value, dtype=type(value), device=CPU)
            return CPU if name == "device" else value
        if value.is_cpu and value.ndim and not may_be_on_host:
            raise RuntimeError(f"{op} was given `{name}` on the CPU and the rest on sim")
        host = _to_host(value)
        originals[id(host)] = value, host
        return host

    def wrap(host):
        if not isinstance(host, torch.Tensor):
            return type(host)(map(wrap, host)) if isinstance(host, list | tuple) else host
        if id(host) not in originals:
            return _alias(host, DEVICE)
        tensor = originals[id(host)][0]
        if tensor is not host and (tensor.size(), tensor.stride()) != (host.shape, host.stride()):
            resized = _alias(host, DEVICE).untyped_storage()
            _set(tensor, resized, host.storage_offset(), host.shape, host.stride())
        return tensor

    on_host = {name: unwrap(name, value) for name, value in kwargs.items()}
    result = wrap(op(*map(unwrap, arguments, args), **on_host))
    originals.clear()  # The functions above are a cycle, which would keep the operands alive.
    return result


def _copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        _to_host(target).copy_(_to_host(source))
    return target


def _clone(storage, plain=torch.UntypedStorage.clone):
    """`deepcopy` calls this, and the device has no allocator."""
    if storage.device.type != "sim":
        return plain(storage)
    copy = torch.empty(0, dtype=torch.uint8, device=CPU).set_(plain(storage.on_host))
    return _alias(copy, DEVICE).untyped_storage()


torch.UntypedStorage.clone = _clone
_library, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_on_cpu, "PrivateUse1")
_library.impl("_copy_from", lambda *args: _copy(*args), "PrivateUse1")
_library.impl("set_.source_Storage_storage_offset", _set, "PrivateUse1")
for _name in _VIEWS.split():
    _op = getattr(aten, _name).default
    _library.impl(_name, lambda *a, op=_op, **k: op.redispatch(_AS_CPU, *a, **k), "PrivateUse1")
for _name in _WHOLE.split():
    _op = getattr(aten, _name).default
    _library.impl(_name, lambda *a, op=_op, **k: _on_cpu(op, *a, **k), "PrivateUse1")


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    new = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return new + keep * (hidden - new), new


# Torch expects every accelerator to have these, and the CPU has not.
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
