import gc
import signal

import pytest


def pytest_configure():
    """Under `nohup` or `&` the tests' runs would ignore these too; a handler is not inherited."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_finish():
    """All that the tests import would slow each collection, and each search by `abreast.resume`."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def runs_apart(tmp_path_factory):
    """Keeps the tests' runs from pushing the user's own out of their folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABREAST_RUNS_DIR", str(tmp_path_factory.mktemp("runs")))
        yield
