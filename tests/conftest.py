import signal

import pytest


def pytest_configure():
    """Under `nohup` or `&` the tests' runs would ignore these too; a handler is not inherited."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def runs_apart(tmp_path_factory):
    """Keeps the tests' runs from pushing the user's own out of their folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABREAST_RUNS_DIR", str(tmp_path_factory.mktemp("runs")))
        yield
