import gc

import pytest
from abreast import _resume


@pytest.fixture(autouse=True)
def finish_run():
    """Ends the run that a test has started in this process, as the end of a script would."""
    yield
    _resume.finish()


@pytest.fixture(autouse=True)
def small_heap():
    """A resume searches the heap, and what was there before the test only makes that slow."""
    gc.freeze()
    yield
    gc.unfreeze()
