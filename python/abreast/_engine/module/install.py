"""Gives a model its boundaries and, with the first model, sets the engine into torch."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from weakref import finalize, ref

from torch import Tensor, nn

from abreast._compat import autograd, modules, patched
from abreast._compat.dispatch import is_tracing
from abreast._compat.imports import DYNAMO, after_import
from abreast._compat.tensors import on_data_assignment
from abreast._engine.grads import backward, deferred, functions, hooks
from abreast._engine.module import planning
from abreast._engine.module.boundary import Boundary
from abreast._engine.module.call import Model, models
from abreast._engine.module.marks import unmarked
from abreast._engine.ops import dispatch, opening, surface
from abreast._engine.tensor import handoffs
from abreast._engine.world import dispatcher, kept_apart_by, world
from abreast._runtime.counting import count_rows_of


def install(
    module: nn.Module,
    split: Mapping[str, int],
    whole: Collection[str],
    max_rows: int | None,
    accumulate: int,
) -> None:
    """Makes a model parallel, for calls from this thread."""
    _patch_torch()
    dispatcher.belong_here(True)
    if module in models and not (split or whole or max_rows or accumulate > 1):
        models[module].all_come = None
        return  # With the options that it was given before.
    world.has_chunks |= max_rows is not None
    model = models[module] = Model(ref(module), split, whole, max_rows)
    _give_boundaries(model, "", module)
    finalize(module, _release, [ref(weight) for weight in module.parameters()])
    if accumulate > 1:
        deferred.backwards_per_sum.update(dict.fromkeys(module.parameters(), accumulate))


def find(module: nn.Module, all_come: Callable[[int], bool]) -> None:
    """Makes a module parallel, for those of its calls that all workers come to with one batch."""
    if world.is_inside or kept_apart_by() or is_tracing():
        return
    _patch_torch()
    parts = dict(module.named_modules())
    known = [
        b for part in parts.values() if isinstance(b := modules.interceptor_of(part), Boundary)
    ]
    new = {name: part for name, part in parts.items() if modules.interceptor_of(part) is None}
    if known and not any(True for part in new.values() for _ in part.parameters(recurse=False)):
        # Such as a slice of a `Sequential`, which is made anew for each call.
        for name, part in new.items():
            modules.intercept(part, Boundary(known[0].model, name, part))
    else:
        install(module, {}, (), None, 1)
        models[module].all_come = all_come


def find_in_graphs(all_come: Callable[[int], bool]) -> None:
    """The same for the weights that a compiled graph uses."""
    _patch_torch()
    world.all_come = all_come


def _give_boundaries(model: Model, path: str, module: nn.Module) -> None:
    for name, child in module.named_modules(prefix=path):
        modules.intercept(child, Boundary(model, name, child))


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module put into a parallel model later, such as a new head, becomes part of it."""
    boundary = modules.interceptor_of(parent)
    if isinstance(boundary, Boundary) and child is not None:
        _give_boundaries(boundary.model, f"{boundary.path}.{name}".lstrip("."), child)


def _release(weights: "list[ref[Tensor]]") -> None:
    """A model's last forward may have had no backward, which would have let go of its weights."""
    for weight in weights:
        dispatcher.stand_ins.pop(id(weight()), None)


def _uninstall() -> None:
    """Makes the models what they would be in a run of one worker."""
    for root, model in models.items():
        if model.max_rows is None:
            for module in root.modules():
                if isinstance(modules.interceptor_of(module), Boundary):
                    modules.intercept(module, None)
            count_rows_of(root)


def _where_we_are() -> Callable[[], AbstractContextManager[None]]:
    """A checkpoint's replay must save tensors of the shapes that its forward did."""
    names = "is_inside", "stays_whole", "choices", "speeds"
    then, marks = {name: getattr(world, name) for name in names}, world.marks
    is_ours = dispatcher.is_here()

    @contextmanager
    def again() -> Iterator[None]:
        if not is_ours or len(then["speeds"]) != len(world.speeds):
            yield
            return
        with world.within(**then), marks.in_force() if marks else unmarked():
            yield

    return again


def _pack(value: Any) -> autograd.Packed:
    return functions.pack(world.marks.share_for(value) if world.marks else value)


@cache
def _patch_torch() -> None:
    dispatch.connect()
    on_data_assignment(surface.plain_value)
    for patch in patched.SCRIPT_CALLS:
        patch.around(opening.run_script)
    autograd.around_backward(backward.run)
    autograd.around_functions(functions.apply, lambda: not kept_apart_by(), functions.apply_late)
    autograd.pack_checkpoint_inputs(_pack)
    autograd.around_replays(_where_we_are)
    patched.REGISTER_HOOK.around(hooks.register_hook)
    patched.RETAIN_GRAD.around(hooks.retain_grad)
    modules.keep_out_of_pickles()
    handoffs.install()
    nn.modules.module.register_module_module_registration_hook(_adopt)
    after_import(DYNAMO, lambda _: import_module("abreast._engine.compiled").install())
    planning.start(on_shedding=_uninstall)
