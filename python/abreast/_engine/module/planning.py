"""`-n auto` and `--plan`: measures the first rounds, and then sheds workers or shifts their shares.

The decisions are the Rust planner's. They take effect at the entry of a call, where all workers
are at the same point and no sum is under way.
"""

import gc
import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import nn

from abreast import _transport
from abreast._compat.loaders import stop_if_loading
from abreast._engine import meter, peers
from abreast._engine.grads import owned
from abreast._engine.grads.crossings import open_crossings
from abreast._engine.guards.agreement import Agreement
from abreast._engine.module.call import Model
from abreast._engine.tensor import escape
from abreast._engine.tensor.layout import forget_specs
from abreast._engine.world import dispatcher, world
from abreast._native import planner
from abreast._runtime import place, record
from abreast._runtime.board import Activity, showing
from abreast._runtime.report import note

Decision = tuple[list[int], str]

# A weight's gradient, and the two moments that Adam keeps.
_COPIES_TO_TRAIN = 3


class Planning:
    def __init__(self, pinned: str | None, on_shedding: Callable[[], None]) -> None:
        self.workers, self.on_shedding = place.workers(), on_shedding
        self.calls = 0
        self.pinned = dict(planner.read_plan(pinned)) if pinned else None
        self.changes: list[tuple[int, list[int]]] = []
        self.due: Decision | None = None
        self.on_gpu = place.place().device == "cuda"
        gained = None if self.on_gpu else _threads_for(1) / torch.get_num_threads()
        self.planner = planner.Planner(self.workers, gained)
        self.met: WeakKeyDictionary[Agreement, set[bool]] = WeakKeyDictionary()
        """For each model, whether it has been called with gradients, and without."""
        self.last_round_trained = False
        self.is_warm = False

    def at_call(self, model: Model) -> None:
        """A collective while a round is being measured, or a decision is due."""
        self.calls += 1
        if place.workers() == 1:
            return
        if self.pinned is not None:
            if speeds := self.pinned.get(self.calls):
                self.due = speeds, "`--plan` says so"
        elif self.due is None:
            self.due = self._measure(model)
        if self.due:
            meter.use(None)
            if len(self.due[0]) == place.workers() or not _has_open_graphs():
                decision, self.due = self.due, None
                self._apply(*decision)

    def _measure(self, model: Model) -> Decision | None:
        modes, has_gradients = self.met.setdefault(model.agreement, set()), torch.is_grad_enabled()
        is_new = has_gradients not in modes
        modes.add(has_gradients)
        if world.has_chunks:
            return (list(world.speeds), "`max_rows` asks to spare memory") if is_new else None
        if is_new and self.planner.begin(has_gradients):
            meter.use(meter.Meter(self.on_gpu))
            self.last_round_trained = self.is_warm = False
            return self._check_host(model.root() if has_gradients else None)
        if (measured := meter.current) is None or not self._ends_round(measured):
            return None

        mine = pickle.dumps(self._report(measured))
        reports = [pickle.loads(report) for report in peers.exchange(mine, "timing a step")]
        decision = self.planner.observe(reports)
        if self.planner.wants_rehearsal:
            decision = self._check_host(None) or self.planner.rehearsed(self._rehearse(measured))
        if not self.is_warm or measured.saw_backward != self.last_round_trained:
            measured.forget()  # The planner leaves out the first round of each kind.
        self.last_round_trained, self.is_warm = measured.saw_backward, True
        measured.restart()
        return decision

    def _ends_round(self, measured: meter.Meter) -> bool:
        if measured.rounds.begins_with(is_call=True):
            return True
        # While a script only predicts, each call is one.
        return not (self.last_round_trained or (measured.saw_split and torch.is_grad_enabled()))

    def _report(self, measured: meter.Meter) -> tuple[Any, ...]:
        wall, memory = measured.now() - measured.began, None
        if self.on_gpu:
            kept = torch.cuda.memory_allocated()
            room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - kept
            memory = max(room - world.bytes_elsewhere, 0), torch.cuda.max_memory_allocated() - kept
        compiled = measured.in_model if measured.saw_compiled else 0.0
        by_rows = compiled + measured.updating
        parts = measured.in_model - compiled, by_rows, measured.loading, measured.exchange
        return measured.saw_backward, wall, *parts, memory

    def _check_host(self, to_train: nn.Module | None) -> Decision | None:
        weights = to_train.parameters() if to_train is not None else ()
        needed = sum(w.nbytes for w in weights if w.requires_grad and not nn.parameter.is_lazy(w))
        available = _from_the_lead(planner.available_memory, "looking at the host's memory")
        if available is None:
            return None
        return self.planner.check_host(available, _COPIES_TO_TRAIN * needed)

    def _rehearse(self, measured: meter.Meter) -> float | None:
        def rehearse() -> float | None:
            growth = measured.rehearse(_with_all_threads)
            # On a busy machine threads wait for one another, which says nothing about the batch.
            has_more = torch.get_num_threads() != _threads_for(1)
            is_starved = growth and growth > place.workers() and has_more
            return measured.rehearse(nullcontext) if is_starved else growth

        with showing(Activity.ALONE):
            growth: float | None = _from_the_lead(rehearse, "timing the whole batch on one worker")
        return growth

    def _apply(self, speeds: list[int], why: str) -> None:
        is_change = tuple(speeds) != world.speeds
        if is_change:
            self.changes.append((self.calls, speeds))
        what = planner.describe(self.workers, speeds)
        if self.pinned is None:
            why += f"; `--plan {planner.write_plan(self.workers, self.changes)}` repeats this"
        note(f"{what}: {why}", key=(Planning, len(self.changes)))
        record.decision(len(speeds), why)
        if len(speeds) < place.workers():
            self._shed(len(speeds))
        world.speeds = tuple(speeds)

    def _shed(self, kept: int) -> None:
        escape.join_held()
        owned.claims.clear()
        for hook in before_shedding:
            hook(kept)
        _transport.connect().keep(kept, "shedding workers")
        if world.rank >= kept:
            _leave()
        _set_threads(_threads_for(kept))
        place.go_on_with(kept)
        forget_specs()
        dispatcher.forget_plans()
        if kept == 1:
            self.on_shedding()


current: Planning | None = None
before_shedding: set[Callable[[int], None]] = set()
"""Each is told how many workers will stay, while all are still there."""


def start(on_shedding: Callable[[], None]) -> None:
    global current
    pinned = os.environ.pop("ABREAST_PINNED_PLAN", None)
    is_auto = os.environ.get("ABREAST_AUTO") == "1"
    # Another launcher would take a worker that leaves for one that has failed.
    can_shed = place.workers() > 1 and place.place().job is None
    current = Planning(pinned, on_shedding) if can_shed and (pinned or is_auto) else None


def _has_open_graphs() -> bool:
    """Rows that wait for a backward can't be joined, so their workers must stay."""
    dispatcher.stand_ins.clear()
    return any(peers.exchange(b"!" if open_crossings else b"", "getting ready to shed workers"))


def _from_the_lead(find: Callable[[], Any], tag: str) -> Any:
    return pickle.loads(peers.exchange(pickle.dumps(find() if world.rank == 0 else None), tag)[0])


def _threads_for(workers: int) -> int:
    """The threads that each of so many would have been given, unless the script chose its own."""
    given, alone = map(int, os.environ.get("ABREAST_THREADS", "0 0").split())
    is_ours = given != alone and torch.get_num_threads() == max(given, alone // place.workers())
    return max(given, alone // workers) if is_ours else torch.get_num_threads()


def _set_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


@contextmanager
def _with_all_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    _set_threads(_threads_for(1))
    try:
        yield
    finally:
        _set_threads(threads)


def _leave() -> NoReturn:
    """Ends a follower here. The rest of the script, and its exit handlers, are the lead's."""
    for thing in gc.get_objects():
        stop_if_loading(thing)
    for child in multiprocessing.active_children():
        child.terminate()
    os._exit(0)
