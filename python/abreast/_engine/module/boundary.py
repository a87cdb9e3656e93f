"""Intercepts the calls of every module in a parallel model."""

import re
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from abreast._compat.dispatch import is_tracing
from abreast._compat.modules import call_plainly, has_node_hooks, is_never_compiled
from abreast._engine.explain import survey
from abreast._engine.module import call, planning, sites
from abreast._engine.module.marks import Marks, unmarked
from abreast._engine.module.shortcuts import shortcut_of
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.share import Share, typed_like
from abreast._engine.world import OTHER_THREAD, TRANSFORMED, dispatcher, kept_apart_by, world
from abreast._errors import AbreastError
from abreast._native.steady import Gate
from abreast._runtime.place import alone, is_alone, workers
from abreast._runtime.report import note, script_line
from abreast._values.arguments import Args, Kwargs, replace_tensors

_NO_MEMORY = re.compile("Cannot access data pointer|its data is not allocated yet")
_NOT_ALL = "not all workers make that call, with the same batch, weights and generator"
_LEFT_OUT = "is split, and runs uncompiled, because dynamo has given up on the code that calls it"
_RUNS_WHOLE = {
    OTHER_THREAD: "it is made from another thread; those of the thread that ran `parallel` split",
    TRANSFORMED: "it is made under a `torch.func` transform; `torch.autograd.grad` would split",
}


class Boundary(Gate):
    """The calls that have something to decide come here. Rust makes the others."""

    model: call.Model
    path: str
    """The module's name in the model; empty for the model itself."""
    name: str
    entry: sites.Entry | None
    stays_whole: bool

    def __new__(cls, model: call.Model, path: str, module: nn.Module) -> "Boundary":
        name = f"`{path}` ({type(module).__name__})" if path else type(module).__name__
        entry, stays_whole = sites.entry_of(name, module), path in model.whole
        may_be_whole = stays_whole or isinstance(module, nn.TransformerEncoder)
        inputs = None if may_be_whole else entry.count if entry else 0
        self = super().__new__(cls, dispatcher, module, inputs, shortcut_of(module))
        self.model, self.path, self.name = model, path, name
        self.entry, self.stays_whole = entry, stays_whole
        return self

    def enter_compiled(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        """Dynamo is at work, and each of its graphs is a boundary. This call is in none."""
        if self.stays_whole:
            return _run_whole(module, args, kwargs)
        if not isinstance(module, nn.RNNBase):
            if not (self.entry and is_never_compiled(module)):
                return call_plainly(module)(*args, **kwargs)
            note(f"{self.name} {_LEFT_OUT}", key=_LEFT_OUT)
        return torch.compiler.disable(self.enter)(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Becomes None where a class copies or pickles it after all."""
        return type(None), ()

    def enter(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if is_inside():
            if world.survey:
                return world.survey.visit(self._inside, module, args, kwargs)
            return self._inside(module, args, kwargs)
        if not is_in_company():
            return call_plainly(module)(*args, **kwargs)
        if workers() > 1 and not self.model.is_called_by_all(module, args, kwargs):
            note(f"{self.name} runs whole at {script_line()}, because {_NOT_ALL}")
            with alone():
                return call_plainly(module)(*args, **kwargs)
        if not can_split(self.model):
            return call_plainly(module)(*args, **kwargs)
        return call.run(self.model, self.name, module, self._inside, args, kwargs)

    def _inside(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        forward = call_plainly(module)
        if world.stays_whole or is_alone():
            return forward(*args, **kwargs)
        if why := self._why_whole(module, args, kwargs):
            survey.runs_whole(why)
            return _run_whole(module, args, kwargs)
        new = self.entry and self.entry.marks(args, kwargs, self.model.max_rows)
        inherits = world.marks and world.marks.are_among(args, kwargs)
        try:
            if new:
                with Marks(world.marks.marked | new if inherits else new).in_force():
                    return forward(*args, **kwargs)
            if inherits or not world.marks:
                return forward(*args, **kwargs)
            with unmarked():
                return forward(*args, **kwargs)
        except RuntimeError as error:
            self.failed(error)

    def failed(self, error: BaseException) -> NoReturn:
        try:
            if type(error) is not RuntimeError or not _NO_MEMORY.search(str(error)):
                raise error
            raise AbreastError(
                f"{self.name} gave a share of the batch to native code that reads memory directly"
                f"\n  cause: such code, unlike an operation registered with torch, can't be "
                f"followed\nhint: run the module whole: `parallel(model, whole=[{self.path!r}])`"
            ) from error
        finally:
            del error  # A cycle through its traceback would hold the activations.

    def _why_whole(self, module: Any, args: Args, kwargs: Kwargs) -> str | None:
        if self.stays_whole:
            return "`whole=` asks for it"
        if has_node_hooks(module):
            why = "it uses `register_backward_hook`; `register_full_backward_hook` would split"
        elif isinstance(module, nn.TransformerEncoder) and _may_nest(module, args, kwargs):
            why = "it drops padding by nested tensors; `enable_nested_tensor=False` would split"
        else:
            return None
        note(f"{self.name} runs whole, because {why}")
        return why


def _may_nest(encoder: nn.TransformerEncoder, args: Args, kwargs: Kwargs) -> bool:
    """It then gives zeros for the padding, which it would not for a share."""
    padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    if padding is None or encoder.training or not getattr(encoder, "use_nested_tensor", False):
        return False
    weights = encoder.layers[0].parameters()
    return not (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights))


def _as_whole(tensor: Tensor) -> Tensor:
    return typed_like(tensor, joined(tensor)) if isinstance(tensor, Share) else tensor


def _run_whole(module: Any, args: Args, kwargs: Kwargs) -> Any:
    with unmarked(), world.within(stays_whole=True):
        args, kwargs = replace_tensors((tuple(args), kwargs), _as_whole, in_place=False)
        return call_plainly(module)(*args, **kwargs)


def is_inside() -> bool:
    """Whether a call is running. In backward, a checkpoint is replaying a part of one."""
    return world.is_inside and dispatcher.is_here()


def is_in_company() -> bool:
    if torch.compiler.is_compiling() or is_tracing():
        return False
    if reason := kept_apart_by() or (None if dispatcher.is_here() else OTHER_THREAD):
        if reason in _RUNS_WHOLE:
            note(f"the call at {script_line()} runs whole, because {_RUNS_WHOLE[reason]}")
        return False
    return True


def can_split(model: call.Model) -> bool:
    """For a call that all workers make. The planner may shed some."""
    if planning.current and not world.backward:
        planning.current.at_call(model)
    return workers() > 1 or model.max_rows is not None
