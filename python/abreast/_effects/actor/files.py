"""Files are written by one worker, and read back by all.

Opening one for writing is a meeting. The others get a private file in its place, so their writes
need no meeting and go nowhere. Closing it waits for the writer. While it is open, the writer also
makes every read of it, for all.
"""

import fcntl
import io
import os
import stat
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import ref

from abreast._compat import patched
from abreast._effects.actor import callers, ledger, paths
from abreast._runtime.place import alone, place, rank

# A larger file that is to be read as well as written is opened by every worker.
_MOST_COPIED_BYTES = 256 << 20
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT

Inode = tuple[int, int]


class _Written(NamedTuple):
    """A descriptor that stands for a file which one worker writes."""

    inode: Inode
    actor: int
    own_inode: Inode
    is_sink: bool
    appends_to: tuple[str, int] | None
    """The path and its size at first, if this worker may have lines of its own to add."""


_written: dict[int, _Written] = {}
_open_now: Counter[Inode] = Counter()
_mapped: set[Inode] = set()
"""Such a file may be written after it is closed."""


def prepare() -> None:
    patched.OPEN_DESCRIPTOR.around(_open_descriptor)
    patched.CLOSE_DESCRIPTOR.around(_close_descriptor)
    patched.STAT.around(_stat)
    patched.OPEN.around(_open)


def _inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def _open(plain: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    has_opener = kwargs.get("opener") is not None or len(args) > 5
    may_meet = _open_now or _mapped or (isinstance(mode, str) and mode.strip("rbt"))
    if may_meet and not (has_opener or isinstance(file, int)) and ledger.is_in_step():
        kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    opened = plain(file, mode, *args, **kwargs)
    if _written and ledger.is_in_step():
        _adopt(getattr(getattr(opened, "buffer", opened), "raw", opened))
    return opened


def _adopt(raw: Any) -> None:
    descriptor = raw.fileno()
    inode, actor = _inode(os.fstat(descriptor)), 0
    if (written := _written.get(descriptor)) and written.own_inode == inode:
        inode, actor = written.inode, written.actor
        if raw.closefd:
            raw.close = partial(_close_file, ref(raw), descriptor)
        if written.is_sink:
            raw.write = partial(_skip, descriptor)
    elif inode not in _open_now or raw.writable():
        return
    if raw.readable():
        raw.readall = partial(_read, inode, actor, descriptor)
        raw.readinto = partial(_read_into, raw.readall)


def _read(inode: Inode, actor: int, descriptor: int, count: int = -1) -> bytes:
    def read() -> tuple[bytes, int]:
        with io.FileIO(descriptor, closefd=False) as file:
            return file.read(count), file.tell()

    is_shared = inode in _open_now and (site := ledger.here()) is not None
    done = ledger.meet(hash((inode, site)), 0, read, actor, gathers=False) if is_shared else None
    data, position = done.result() if done else read()
    os.lseek(descriptor, position, os.SEEK_SET)
    return data


def _read_into(read: Any, buffer: Any) -> int:
    room = memoryview(buffer).cast("B")
    data = read(len(room))
    room[: len(data)] = data
    return len(data)


def _skip(descriptor: int, data: Any) -> int:
    """Moves on as writing would, and takes no space."""
    count = memoryview(data).nbytes
    if (end := os.lseek(descriptor, count, os.SEEK_CUR)) > os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, end)
    return count


def _open_descriptor(plain: Any, path: Any, flags: int, mode: int = 0o777, **options: Any) -> int:
    def open_it() -> int:
        return plain(path, flags, mode, **options)

    if not flags & _WRITES:
        return _for_reading(open_it()) if _open_now or _mapped else open_it()
    if options.get("dir_fd") is not None or (site := ledger.here()) is None:
        return open_it()
    if flags & os.O_DIRECTORY and place().is_known:
        return open_it()  # A temporary file, which has no name.
    if callers.is_left_alone(name := paths.absolute(path)):
        return open_it()

    own: list[int] = []

    def open_for_all() -> tuple[Inode, int, bytes | None]:
        own.append(open_it())
        status = os.fstat(own[0])
        return _inode(status), status.st_size, _contents(own[0]) if flags & os.O_RDWR else b""

    done = ledger.meet(site, (name, flags), open_for_all)
    assert done
    inode, size, contents = done.result()
    if not own and (contents is None or rank() == 0):
        # The lead has come too late, and may yet write what no other worker does.
        return plain(path, flags & ~(os.O_EXCL | os.O_TRUNC), mode)
    descriptor = own[0] if own else _private_file(contents, size, flags)
    appends_to = (name, size) if flags & os.O_APPEND and place().is_known and not own else None
    is_sink = not (own or flags & os.O_RDWR or appends_to)
    own_inode = _inode(os.fstat(descriptor))
    _written[descriptor] = _Written(inode, done.actor, own_inode, is_sink, appends_to)
    _open_now[inode] += 1
    return descriptor


def _contents(descriptor: int) -> bytes | None:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_COPIED_BYTES:
        return None
    return os.pread(descriptor, status.st_size, 0)


def _private_file(contents: bytes, size: int = 0, flags: int = 0) -> int:
    with alone(), tempfile.TemporaryFile() as file:
        file.write(contents)
        file.truncate(max(size, len(contents)))
        file.seek(0)
        fcntl.fcntl(file, fcntl.F_SETFL, flags & os.O_APPEND)
        return os.dup(file.fileno())


def note_mapping(descriptor: int) -> None:
    if written := _written.get(descriptor):
        _mapped.add(written.inode)


def _for_reading(descriptor: int) -> int:
    """Waits for the lead's writes so far, which the reader may look for by a mapping."""
    inode = _inode(os.fstat(descriptor))
    if (inode in _open_now or inode in _mapped) and (site := ledger.here()) is not None:
        ledger.meet(site, inode, lambda: None, actor=0, gathers=False)
    return descriptor


def _stat(plain: Any, /, *args: Any, **kwargs: Any) -> os.stat_result:
    status = plain(*args, **kwargs)
    if not _open_now or (inode := _inode(status)) not in _open_now:
        return status
    return ledger.act(ledger.here(), inode, lambda: plain(*args, **kwargs))


def _close_file(pointer: "ref[io.FileIO]", descriptor: int) -> None:
    if (raw := pointer()) is None:
        os.close(descriptor)  # The garbage collector has found it in a cycle.
    elif not raw.closed:
        _close_descriptor(lambda _: io.FileIO.close(raw), descriptor)


def _close_descriptor(plain: Any, descriptor: int, /) -> None:
    if (written := _written.pop(descriptor, None)) is None:
        return plain(descriptor)
    _open_now[written.inode] -= 1
    if not _open_now[written.inode]:
        del _open_now[written.inode]
    # It may have been closed out of our sight, and its number used again.
    is_the_same = written.own_inode == _inode(os.fstat(descriptor))
    own = _contents(descriptor) if written.appends_to and is_the_same else None
    plain(descriptor)
    if is_the_same and not sys.is_finalizing() and ledger.is_in_step():
        ledger.meet(hash(written.inode), 0, lambda: None, written.actor, gathers=False)
    if own and written.appends_to:
        _add_own_lines(own, *written.appends_to)


def _add_own_lines(contents: bytes, path: str, start: int) -> None:
    """Workers that know their ranks may each append their results to one file."""
    with alone(), suppress(FileNotFoundError), Path(path).open("r+b") as file:
        file.seek(start)
        there = set(file)
        own = [line for line in contents[start:].splitlines(keepends=True) if line not in there]
        with Path(path).open("ab") as end:
            end.write(b"".join(own))
