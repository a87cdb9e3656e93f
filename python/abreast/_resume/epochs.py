"""What `run.epochs` returns: an iterator that knows when a loop over it is left by `break`."""

from collections.abc import Iterator

from abreast._compat.cpython import frame_at
from abreast._resume import source
from abreast._resume.loop import Loop


class Epochs:
    def __init__(self, loop: Loop, count: int) -> None:
        self._loop, self._epochs = loop, loop.epochs(count)

    def __next__(self) -> int:
        return next(self._epochs)

    def __iter__(self) -> Iterator[int]:
        # Only the loop holds this generator, so it is closed even if a progress bar holds `self`.
        owner = source.identity(source.loop_frame(frame_at(1)))
        self._loop.expect_loop(may_leave=source.may_leave_loop(source.loop_frame(frame_at(1))))
        while (epoch := next(self._epochs, None)) is not None:
            try:
                yield epoch
            except GeneratorExit:
                frame = source.loop_frame(frame_at())
                if source.identity(frame) == owner and source.is_leaving_loop(frame):
                    self._loop.leave()
                self._loop.pause()
                raise

    def close(self) -> None:
        self._loop.pause()
