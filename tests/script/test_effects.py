import json
import sys
from types import SimpleNamespace

import abreast
import effect_cases
import pytest
from launch import on_workers, run, write

WANDB = """
    import os

    def init(project=None, mode=None):
        return mode or os.environ.get("WANDB_MODE", "online")
"""


@pytest.fixture(scope="module", params=[2, 3])
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("effects")
    (folder / "stand-ins").mkdir()
    write(folder / "stand-ins", WANDB, "wandb.py")
    done = on_workers(
        request.param, effect_cases.__file__, cwd=folder, env={"WANDB_MODE": "online"}
    )
    findings = [(folder / f"findings-{rank}.json").read_text() for rank in range(request.param)]
    return SimpleNamespace(findings=[*map(json.loads, findings)], stderr=done.stderr, folder=folder)


@pytest.mark.parametrize("name", [case.__name__ for case in effect_cases.CASES])
def test_on_every_worker(launched, name):
    for rank, findings in enumerate(launched.findings):
        if findings[name] != "passed":
            pytest.fail(f"worker {rank}: {findings[name]}", pytrace=False)


def test_a_path_that_all_workers_write_draws_no_warning(launched):
    assert "everyone.txt" not in launched.stderr
    assert (launched.folder / "everyone.txt").read_text() == "each worker writes this"


def test_once_is_a_plain_call_in_a_plain_script():
    marker = object()
    assert abreast.once(lambda value: value, value=marker) is marker


def test_installing_imports_no_torch():
    code = "import sys, abreast._effects as e; e.install(); print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code).stdout == "False\n"
