"""The first real error is shown once, with its worker, and its code is the run's."""

import pytest


@pytest.mark.parametrize(
    "source", ["def f(): raise ValueError('no such luck')\nf()", "print('unclosed'", "input()"]
)
def test_an_error_on_every_worker_is_shown_once_as_python_shows_it(project, source):
    project.write(source, prelude="")
    plain, run = project.plain("script.py"), project.run("-n", 3, "script.py")
    assert run.returncode == plain.returncode == 1
    assert run.stderr.splitlines()[1:] == [
        *plain.stderr.splitlines(),
        "error: worker 0, like every other worker, failed with the error above",
    ]


@pytest.mark.parametrize("culprit", [0, 2])
def test_one_workers_error_is_shown_without_the_others_echoes(project, culprit):
    project.write(f"""
        try:
            if rank == {culprit}: raise KeyError("only" + " here")
            meet()
        except abreast.WorkerLost as lost:
            raise RuntimeError("wrapped") from lost
    """)
    done = project.run("-n", 3, "script.py")
    assert done.returncode == 1
    assert done.stderr.count("only here") == done.stderr.count("Traceback") == 1
    assert f"error: worker {culprit} of 3 failed" in done.stderr
    assert "WorkerLost" in project.log(1)


def test_running_out_of_memory_names_the_remedy_on_one_worker_too(project):
    project.write("import torch\ntorch.empty(1 << 60, dtype=torch.uint8)", prelude="")
    done = project.run("-n", 1, "script.py")
    assert done.returncode == 1
    assert done.stderr.count("`abreast.parallel(model, max_rows=k)`") == 1


def test_an_option_after_the_script_is_pointed_out(project):
    project.write("import argparse; argparse.ArgumentParser().parse_args()", prelude="")
    done = project.run("script.py", "-n", 3)
    assert done.returncode == 2
    assert "the script was given `-n`; abreast's options go before it" in done.stderr


def test_an_error_is_heard_though_its_cleanup_puts_the_workers_out_of_step(project):
    project.write("""
        try:
            if rank == 1: raise KeyError("the cause")
            meet("a step")
        finally:
            meet("the cleanup")
    """)
    done = project.run("-n", 2, "script.py")
    assert "KeyError: 'the cause'" in done.stderr
    assert "error: worker 1 of 2 failed" in done.stderr


@pytest.mark.parametrize("value", ["", "0", "3", "-1", "256", "'out of data'"])
def test_sys_exit_on_every_worker_is_as_under_python(project, value):
    project.write(f"sys.exit({value})")
    plain, run = project.plain("script.py"), project.run("-n", 2, "script.py")
    assert run.returncode == plain.returncode
    assert run.stderr.splitlines()[1:] == plain.stderr.splitlines()


def test_a_usage_error_of_the_script_is_shown_once(project):
    project.write("""
        import argparse
        rank or time.sleep(0.3)  # The lead comes last.
        argparse.ArgumentParser().parse_args()
    """)
    done = project.run("-n", 3, "script.py", "--what")
    assert (done.returncode, done.stderr.count("unrecognized arguments")) == (2, 1)


@pytest.mark.parametrize(
    ("death", "code", "words"),
    [
        ("sys.exit(7)", 7, "worker 1 of 3 exited with code 7"),
        ("os._exit(7)", 7, "worker 1 of 3 exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "worker 1 of 3 was killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "worker 1 of 3 was killed by SIGTERM"),
        ("os._exit(0)", 1, "worker 1 of 3 ended while the others still needed it"),
    ],
)
def test_a_follower_that_dies_is_named(project, death, code, words):
    project.write(f"if rank == 1: print('last words'); {death}\nmeet()")
    done = project.run("-n", 3, "script.py")
    assert done.returncode == code
    assert words in done.stderr
    assert code == 1 or ("last words" in done.stderr and "WorkerLost" not in done.stderr)
    assert "out of memory" not in done.stderr


def test_a_lack_of_host_memory_is_explained(project):
    project.write("rank and bytearray(1 << 60); meet()")
    done = project.run("-n", 2, "script.py")
    assert "cause: it ran out of host memory" in done.stderr
    assert "use fewer workers" in done.stderr


def test_a_worker_whose_script_ends_early_is_named(project):
    project.write("rank == 1 or meet('one more step')")
    done = project.run("-n", 2, "script.py")
    assert (done.returncode, done.stderr.count("OutOfStep")) == (1, 1)


def test_workers_that_never_notice_a_fault_are_killed(project):
    project.write("print('begun'); meet(); assert rank != 1, 'stop'; time.sleep(600)")
    done = project.run("-n", 3, "script.py")
    assert (done.returncode, done.stdout) == (1, "begun\n")
    assert "error: worker 1 of 3 failed" in done.stderr


def test_the_scripts_own_exception_hook_formats_the_error(project):
    project.write("""
        sys.excepthook = lambda kind, error, _: print("styled:", error, file=sys.stderr)
        raise OSError("jam")
    """)
    done = project.run("-n", 2, "script.py")
    assert (done.stderr.count("styled: jam"), done.stderr.count("Traceback")) == (1, 0)


def test_followers_may_leave_while_the_lead_goes_on(project):
    project.write("""
        assert os.environ["ABREAST_AUTO"] == "1"
        pids = abreast.workers() > 1 and connect().exchange(str(os.getpid()).encode(), "pids")
        while rank == 0 and pids and any(Path("/proc", p.decode()).exists() for p in pids[1:]):
            time.sleep(0.01)
        print("alone")
        os._exit(0)
    """)
    done = project.run("script.py")
    assert (done.returncode, done.stdout) == (0, "alone\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-n", "0", "script.py"], "at least 1 worker"),
        (["-n", "-2", "script.py"], "at least 1 worker"),
        (["-n", "0,1", "script.py"], "`--devices 0,1`"),
        (["-n", "many", "script.py"], "a whole number"),
        (["--seed", "-1", "script.py"], "invalid value '-1' for '--seed"),
        (["--hang-timeout", "soon", "script.py"], "not a duration"),
        (["scirpt.py"], "did you mean `script.py`?"),
        (["python", "script.py"], "`abreast run script.py`"),
        (["."], "no `__main__.py`"),
        ([], "<SCRIPT>"),
    ],
)
def test_a_mistake_gets_one_error_before_anything_starts(project, words, complaint):
    project.write("show('ran', 1)")
    done = project.run(*words)
    assert (done.returncode, done.stdout, done.stderr.count("error:")) == (2, "", 1)
    assert complaint in done.stderr
    assert [path.name for path in project.folder.iterdir()] == ["script.py"]


def test_a_missing_module_is_reported_as_python_does(project):
    done = project.run("-n", 2, "-m", "no_such_module")
    assert (done.returncode, done.stderr.count("No module named no_such_module")) == (1, 1)


def test_an_executable_that_cannot_start_is_one_error(project):
    project.write("#!/no/such/shell\n", "tool", prelude="").chmod(0o755)
    done = project.run("-n", 2, "tool")
    assert done.returncode == 1
    assert "error: cannot start `./tool`\n  cause: No such file" in done.stderr
