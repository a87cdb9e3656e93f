"""`--restarts` tries again while that may help."""

import re

ATTEMPTS = """
    from abreast._runtime.board import show_step
    attempt = len(list(Path().glob("attempt-*")))
    meet()
    Path(f"attempt-{attempt}").touch()
    meet()
"""


def attempts(project):
    return len(list(project.folder.glob("attempt-*")))


def test_a_lost_or_hung_worker_restarts_the_run_with_the_same_seed_and_input(project):
    project.write(
        ATTEMPTS
        + """
    import random
    print(random.random(), input(), abreast.workers())
    meet()
    if (attempt, rank) in [(0, 1), (1, 0)]: os.kill(os.getpid(), signal.SIGKILL)
    if (attempt, rank) == (2, 2): time.sleep(600)
    meet()
    """
    )
    done = project.run("-n", 3, "--restarts", 3, "--hang-timeout", 2, "script.py", input="piped\n")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines == [lines[0]] * 4
    assert lines[0].endswith(" piped 3")
    assert re.findall(r"restarting \((\d) of 3\)", done.stderr) == ["1", "2", "3"]


def test_restarts_run_out(project):
    project.write(ATTEMPTS + "    rank and os.kill(os.getpid(), signal.SIGKILL); meet()")
    done = project.run("-n", 2, "--restarts", 2, "script.py")
    assert (done.returncode, attempts(project)) == (137, 3)
    assert "no restart is left" in done.stderr


def test_an_error_is_retried_until_it_repeats_at_the_same_step(project):
    project.write(ATTEMPTS + "    show_step([3, 5, 5][attempt]); raise ValueError('bad batch')")
    done = project.run("-n", 2, "--restarts", 9, "script.py")
    assert (done.returncode, attempts(project)) == (1, 3)
    assert "after step 5\n  cause: it repeats at the same step" in done.stderr


def test_a_script_that_chooses_to_exit_is_not_restarted(project):
    project.write(ATTEMPTS + "    sys.exit(4)")
    done = project.run("-n", 2, "--restarts", 9, "script.py")
    assert (done.returncode, attempts(project)) == (4, 1)
