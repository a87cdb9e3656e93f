"""`abreast.loader`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from abreast._cluster import enlist
from abreast._loader.front import Front, front_for
from abreast._loader.lead import LoadedByLead
from abreast._loader.spread import Spread, why_not_spread
from abreast._models import finding
from abreast._runtime.place import workers
from abreast._runtime.report import note, script_line

Loader = TypeVar("Loader", bound=Iterable[Any])


def loader(loader: Loader, *, spread: bool = False) -> Loader:
    """Returns `loader` in a form that loads each batch once a machine, not once a worker.

    The lead runs the loader as it is, and every worker gets the whole batch: order, collation and
    augmentation are those of the plain script. With one worker, nothing changes.

    With `spread=True` each worker loads a part of every batch, which is faster where loading is
    what limits a run. Each sample then has its own seed: augmentation is the same for any number
    of workers, plain `python` included, but is not what the loader alone would draw.
    """
    if not isinstance(loader, Iterable):
        raise TypeError(
            f"abreast.loader needs a DataLoader, but got {type(loader).__name__}; "
            "write `abreast.loader(DataLoader(dataset, ...))`"
        )
    enlist()
    finding.is_on_for_loaders = False
    if isinstance(loader, Front):
        if not spread or isinstance(loader._abreast_loading, Spread):
            return loader
        loader = loader._abreast_original
    if spread:
        if (reason := why_not_spread(loader)) is None:
            spreading = Spread(cast("DataLoader[Any]", loader))
            return cast(Loader, front_for(loader, spreading))
        note(f"`spread=True` has no effect at {script_line()}: {reason}")
    # A list is loaded already, and an iterator can be advanced past any front.
    if workers() == 1 or isinstance(loader, Sequence | Iterator):
        return loader
    return cast(Loader, front_for(loader, LoadedByLead(loader)))
