"""MLflow: its tracking service is called once, be that a folder, a database or a server."""

from typing import Any

from abreast._compat import patched
from abreast._effects.actor import ledger
from abreast._runtime.place import place


def prepare() -> None:
    patched.MLFLOW.around(_call)


def _call(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    job = repr((args[1:], kwargs)) if place().is_known and "log" in plain.__name__ else 0
    return ledger.act(ledger.here(), job, lambda: plain(*args, **kwargs))
