"""The lead keeps the terminal, and what is typed there reaches every worker."""

import os
import signal

import pexpect
from launch import ABREAST
from live import state, until


def finish(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def test_the_lead_prompts_once_and_all_workers_get_the_answers(project):
    project.write("""
        import getpass, readline
        from abreast._runtime.place import alone
        print("sized", tuple(os.get_terminal_size()), sys.stdout.isatty()) if rank == 0 else None
        answers = [sys.stdin.isatty(), input("name? ")]
        if rank == 0:
            with alone(): input("for the lead alone? ")
        answers += [getpass.getpass("key? "), print("more?") or sys.stdin.readline()]
        try: input("last? ")
        except EOFError: answers.append("end")
        show("answers", answers)
    """)
    terminal = project.in_terminal(ABREAST, "run", "-n", 3, "script.py")
    terminal.expect_exact("sized (80, 24) True")
    for prompt, answer in [("name? ", "Zoë"), ("alone? ", "no"), ("key? ", "x"), ("more?", "yes")]:
        terminal.expect_exact(prompt)
        terminal.sendline(answer)
    terminal.expect_exact("last? ")
    terminal.sendeof()
    assert finish(terminal) == 0
    assert "name?" not in terminal.before
    assert project.shown("answers", 3) == [str([True, "Zoë", "x", "yes\n", "end"])] * 3


def test_a_debugger_steps_all_workers_together(project):
    project.write("rate = 1\nbreakpoint()\nmeet()\nshow('rate', rate)")
    terminal = project.in_terminal(ABREAST, "run", "-n", 2, "script.py")
    for command in ["rate = 2", "next", "continue"]:
        terminal.expect_exact("(Pdb) ")
        terminal.sendline(command)
    assert finish(terminal) == 0
    assert project.shown("rate", 2) == ["2", "2"]


def test_a_debugger_on_the_lead_is_no_hang(project):
    project.write("meet()\nif rank == 0: import pdb; meet(); breakpoint()\nelse: meet()\nmeet()")
    terminal = project.in_terminal(ABREAST, "run", "-n", 2, "--hang-timeout", "1s", "script.py")
    terminal.expect_exact("(Pdb) ")
    assert terminal.expect([pexpect.TIMEOUT, "hung", pexpect.EOF], timeout=2) == 0
    terminal.sendline("continue")
    assert finish(terminal) == 0


def test_ctrl_c_at_the_terminal_shows_one_traceback(project):
    project.write("ready(); input('well? ')")
    terminal = project.in_terminal(ABREAST, "run", "-n", 3, "script.py")
    terminal.expect_exact("well? ")
    # Python's `input` can lose a signal that comes between its prompt and its read.
    until(lambda: [*map(state, project.pids(3))] == ["S"] * 3, "all workers to read")
    terminal.sendintr()
    assert finish(terminal) == 130
    assert terminal.before.count("KeyboardInterrupt") == 1


def test_the_terminal_echoes_again_after_a_lead_is_killed_at_a_password(project):
    project.write("import getpass; ready(); getpass.getpass('key? ')")
    terminal = project.in_terminal("sh", "-c", f"{ABREAST} run -n 2 script.py; stty -a")
    terminal.expect_exact("key? ")
    assert not terminal.getecho()
    os.kill(project.pids(2)[0], signal.SIGKILL)
    assert finish(terminal) == 0
    assert " echo " in terminal.before
    assert "worker 0 of 2 was killed" in terminal.before


def test_job_control_in_a_shell(project):
    project.write("""
        ready()
        while not Path("ask").exists(): time.sleep(0.01)
        show("answer", input("well? "))
    """)
    shell = project.in_terminal("bash", "--norc", "-b", env={"HISTFILE": "/dev/null"})
    shell.sendline(f"{ABREAST} run -n 2 script.py")
    pids = project.pids(2)
    shell.sendcontrol("z")
    shell.expect_exact("Stopped")
    until(lambda: [state(pid) for pid in pids] == ["T", "T"], "the workers to stop")
    shell.sendline("bg")
    until(lambda: "T" not in map(state, pids), "the workers to continue")
    (project.folder / "ask").touch()
    shell.expect_exact("Stopped")  # As any job that reads the terminal from the background.
    shell.sendline("fg; exit")
    until(lambda: "T" not in map(state, pids), "the workers to continue")
    shell.sendline("fine")
    assert project.shown("answer", 2) == ["fine", "fine"]
    assert finish(shell) == 0


def test_colour_follows_the_terminal_and_no_color(project):
    def error(env):
        terminal = project.in_terminal(ABREAST, "run", "absent.py", env=env)
        assert finish(terminal) == 2
        return terminal.before

    project.env.pop("NO_COLOR", None)
    assert "\x1b[" in error({})
    assert error({"NO_COLOR": "1"}).startswith("error: cannot run `absent.py`")
    assert "\x1b[" not in project.run("absent.py").stderr
