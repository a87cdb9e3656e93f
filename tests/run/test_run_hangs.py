"""A worker that others wait for is named, with its stack. A long step is left alone."""

import os
import signal

import pytest
from live import state

STUCK = """
    import re
    def stuck_here():
        {}
    ready()
    if rank == 1: stuck_here()
    meet()
"""


@pytest.mark.parametrize(
    "line",
    [
        "time.sleep(600)",
        "re.match('(a+)+b', 'a' * 99)  # Holds the GIL.",
        "os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)",
    ],
)
def test_hang_timeout_names_the_late_worker_and_shows_its_stack(project, line):
    project.write(STUCK.format(line))
    done = project.run("-n", 3, "--hang-timeout", "1.5s", "script.py")
    assert done.returncode == 124
    assert "error: worker 1 of 3 hung" in done.stderr
    assert f"in stuck_here\n      {line}\n" in done.stderr
    assert "WorkerLost" not in done.stderr


def test_with_no_timeout_a_hang_is_reported_and_the_run_waits(project):
    project.write(STUCK.format("while not Path('enough').exists(): time.sleep(0.01)"))
    run = project.start("-n", 2, "script.py")
    follower = project.pids(2)[1]
    os.kill(follower, signal.SIGSTOP)
    run.says("worker 1 has been stopped by a signal for 10")
    run.says("the stack of worker 1")
    assert state(follower) == "T"
    (project.folder / "enough").touch()
    os.kill(follower, signal.SIGCONT)
    assert run.wait() == 0


def test_long_validation_and_code_that_runs_alone_are_no_hangs(project):
    project.write("""
        from abreast._runtime.place import alone
        for _ in range(50): meet()
        time.sleep(2.5)
        meet()
        if rank == 0:
            with alone(): time.sleep(2.5)
        meet()
    """)
    done = project.run("-n", 3, "--hang-timeout", "1.5s", "script.py")
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)


def test_a_collective_that_is_stuck_on_the_gpus_is_a_hang_though_no_host_waits(project):
    project.write("""
        from types import SimpleNamespace
        from abreast._transport.lookout import Lookout
        ready()
        Lookout().wait(SimpleNamespace(wait=lambda: None, is_completed=lambda: False))
        time.sleep(600)  # As in `.item()`.
    """)
    done = project.run("-n", 2, "--hang-timeout", "1.5s", "script.py")
    assert done.returncode == 124 and "an exchange between the GPUs" in done.stderr
