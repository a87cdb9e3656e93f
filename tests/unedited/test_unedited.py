"""A script that knows nothing of abreast leaves and learns what it does under `python`."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import launch
import pytest
import sameness

HERE = Path(__file__).parent
CASES = [f"case_{name}" for name in sameness.case_names(HERE / "habits.py")]


def observe(run, folder):
    done = run(HERE / "habits.py", cwd=folder)
    files = [p for p in folder.rglob("*") if p.is_file() and p.parent.name != "board"]
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    return SimpleNamespace(found=json.loads(done.stdout), sizes=sizes, said=done.stderr)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return observe(launch.plain, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.slow)])
def ours(request, tmp_path_factory):
    run = lambda script, cwd: launch.on_workers(request.param, script, cwd=cwd)  # noqa: E731
    return observe(run, tmp_path_factory.mktemp("ours"))


@pytest.mark.parametrize("case", CASES)
def test_every_worker_finds_what_the_plain_script_does(plain, ours, case):
    (want,) = plain.found[case]
    for found in (want, *ours.found[case]):
        assert "Traceback" not in str(found), found
        assert found == want


def test_the_same_files_are_left(plain, ours):
    assert ours.sizes == plain.sizes


def test_only_what_is_not_covered_is_warned_about_by_line(ours):
    (warning,) = [line for line in ours.said.splitlines() if "warning" in line]
    assert re.search(r"several workers write '.*threads.txt' at habits.py:\d+", warning)


@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_script_that_knows_its_rank_keeps_its_own_ways(workers, tmp_path):
    said = launch.on_workers(workers, HERE / "aware.py", cwd=tmp_path).stderr
    assert "not all workers make that call" in said


def test_an_explicit_run_finds_nothing_and_says_so(tmp_path):
    script = """
        import torch
        with open("marks", "a") as marks:
            marks.write(".")
        model = torch.nn.Linear(4, 4)
        for _ in range(20):
            model(torch.ones(6, 4)).sum().backward()
    """
    done = launch.on_workers(2, launch.write(tmp_path, script), flags=["--explicit"], cwd=tmp_path)
    assert (tmp_path / "marks").read_text() == ".."
    assert re.search(r"several workers write '.*marks' at script.py:2", done.stderr)
    assert "every worker did all the work" in done.stderr


def test_a_worker_that_strays_from_the_lead_is_warned_about(tmp_path):
    script = launch.write(tmp_path, "import os, random; os.mkdir(str(random.Random().random()))")
    said = launch.on_workers(2, script, cwd=tmp_path).stderr
    assert "worker 1 acts without the lead at script.py:1" in said


KILLED = """
    import os, signal, sys
    from pathlib import Path

    def die(when):
        from abreast._runtime.place import alone, rank
        with alone():
            if sys.argv[1:] == [when, str(rank())] and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    class Slow:
        def __fspath__(self):
            from abreast._runtime.place import is_alone
            if is_alone():
                die("acting")
            return "final"

    assert not Path("final").exists() or Path("final").read_text() == "first second"
    for _ in range(2):
        with open("incoming", "w") as file:
            file.write("first")
            file.flush()
            die("writing")
            file.write(" second")
        os.replace("incoming", Slow())
"""


@pytest.mark.parametrize("moment", ["writing 0", "writing 2", "acting 0"])
def test_a_worker_that_dies_in_a_file_operation_leaves_no_half_written_file(moment, tmp_path):
    script, flags = launch.write(tmp_path, KILLED), ["--restarts", 1]
    launch.on_workers(3, script, *moment.split(), flags=flags, cwd=tmp_path, timeout=60)
    assert (tmp_path / "died").exists() and not (tmp_path / "incoming").exists()
    assert (tmp_path / "final").read_text() == "first second"
