"""Has the lead load a DataLoader's batches for all, as `abreast.loader` would."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from abreast import _models
from abreast._compat import patched
from abreast._compat.loaders import is_intercepted
from abreast._effects.actor import ledger
from abreast._runtime.place import place

_given_up: WeakSet[DataLoader[Any]] = WeakSet()


def install() -> None:
    patched.LOADER_PASS.around(_begin)


def _begin(plain: Any, loader: DataLoader[Any]) -> Iterator[Any]:
    # A script that knows its rank may load other data on each worker.
    is_wanted = _models.finding.is_on_for_loaders and ledger.is_in_step() and not place().is_known
    if not is_wanted or is_intercepted(loader) or loader in _given_up or _is_in_memory(loader):
        return plain(loader)
    from abreast._engine import join_reachable
    from abreast._loader.lead import LoadedByLead

    join_reachable(loader)
    return LoadedByLead(loader, partial(plain, loader), partial(_given_up.add, loader)).begin()


def _is_in_memory(loader: DataLoader[Any]) -> bool:
    """Whether its batches take less time to make than to hand over."""
    dataset: Any = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return not loader.num_workers and type(dataset) in (TensorDataset, Tensor, list, tuple, range)
