"""The workers of a run as far as checkpoints go: one of them writes, and all share its fate."""

from collections.abc import Callable

from abreast._errors import CheckpointError
from abreast._runtime.place import is_alone, rank, workers
from abreast._transport import connect


class Team:
    @property
    def has_others(self) -> bool:
        return workers() > 1 and not is_alone()

    @property
    def leads(self) -> bool:
        return rank() == 0

    def is_among_first(self, count: int) -> bool:
        return rank() < count

    def exchange(self, message: bytes, tag: str) -> list[bytes]:
        return connect().exchange(message, tag) if self.has_others else [message]

    def together(self, action: Callable[[], str | None], tag: str) -> list[str]:
        """Runs `action` on each worker and returns their answers. If one fails, all do."""
        try:
            answer = "+" + (action() or "")
        except CheckpointError as error:
            self.exchange(_encode(f"-{error}"), tag)
            raise
        answers = [_decode(each) for each in self.exchange(_encode(answer), tag)]
        for each in answers:
            if each.startswith("-"):
                raise CheckpointError(each[1:])
        return [each[1:] for each in answers]


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
