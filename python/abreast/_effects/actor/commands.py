"""A command is run by one worker, and all get its output and its exit code."""

import io
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from abreast._compat import patched
from abreast._compat.cpython import has_child, make_childless
from abreast._effects.actor import ledger
from abreast._runtime.place import place

_STREAMS = "stdin", "stdout", "stderr"


def prepare() -> None:
    for patch in patched.COMMANDS:
        patch.around(_to_its_end)
    patched.CHILD_START.around(_start)
    patched.CHILD_CALLS.around(_ask_child)


def _job(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    job = [args[0] if args else kwargs.get("args"), str(kwargs.get("cwd"))]
    if ledger.is_in_step() and place().is_known:
        variables = (kwargs.get("env") or {}).items()
        job += [
            kwargs.get("input"),
            [pair for pair in variables if os.environ.get(pair[0]) != pair[1]],
        ]
    return repr(job)


def _to_its_end(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    return ledger.act(ledger.here(), _job(args, kwargs), lambda: plain(*args, **kwargs))


def _start(plain: Any, child: Any, /, *args: Any, **kwargs: Any) -> None:
    if (site := ledger.here()) is None:
        return plain(child, *args, **kwargs)

    def start() -> dict[str, Any]:
        plain(child, *args, **kwargs)
        streams = {name: getattr(child, name) for name in _STREAMS}
        is_text = {name: isinstance(s, io.TextIOBase) for name, s in streams.items() if s}
        return {"pid": child.pid, "args": child.args, "text_mode": child.text_mode, "": is_text}

    done = ledger.meet(site, _job(args, kwargs), start)
    assert done
    facts = dict(done.result())
    is_text, child.abreast_actor = facts.pop(""), done.actor
    if not done.is_own:
        make_childless(child, **facts, **dict.fromkeys(_STREAMS))
    for name, has_text in is_text.items():
        stream = getattr(child, name) or Path(os.devnull).open("r+" if has_text else "r+b")  # noqa: SIM115
        setattr(child, name, _Pipe(stream, done.actor))


def _ask(actor: int, name: str, call: Any) -> ledger.Done | None:
    site = ledger.here()
    return None if site is None else ledger.meet(hash((site, name)), 0, call, actor)


def _ask_child(plain: Any, child: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(child, "abreast_actor"):
        return plain(child, *args, **kwargs)

    def ask() -> tuple[Any, int | None]:
        return plain(child, *args, **kwargs), child.returncode

    if done := _ask(child.abreast_actor, plain.__name__, ask):
        answer, child.returncode = done.result()
        return answer
    if has_child(child):
        return plain(child, *args, **kwargs)
    # In another thread. The process is not this worker's, and there is nothing to wait for.
    return (None, None) if plain.__name__ == "communicate" else child.returncode or 0


class _Pipe:
    """One of a child's streams. Only the actor has the real one."""

    def __init__(self, stream: Any, actor: int) -> None:
        self._stream, self._actor = stream, actor

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._stream, name)
        return partial(self._call, member) if callable(member) and name != "fileno" else member

    def _call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        done = _ask(self._actor, method.__name__, lambda: method(*args, **kwargs))
        return done.result() if done else method(*args, **kwargs)

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")
        data = self.read(len(room))
        room[: len(data)] = data
        return len(data)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._call(self._stream.__next__)

    def __enter__(self) -> "_Pipe":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
