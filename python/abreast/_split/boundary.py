"""Intercepts the calls of every module in a parallel model.

The hook is the instance attribute `_compiled_call_impl`. Torch consults it on every call and leaves
it out of pickles and copies, so the model keeps its class, its `state_dict` and its saved form.
"""

import os
import re
import sys
import threading
from functools import cache
from typing import Any, cast
from weakref import ref

import torch
from torch import Tensor, nn

from abreast import _record
from abreast._errors import AbreastError
from abreast._place import is_alone, workers
from abreast._report import note, script_line
from abreast._split import call, planning, sites, survey
from abreast._split.autograd import join
from abreast._split.operation import Args, Kwargs
from abreast._split.recurrent import SplitSequences
from abreast._split.share import guard_data_assignment
from abreast._split.state import in_backward, state
from abreast._split.trees import replace_tensors

_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback
_CALL = nn.Module._wrapped_call_impl.__code__
_NO_MEMORY = re.compile("Cannot access data pointer|its data is not allocated yet")


class Boundary:
    def __init__(self, model: call.Model, path: str, module: nn.Module) -> None:
        self.model = model
        self.path = path
        """The module's name in the model; empty for the model itself."""
        self.name = f"`{path}` ({type(module).__name__})" if path else type(module).__name__
        # Weak, since the module holds the boundary and its memory must not wait for the GC.
        self.module: ref[Any] = ref(module)
        self.entry = sites.entry_of(self.name, module)
        self.is_recurrent = isinstance(module, nn.RNNBase)
        self.stays_whole = path in model.whole

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _compiler() is None:
            # A module cloned by copying its `__dict__` has this boundary too, and its own weights.
            caller = sys._getframe(1)
            module = caller.f_locals["self"] if caller.f_code is _CALL else self.module()
            return self._enter(module, args, kwargs)
        module = cast(nn.Module, self.module())
        # Dynamo is at work, and each of its graphs is a boundary. It leaves recurrent layers out.
        if self.is_recurrent:
            return torch.compiler.disable(self._enter)(module, args, kwargs)
        if self.stays_whole:
            return _run_whole(module, args, kwargs)
        return module._call_impl(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Becomes None where a class copies or pickles it after all, as `nn.LSTM` does."""
        return type(None), ()

    def _enter(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if is_inside():
            if survey.current:
                return survey.current.visit(self._inside, module, args, kwargs)
            return self._inside(module, args, kwargs)
        if not can_split(self.model):
            return module._call_impl(*args, **kwargs)
        return call.run(self.model, self.name, module, self._inside, args, kwargs)

    def _inside(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if state.cuts_forbidden or is_alone():
            return module._call_impl(*args, **kwargs)
        if self.stays_whole:
            survey.runs_whole("`whole=` asks for it")
            return _run_whole(module, args, kwargs)
        if self.entry:
            args, kwargs = self.entry(args, kwargs)
        try:
            if self.is_recurrent:
                with SplitSequences():
                    return module._call_impl(*args, **kwargs)
            return module._call_impl(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, AbreastError) or not _NO_MEMORY.search(str(error)):
                raise
            raise AbreastError(
                f"{self.name} gave a share of the batch to native code that reads memory directly"
                f"\n  cause: such code, unlike an operation registered with torch, can't be "
                f"followed\nhint: run the module whole: `parallel(model, whole=[{self.path!r}])`"
            ) from error


def _run_whole(module: Any, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = replace_tensors((tuple(args), kwargs), join, in_place=False)
    state.cuts_forbidden += 1
    try:
        result = module._call_impl(*args, **kwargs)
    finally:
        state.cuts_forbidden -= 1
    return replace_tensors(result, with_plain_gradient)


def with_plain_gradient(tensor: Tensor) -> Tensor:
    if tensor.grad_fn is not None:
        tensor.register_hook(join)
    return tensor


def is_inside() -> bool:
    """Whether a call is running. In backward, a checkpoint is replaying a part of one."""
    return (state.in_call and threading.get_ident() == state.thread) or in_backward()


def can_split(model: call.Model) -> bool:
    if is_alone() or os.getpid() != state.process or torch.compiler.is_compiling():
        return False
    if threading.get_ident() != state.thread:
        why = "it is made from another thread", "calls from the thread that called `parallel` split"
    elif (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    ):
        why = "it is made under a `torch.func` transform", "`torch.autograd.grad` would split"
    elif torch._C._get_tracing_state() is not None:
        return False
    else:
        if _planning:
            _planning.at_call(model)
        return workers() > 1 or model.max_rows is not None
    note(f"the call at {script_line()} runs whole, because {why[0]}; {why[1]}")
    return False


def install(model: call.Model, path: str, module: nn.Module) -> None:
    """Gives `module` and all beneath it a boundary."""
    _patch_torch()
    if not path:
        call.models[module] = model
    for name, child in module.named_modules(prefix=path):
        # `Module.compile` uses the same attribute, and then dynamo's graphs are the boundaries.
        if not hasattr(child._compiled_call_impl, "_torchdynamo_orig_callable"):
            child.__dict__["_compiled_call_impl"] = Boundary(model, name, child)


def _uninstall() -> None:
    """Makes the models what they would be in a run of one worker."""
    for root, model in call.models.items():
        if model.max_rows is None:
            for module in root.modules():
                if isinstance(module._compiled_call_impl, Boundary):
                    del module._compiled_call_impl
            _record.count_rows_of(root)


_planning = planning.from_environment(on_shedding=_uninstall)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module put into a parallel model later, such as a new head, becomes part of it."""
    boundary = parent.__dict__.get("_compiled_call_impl")
    if isinstance(boundary, Boundary) and child is not None:
        install(boundary.model, f"{boundary.path}.{name}".lstrip("."), child)


@cache
def _patch_torch() -> None:
    guard_data_assignment()
    nn.modules.module.register_module_module_registration_hook(_adopt)
