"""Every patch fits this torch and this Python, and one that doesn't fit says so."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import abreast
import pytest
from abreast._compat import patched
from abreast._compat.checks import UnknownVersion, expect_members, relied_on
from abreast._compat.patches import Patch

PATCHES = [patch for purpose in patched.PURPOSES for patch in purpose.patches]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: f"{patch.owner}:{patch.names[:20]}")
def test_a_patch_fits_what_is_installed(patch):
    module = patch.owner.partition(":")[0]
    if patch.is_optional and not find_spec(module.partition(".")[0]):
        pytest.skip("its library is not installed")
    import_module(module)
    patch.check()


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("library")
    module.__file__ = "/lib/site-packages/library.py"
    exec("def save(path, value): return 'plain'", vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


@pytest.mark.parametrize(
    ("names", "takes", "cause"),
    [("save load", "", "has no `load`"), ("save", "value path", r"takes \(path, value\)")],
)
def test_a_patch_that_does_not_fit_changes_nothing_and_says_why(library, names, takes, cause):
    with pytest.raises(UnknownVersion, match=rf"cannot work with .*Python 3.*\n.*{cause}.*\nhint"):
        Patch("library", names, takes).around(lambda *_: "patched")
    with pytest.warns(UserWarning, match=f"this version of library.*{cause}"):
        Patch("library", names, takes, is_optional=True).around(lambda *_: "patched")
    assert library.save(1, 2) == "plain"


def test_a_patch_that_fits_is_given_the_plain_function(library):
    Patch("library", "save", "path ...").around(lambda plain, *args: f"not {plain(*args)}")
    assert library.save(1, 2) == "not plain"


def test_a_private_name_that_has_gone_is_named():
    class Iterator:
        def __init__(self):
            self._tasks = {}

    expect_members(Iterator, "_tasks")
    with pytest.raises(UnknownVersion, match="has no `_queue`"):
        expect_members(Iterator, "_tasks _queue")
    with pytest.raises(UnknownVersion, match="_no_such_name"), relied_on():
        from os import _no_such_name  # noqa: F401


def test_the_names_in_released_pickles_still_import():
    assert callable(import_module("abreast._loader.front")._wrap)
    for name in ("AbreastError", "CheckpointError", "OutOfStep", "WorkerLost"):
        assert getattr(import_module("abreast._errors"), name) is getattr(abreast, name)
