"""Turns a value into bytes for another worker, on whose own GPU its tensors then land.

Under another launcher each rank sees all of its machine's cards, and the sender's `cuda:0` is the
receiver's `cuda:3`. Any other card was chosen by the script, and is kept. `torch.save` does the
work, as it keeps tensors that share memory as they are, which pickle does not.
"""

import io
import pickle
from types import SimpleNamespace
from typing import Any


def dumps(value: Any) -> bytes:
    import torch

    card = _own_card() if torch.cuda.is_initialized() else None

    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            is_own_card = type(thing) is torch.device and thing == card
            return (_own_card, ()) if is_own_card else NotImplemented

    buffer = io.BytesIO()
    module: Any = SimpleNamespace(__name__=__name__, Pickler=Pickler)
    torch.save(value, buffer, module, pickle.HIGHEST_PROTOCOL)
    return f"{card or ''}\n".encode() + buffer.getbuffer()


def loads(message: bytes) -> Any:
    import torch

    card, _, saved = message.partition(b"\n")
    moves = {card.decode(): str(_own_card())} if card else None
    return torch.load(io.BytesIO(saved), moves, weights_only=False, mmap=False)


def _own_card() -> Any:
    import torch

    return torch.device("cuda", torch.cuda.current_device())
