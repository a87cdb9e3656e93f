"""Signals reach the workers once, and nothing outlives a run."""

import os
import signal
from pathlib import Path

import pytest
from live import parent, state, until

FAMILY = """
    import multiprocessing
    lock = multiprocessing.get_context("spawn").Lock()
    show("semaphore", lock._semlock.name)
    subprocess.Popen(["sleep", "600"])
    # An orphan, in a session of its own, with no environment to know it by.
    subprocess.run(["/bin/sh", "-c", "sleep 600 &"], start_new_session=True, env={})
    ready()
    while True: meet(); time.sleep(0.01)
"""


@pytest.mark.parametrize("victim", ["launcher", "group", "keeper", "lead", "follower"])
def test_nothing_is_left_after_sigkill(project, victim):
    project.write(FAMILY)
    run = project.start("-n", 2, "script.py")
    lead, follower = project.pids(2)
    semaphores = [Path("/dev/shm", f"sem.{name[1:]}") for name in project.shown("semaphore", 2)]
    assert len(project.processes()) == 2 + 2 * 2 + 2  # The commands are run once.
    assert all(semaphore.exists() for semaphore in semaphores)

    victims = {"launcher": run.pid, "group": -run.pid, "keeper": parent(lead)}
    os.kill({**victims, "lead": lead, "follower": follower}[victim], signal.SIGKILL)
    if victim in ("launcher", "group"):
        assert run.wait() == -signal.SIGKILL
        until(lambda: not project.processes(), "the run's processes to end")
    else:
        assert run.wait() == 137
    assert not project.processes()
    assert not any(semaphore.exists() for semaphore in semaphores)


def test_nothing_is_left_after_a_good_end_but_a_helper_may_finish(project):
    project.write("""
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        helper.stdin.write(b"through the helper")
    """)
    done = project.run("-n", 2, "script.py")
    assert (done.returncode, done.stdout) == (0, "through the helper")
    assert not project.processes()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_asks_once_and_a_second_one_kills(project, send):
    project.write("""
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        signal.signal(signal.SIGUSR2, lambda *_: show("heard", len(heard)))
        ready()
        while not heard: time.sleep(0.01)
        show("asked", True)
        time.sleep(600)
    """)
    run = project.start("-n", 3, "script.py")
    project.pids(3)
    send(run.pid, signal.SIGINT)
    project.shown("asked", 3)
    send(run.pid, signal.SIGUSR2)
    assert project.shown("heard", 3) == ["1"] * 3
    send(run.pid, signal.SIGINT)
    assert run.wait() == 130
    assert not project.processes()


def test_a_script_may_answer_ctrl_c_and_end_well(project):
    project.write("""
        try: ready(); time.sleep(600)
        except KeyboardInterrupt: print("stopped early")
    """)
    run = project.start("-n", 2, "script.py")
    project.pids(2)
    os.kill(run.pid, signal.SIGINT)
    assert (run.wait(), run.stdout) == (0, "stopped early\n")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"])
def test_a_signal_that_the_script_does_not_handle_ends_the_run_with_no_restart(project, name):
    project.write("ready()\nwhile True: meet()")
    run = project.start("-n", 3, "--restarts", 2, "script.py")
    project.pids(3)
    os.kill(run.pid, signal.Signals[name])
    assert run.wait() == 128 + signal.Signals[name]
    assert run.stderr.count("KeyboardInterrupt") == (name == "SIGINT")
    assert not any(word in run.stderr for word in ("WorkerLost", "error", "restarting"))


def test_under_nohup_a_hangup_changes_nothing(project):
    project.write("""
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))
        ready(); time.sleep(600)
    """)
    run = project.start("-n", 2, "script.py", before=["nohup"])
    project.pids(2)
    os.kill(run.pid, signal.SIGHUP)
    os.kill(run.pid, signal.SIGUSR2)
    assert run.wait() == 0


def test_ctrl_z_stops_every_worker_until_the_launcher_continues(project):
    project.write("ready()\nwhile not Path('enough').exists(): time.sleep(0.01)")
    run = project.start("-n", 2, "script.py")
    pids = [run.pid, *project.pids(2)]
    os.kill(run.pid, signal.SIGTSTP)
    until(lambda: [state(pid) for pid in pids] == ["T"] * 3, "all to stop")
    (project.folder / "enough").touch()
    os.kill(run.pid, signal.SIGCONT)
    assert run.wait() == 0
