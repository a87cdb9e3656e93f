"""A script sees under `abreast run` what it sees under `python`, and all workers see the same."""

import os
import py_compile
import re
import subprocess
import sys
import zipapp

import pytest
from launch import ABREAST

VIEW = """
import atexit, multiprocessing, pickle, sys
class Mine: pass
def double(x): return 2 * x
if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
    print(type(__loader__).__name__, type(__builtins__).__name__)
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine())))))
    if "spawn" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(double, [1, 2]))
"""


@pytest.mark.parametrize(
    "words",
    [
        ["./pkg/view.py", "spawn", "-n", "5", "--help", "--", "two words", ""],
        ["link.py"],
        ["-m", "pkg.view", "spawn", "-m"],
        ["-m", "pkg"],
        ["pkg"],
        ["app.pyz"],
        ["view.pyc"],
    ],
    ids=" ".join,
)
def test_a_program_sees_what_it_sees_under_python(project, words):
    view = project.write(VIEW, "pkg/view.py", prelude="")
    project.write(VIEW, "pkg/__main__.py", prelude="")
    (project.folder / "link.py").symlink_to(view)
    zipapp.create_archive(view.parent, project.folder / "app.pyz")
    py_compile.compile(view, project.folder / "view.pyc")

    plain, run = project.plain(*words), project.run("-n", 2, *words)
    assert "<class '__main__.Mine'>" in plain.stdout
    assert (run.returncode, run.stdout) == (0, plain.stdout)
    assert project.log(1) == plain.stdout


def test_files_in_the_working_directory_do_not_shadow_the_launchers_modules(project):
    project.write("raise SystemExit('shadowed')", "json.py", prelude="")
    project.write("print('fine')", "tools/script.py", prelude="")
    assert project.run("-n", 2, "tools/script.py").stdout == "fine\n"


def test_all_workers_draw_alike_and_the_printed_seed_repeats_a_run(project):
    project.write("""
        import random, numpy as np
        fresh = [np.random.default_rng().random() for _ in range(2)]
        assert fresh[0] != fresh[1]
        show("draws", [random.random(), np.random.rand(), fresh, hash("a"), list({*"abcdefgh"})])
    """)

    def draws(workers, *flags):
        done = project.run("-n", workers, *flags, "script.py")
        assert done.returncode == 0, done.stderr
        (same,) = set(project.shown("draws", workers))
        return same, re.search(r"seed (\d+)", done.stderr)[1]

    first, seed = draws(3)
    assert draws(2, "--seed", seed) == (first, seed)
    assert draws(1)[0] != first


def test_an_unseeded_generator_differs_between_loader_processes_but_not_between_workers(project):
    project.write("""
        import multiprocessing, random, numpy as np
        np.random.seed(0)
        def draw(seed):
            random.seed(seed)  # As a DataLoader does.
            return np.random.default_rng().random()
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            show("draws", " ".join(map(str, pool.map(draw, [1, 2], chunksize=1))))
    """)
    assert project.run("-n", 2, "script.py").returncode == 0
    (same,) = set(project.shown("draws", 2))
    assert len(set(same.split())) == 2


def test_the_cores_are_divided_evenly_unless_the_user_has_chosen(project):
    project.write("show('threads', os.environ['OMP_NUM_THREADS'] + os.environ['MKL_NUM_THREADS'])")
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    assert "1 worker on CPU, 1 thread," in project.run("script.py", **one_core).stderr
    project.run("-n", 3, "script.py", **one_core)
    assert project.shown("threads", 3) == ["11"] * 3
    project.run("-n", 3, "script.py", env={"OMP_NUM_THREADS": "5"})
    assert project.shown("threads", 3) == ["55"] * 3


def test_a_program_that_the_script_starts_is_no_worker(project):
    project.write("""
        child = [sys.executable, "-c", "import abreast; print(abreast.rank(), abreast.workers())"]
        places = [subprocess.check_output(child, env=env) for env in (None, {**os.environ})]
        descriptors = subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False).split()
        if os.fork() == 0:
            sys.exit(9)
        show("seen", [places, len(descriptors), os.waitstatus_to_exitcode(os.wait()[1])])
    """)
    done = project.run("-n", 2, "script.py")
    assert done.returncode == 0, done.stderr
    assert project.shown("seen", 2) == [str([[b"0 1\n"] * 2, 4, 9])] * 2


def test_every_worker_flushes_the_files_that_it_left_open(project):
    project.write("""
        import ctypes
        file = open(f"python-{rank}", "w")
        file.write("kept")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(f"c-{rank}".encode(), b"w")))
    """)
    assert project.run("-n", 2, "script.py").returncode == 0
    assert project.shown("python", 2) == project.shown("c", 2) == ["kept", "kept"]


def test_the_script_lasts_as_long_as_its_threads(project):
    project.write("""
        import threading
        def train():
            threading.main_thread().join()
            meet("from a thread")
            print("trained")
        threading.Thread(target=train).start()
    """)
    done = project.run("-n", 2, "script.py")
    assert (done.returncode, done.stdout) == (0, "trained\n")


@pytest.mark.parametrize("source", ["pipe", "file"])
def test_every_worker_reads_all_of_standard_input(project, source):
    project.write("""
        import zlib
        first = input("name? ")
        meet()
        show("read", (first, zlib.crc32(sys.stdin.read().encode())))
    """)
    text = "Ada\n" + "".join(f"{number}\n" for number in range(200_000))
    project.plain("script.py", input=text)
    expected = project.shown("read", 1)
    with project.write(text, "input.txt", prelude="").open() as file:
        done = project.run(
            "-n", 3, "script.py", **({"input": text} if source == "pipe" else {"stdin": file})
        )
    assert (done.returncode, done.stdout) == (0, "name? ")
    assert project.shown("read", 3) == expected * 3


def test_a_worker_that_reads_nothing_does_not_hold_up_one_that_reads_much(project):
    project.write("rank or print(len(sys.stdin.read()))")
    assert project.run("-n", 2, "script.py", input="x" * 20_000_000).stdout == "20000000\n"


def test_input_that_no_worker_reads_is_left_for_the_next_command(project):
    project.write("meet()")
    line = f"printf 'a\\nb\\n' | while read x; do {ABREAST} run -n 2 script.py; echo $x; done"
    assert project.command("sh", "-c", line).stdout == "a\nb\n"


def test_closed_streams_do_not_hang_a_run(project):
    project.write("show('ran', meet())")
    done = project.command("sh", "-c", f"{ABREAST} run -n 2 script.py <&- >&- 2>&-")
    assert done.returncode == 0
    assert project.shown("ran", 2)

    project.write("while True: print('line'); meet()")
    done = project.command("sh", "-c", f"{ABREAST} run -n 2 script.py | head -1")
    assert done.stdout == "line\n"
    assert "BrokenPipeError" in done.stderr
    assert "WorkerLost" not in done.stderr


def test_any_executable_runs_with_the_same_environment(project):
    tool = project.write(
        '#!/bin/sh\nread line\necho "$ABREAST_RANK/$ABREAST_WORKERS $ABREAST_SEED $1 $line"\n'
        'test -e "/proc/self/fd/$ABREAST_GROUP_FD"',
        "tool",
        prelude="",
    )
    assert "chmod +x" in project.run("tool").stderr
    tool.chmod(0o755)
    done = project.run("-n", 3, "--seed", 7, "tool", "--flag", input="typed\n")
    assert (done.returncode, done.stdout) == (0, "0/3 7 --flag typed\n")
    assert project.log(2) == "2/3 7 --flag typed\n"


def test_runs_that_start_together_do_not_collide(project):
    project.write("print(connect().exchange(sys.argv[1].encode(), 'names'))")
    runs = {name: project.start("-n", 2, "script.py", name) for name in "abcd"}
    for name, run in runs.items():
        assert (run.wait(), run.stdout) == (0, f"{[name.encode()] * 2}\n")
    assert len(list(project.runs.iterdir())) == 4


def test_logs_are_bounded_and_keep_the_latest_output(project):
    project.write("rank and [print(n, 'x' * 1000) for n in range(20_000)]")
    assert project.run("-n", 2, "script.py").returncode == 0
    assert project.log(1).splitlines()[-1].startswith("19999 x")
    assert sum(file.stat().st_size for file in project.runs.glob("*/*")) < 5_000_000


def test_a_run_goes_on_where_no_log_can_be_written(project):
    project.write("rank and sys.exit(print('last words') or 3); meet()")
    done = project.run("-n", 2, "script.py", env={"ABREAST_RUNS_DIR": "/dev/null/runs"})
    assert done.returncode == 3
    assert "keeps no logs" in done.stderr
    assert "last words" in done.stderr


def test_importing_abreast_imports_no_torch():
    code = "import sys, abreast, abreast._commands.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
