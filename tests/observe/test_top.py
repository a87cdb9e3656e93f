import json
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pexpect
import pyte
import pytest
from launch import ABREAST, run, write

DEADLINE = 120

# It records as the torch front does, without the seconds that importing torch takes.
SCRIPT = """
import time, abreast
from abreast._native import steps
from abreast._runtime.record import Phase, Spending
from abreast._transport import connect
while True:
    with Spending(Phase.OWN):
        time.sleep(0.04)
    time.sleep(0.2 if abreast.rank() == 1 else 0)
    connect().barrier("a step")
    steps.called(10, 4 if abreast.rank() == 0 else 3)
    steps.optimized(abreast)
"""


def reading(env):
    return json.loads(run(ABREAST, "top", "--json", env=env).stdout)


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline


@pytest.fixture
def live(tmp_path):
    env = {**os.environ, "ABREAST_RUNS_DIR": str(tmp_path / "runs"), "TERM": "xterm-256color"}
    env.pop("NO_COLOR", None)
    write(tmp_path, SCRIPT)
    words = [ABREAST, "run", "-n", "3", "--devices", "cpu", "script.py", "a\x1b[2J\x1b]0;x\x07b"]
    process = subprocess.Popen(words, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)

    def has_stepped():
        assert process.poll() is None
        return any((r["summary"] or {}).get("steps", 0) > 5 for r in reading(env)["runs"])

    try:
        until(has_stepped)
        yield SimpleNamespace(env=env, process=process)
    finally:
        process.kill()
        process.wait()


class Terminal:
    def __init__(self, env, rows, columns):
        self.child = pexpect.spawn(
            ABREAST, ["top", "--interval", "0.1s"], DEADLINE, env=env, dimensions=(rows, columns)
        )
        self.screen = pyte.Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)

    def shows(self, *texts):
        def has_all():
            self.stream.feed(self.child.read_nonblocking(1 << 16))
            return all(any(text in line for line in self.screen.display) for text in texts)

        until(has_all)

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def worker(self, rank):
        return next(line for line in self.screen.display if line.split()[:1] == [str(rank)])

    def colours(self):
        return {cell.fg for row in self.screen.buffer.values() for cell in row.values()}

    def exit_code(self):
        self.child.expect_exact(b"\x1b[?1049l")  # The screen is given back.
        return self.child.wait()


def test_the_live_view_marks_the_straggler_wide_and_narrow(live):
    terminal = Terminal(live.env, 24, 130)
    terminal.shows("script.py ab", "CPU", "samples/s", "exchange", "◀ straggler", "q quit")
    assert all("▀" in terminal.worker(rank) for rank in range(3))
    assert "40%" in terminal.worker(0) and "MiB" in terminal.worker(0)
    assert ["◀" in terminal.worker(rank) for rank in range(3)] == [False, True, False]
    assert terminal.screen.title == "" and len(terminal.colours()) > 3

    terminal.resize(8, 40)
    terminal.shows("↑↓ scroll")
    terminal.child.send("\x1b[F")
    terminal.shows("▀ ◀")
    assert terminal.worker(1).split()[2] == "30%"
    terminal.resize(1, 1)
    terminal.child.send("q")
    assert terminal.exit_code() == 0


def test_no_color_is_obeyed_and_a_signal_gives_the_screen_back(live):
    terminal = Terminal({**live.env, "NO_COLOR": "1"}, 24, 80)
    terminal.shows("◀ straggler", "q quit")
    assert terminal.colours() == {"default"}
    terminal.child.kill(signal.SIGTERM)
    assert terminal.exit_code() == 128 + signal.SIGTERM


def test_a_pipe_gets_one_reading_and_a_killed_run_keeps_its_record(live):
    text = run(ABREAST, "top", env=live.env).stdout
    assert "◀ straggler" in text and "\x1b" not in text
    (running,) = reading(live.env)["runs"]
    assert (running["pid"], running["summary"]["straggler"]) == (live.process.pid, 1)

    live.process.kill()
    until(lambda: not reading(live.env)["runs"])
    assert "No run is going on" in run(ABREAST, "top", env=live.env).stdout
    found = json.loads(run(ABREAST, "report", "--json", env=live.env).stdout)
    assert found["state"] == "killed" and found["summary"]["steps"] > 5
