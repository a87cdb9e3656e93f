from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, final, type_check_only

from typing_extensions import Self, disjoint_base

@final
class Cell:
    """The memory that a share and its views have in common."""

    rows: Any
    """This worker's rows of the base tensor; None once it is joined."""
    history: Any
    """With `max_rows`, how to compute the other chunks; for a `.grad`, its unfinished sum."""
    was_read: bool
    """Whether anything has been computed from the rows."""
    @property
    def spec(self) -> Any: ...
    @property
    def origin(self) -> Any: ...
    @property
    def number(self) -> int:
        """The same on all workers."""
    def shares(self) -> list[Any]: ...
    def adopt(self, share: object) -> None: ...

@final
class Table:
    """The plans of one function, by signature; or one handler for all its calls."""

    def __new__(cls, handler: Callable[..., Any] | None, ignores_numbers: bool) -> Self: ...
    @property
    def handler(self) -> Callable[..., Any] | None: ...

@final
class Plan:
    def __new__(
        cls,
        recipe: object,
        call: Callable[..., Any],
        prepare: Sequence[Callable[[Any], Any] | None],
        settings: tuple[Any, ...] | None,
        digest: int,
    ) -> Self:
        """`recipe` is asked to `fit` new results and told when `call` has `failed`. `prepare` has,
        for each operand, what makes it ready, or None for its rows or its stand-in. `settings`
        replace all arguments but the first. `digest` goes into the trail; a view's is 0."""

@type_check_only
class _Front(Protocol):
    share: type
    tensor: type
    parameter: type
    device: type
    generator: type
    constants: tuple[type, ...]
    """The types whose values are told apart by their address."""
    strided: object
    make_wrapper: Callable[..., Any]
    guard_memory: Callable[[Any], None]
    is_grad_enabled: Callable[[], bool]
    is_transforming: Callable[[], bool]
    is_autocasting: Callable[[], bool]
    has_modes: Callable[[], bool]
    """Whether a `TorchFunctionMode` would see a call."""
    bind: Callable[[Any, Any], Any]
    # The descriptors of a share's slots, and of a tensor's properties.
    cell: object
    spec: object
    rows: object
    plain: object
    version: object
    requires_grad: object
    layout: object
    shape: object
    dtype: object
    is_cpu: object
    stride: Callable[[Any], tuple[int, ...]]
    compiler: Callable[[], object]
    """Gives None unless dynamo is at work."""
    current_frame: Callable[[], object]
    module_call: object
    """The code of `Module.__call__`."""
    # The names of a module's attributes.
    call_plainly: str
    parameters: str
    backward_hooks: str
    overrides: Sequence[str]
    """Those that are absent or empty unless something hooks into the module."""
    global_hooks: Sequence[Mapping[int, object]]
    alone: list[None]
    """Not empty while this worker runs without the others."""
    table_for: Callable[[Any], Table]
    plan: Callable[..., Any]
    """Gives a `Plan`, or a function, for (function, args, kwargs)."""
    stand_in: Callable[[Any], Any]
    most_plans: int
    """Beyond so many, it forgets them all."""

@final
class Dispatcher:
    def __new__(cls) -> Self: ...
    @property
    def tables(self) -> dict[Any, Table]: ...
    @property
    def stand_ins(self) -> dict[int, tuple[Any, int, Any]]:
        """By a tensor's address: the tensor, its version, and its stand-in."""
    @property
    def trail(self) -> int:
        """A digest of the calls that have been made on rows."""
    @property
    def cells_made(self) -> int: ...
    def connect(self, front: _Front) -> None: ...
    def call(
        self, func: Any, _types: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any: ...
    def run(self, plan: Plan, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def table(self, func: Any) -> Table: ...
    def used(self, tensor: Any) -> Any: ...
    def cell(self, rows: Any, spec: Any, origin: Any) -> Cell: ...
    def share(self, kind: type, cell: Cell, spec: Any, rows: Any) -> Any: ...
    def cut_cells(self) -> list[Cell]: ...
    def mark(self, digest: int) -> None: ...
    def forget_plans(self) -> None: ...
    def belong_here(self, belongs: bool) -> None: ...
    def is_here(self) -> bool: ...
    def observe(self, observer: Callable[..., None] | None) -> None: ...
    def account(self) -> float: ...
    def set_context(self, context: int, is_steady: bool) -> None: ...
    def restart(self, cells_made: int) -> None: ...

@final
class Method:
    def __new__(cls, dispatcher: Dispatcher, name: str, stock: object, func: object) -> Self:
        """For `Tensor`'s method `name`, while it is `stock`, which hands `func` to a share."""
    @property
    def __name__(self) -> str: ...
    def __get__(self, share: object, kind: type | None = None, /) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

@type_check_only
class _Shortcut(Protocol):
    @property
    def kind(self) -> type: ...
    @property
    def func(self) -> Callable[..., Any]: ...
    @property
    def arguments(self) -> Sequence[str]:
        """The layer's attributes that follow the input."""
    @property
    def settings(self) -> Sequence[tuple[str, object]]:
        """The values that other attributes must have."""
    @property
    def stock(self) -> Sequence[tuple[Mapping[str, object], str, object]]:
        """Namespaces, each with a name and what that must still stand for."""

@disjoint_base
class Gate:
    """Calls a module plainly, or by its shortcut, if its first `inputs` arguments are cut already.

    With None for `inputs` it never does. Other calls go to its subclass's `enter` or
    `enter_compiled`, with (module, args, kwargs), and errors to its `failed`.
    """

    def __new__(
        cls, dispatcher: Dispatcher, module: object, inputs: int | None, shortcut: _Shortcut | None
    ) -> Self: ...
    @property
    def module(self) -> Callable[[], Any]:
        """Weak, since the module holds its gate and its memory must not wait for the GC."""
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
