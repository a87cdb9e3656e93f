"""Where a module's call can be intercepted without a trace in its class or its pickles.

Torch consults the instance attribute `_compiled_call_impl` on every call, and leaves it out of
pickles and copies. So the model keeps its class, its `state_dict` and its saved form.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from abreast._compat import patched
from abreast._compat.checks import expect_members, relied_on

__all__ = ["Convolution"]

with relied_on():
    from torch.nn.modules.conv import _ConvNd as Convolution

    expect_members(nn.Module, "_compiled_call_impl _is_full_backward_hook _modules _buffers")
    FORWARDS = "forward", Convolution._conv_forward.__name__
    """The methods that make up a stock layer's call."""
    MEMBERS = {"_modules", "_buffers", "_parameters"}
    """The attributes that hold a module's parts."""
    compiler: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback
    """None unless dynamo is at work."""

    _HOOK = "_compiled_call_impl"
    _KINDS_OF_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")

    FOR_THE_GATE = {
        "compiler": compiler,
        "current_frame": sys._getframe,
        "module_call": nn.Module._wrapped_call_impl.__code__,
        "call_plainly": nn.Module._call_impl.__name__,
        "parameters": "_parameters",
        "backward_hooks": "_backward_hooks",
        "overrides": [*FORWARDS, *(sys.intern(f"_{k}") for k in _KINDS_OF_HOOKS)],
        "global_hooks": [getattr(nn.modules.module, f"_global_{kind}") for kind in _KINDS_OF_HOOKS],
    }
    """`_native/steady.pyi` says what each is."""


def call_plainly(module: Any) -> Callable[..., Any]:
    return module._call_impl


def interceptor_of(module: nn.Module) -> Any:
    return module.__dict__.get(_HOOK)


def intercept(module: nn.Module, interceptor: Callable[..., Any] | None) -> None:
    """`Module.compile` uses the same attribute, and a module that it has compiled is left so."""
    if interceptor is None:
        del module.__dict__[_HOOK]
    elif not hasattr(interceptor_of(module), "_torchdynamo_orig_callable"):
        module.__dict__[_HOOK] = interceptor


class _Lookout:
    """Stands where the class has None, and so is asked by each module that has no interceptor."""

    def __init__(self, meet: Callable[[nn.Module], None]) -> None:
        self.meet = meet

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or torch.compiler.is_dynamo_compiling():
            return None
        if sys._getframe(1).f_code is FOR_THE_GATE["module_call"]:
            try:
                self.meet(module)
            except AttributeError as error:  # Python would take it for the absence of this one.
                raise RuntimeError(f"cannot look at this {type(module).__name__}") from error
        return interceptor_of(module)


def on_unintercepted_calls(meet: Callable[[nn.Module], None] | None) -> None:
    """`meet` may give the module an interceptor, which then gets this very call."""
    patched.MODULE_CALL_HOOK.put(meet and _Lookout(meet))


def keep_out_of_pickles() -> None:
    """Recurrent layers copy their own `__dict__`, and forget to leave the attribute out."""

    def state_of(plainly: Any, module: nn.RNNBase) -> dict[str, Any]:
        return {name: value for name, value in plainly(module).items() if name != _HOOK}

    patched.RECURRENT_STATE.around(state_of)


def has_node_hooks(module: nn.Module) -> bool:
    """Whether it has hooks of `register_backward_hook`, which go on its last operation's node."""
    return module._is_full_backward_hook is False and bool(module._backward_hooks)


def is_never_compiled(module: nn.Module) -> bool:
    """Dynamo starts no graph in torch's own layers, though it may in their hooks."""
    is_stock = getattr(module.forward, "__module__", "").startswith("torch.nn.modules.")
    return is_stock and not (module._forward_hooks or module._forward_pre_hooks or module._modules)


def original_of(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given, or else this one."""
    original = module._modules.get("_orig_mod")
    return module if original is None else original


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Its own table, which has the empty ones too."""
    return module._buffers


def is_state_dict(value: object) -> bool:
    return hasattr(value, "_metadata")


def copy_versions(state: Any, into: Any) -> None:
    """Layers read their version from a state dict's attribute. Spectral norm fails without it."""
    into._metadata = getattr(state, "_metadata", None)
