import json
import re
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from browsing import Page, in_chromium, needs_chromium
from launch import ABREAST, on_workers, run, write
from PIL import Image, ImageStat

HERE = Path(__file__).parent
FIRST_FORMAT = HERE / "format-1"


def report(*words, cwd, **options):
    return run(ABREAST, "report", *words, cwd=cwd, env={"ABREAST_RUNS_DIR": "runs"}, **options)


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    cwd = tmp_path_factory.mktemp("eventful")
    options = {"flags": ["--restarts", 1], "env": {"ABREAST_RUNS_DIR": "runs"}, "cwd": cwd}
    done = on_workers(2, HERE / "eventful.py", "<script>y()</script>", **options)
    page = Path(report(cwd=cwd).stdout.strip())
    (folder,) = (cwd / "runs").iterdir()
    return SimpleNamespace(cwd=cwd, done=done, page=page, folder=folder)


def test_a_run_ends_with_its_speed_its_time_and_the_change_that_would_help(eventful):
    speed, time, advice, more = eventful.done.stderr.splitlines()[-4:]
    assert re.fullmatch(r"abreast: 1\d steps in .* at [\d.]+ steps/s, [\d.]+ samples/s", speed)
    parts = {name: int(n) for name, n in re.findall(r"[:,] ([a-z ]+) (\d+)%", time)}
    assert list(parts)[:5] == [
        *("compute", "exchange", "waiting for data"),
        *("waiting for the slowest worker", "running whole"),
    ]
    assert sum(parts.values()) == 100
    assert "worker 1 is the slowest" in advice
    assert more.endswith(f"abreast report {eventful.folder.name}")
    assert not eventful.done.stdout


def test_the_figures_tell_waiting_for_a_worker_from_waiting_for_its_batch(eventful):
    found = json.loads(report("--json", cwd=eventful.cwd).stdout)
    assert (found["state"], found["faults"], found["summary"]["straggler"]) == ("finished", 1, 1)
    lead, slow = (worker["total"] for worker in found["summary"]["workers"])
    assert lead["step"] == slow["step"] == 12
    assert lead["seconds"]["slowest"] > 0.2 * lead["count"] > lead["seconds"]["data"]
    assert slow["seconds"]["whole"] >= 0.02 * slow["count"]


def test_the_page_has_the_tree_the_decision_the_fault_and_the_checkpoints(eventful):
    text = Page(eventful.page.read_text()).text
    for expected in (
        "Sequential in part",
        "0 Linear split",
        "1 Running whole",
        "cumsum runs whole because it combines or selects rows",
        "2 Linear split",
        "4 Linear whole",
        "worker 1 straggler",
        "2 workers </title>",
        "fault worker 1 of 2 failed after step 6",
        "restart 2 workers on CPU",
        "resumed at step",
        "checkpoint step 4",
    ):
        assert expected in text


def test_text_from_the_script_stays_text(eventful):
    page = Page(eventful.page.read_text())
    assert page.is_inert()
    assert page.text.count("<script>x()</script>") >= 5
    assert "<script>y()</script>" in page.text


@needs_chromium
def test_chromium_draws_the_page_light_and_dark_and_runs_nothing(eventful):
    def brightness(*flags):
        picture = eventful.cwd / "page.png"
        size = "--window-size=1100,1400"
        dom = in_chromium(eventful.page, size, f"--screenshot={picture}", "--dump-dom", *flags)
        assert Page(dom).is_inert() and "Step timeline" in dom
        image = Image.open(picture).convert("RGB")
        # Blue is compute, and red is waiting for the slowest worker.
        colours = image.getcolors(1 << 24)
        assert sum(n for n, (r, g, b) in colours if b > r + 100) > 5_000
        assert sum(n for n, (r, g, b) in colours if r > g + 100) > 5_000
        return ImageStat.Stat(image.convert("L")).median[0]

    assert brightness() > 220
    assert brightness("--blink-settings=preferredColorScheme=0") < 50


def test_the_trace_has_each_workers_steps_in_order_and_the_fault(eventful):
    report("--trace", "named.json", cwd=eventful.cwd)
    default = report("--trace", eventful.folder.name[-4:], cwd=eventful.cwd).stdout.strip()
    trace = json.loads((eventful.cwd / "named.json").read_text())
    assert trace == json.loads(Path(default).read_text())
    events = trace["traceEvents"]
    pids = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    for worker in ("worker 0", "worker 1"):
        slices = [e for e in events if e["pid"] == pids[worker] and e["ph"] == "X"]
        steps = [each for each in slices if each["name"].startswith("step")]
        assert steps[-1]["name"] == "step 12"
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(steps))
        for part in slices:
            ends = part["ts"] + part["dur"]
            assert any(s["ts"] <= part["ts"] and ends <= s["ts"] + s["dur"] for s in steps)
    assert {"fault", "checkpoint", "decision"} <= {e["name"] for e in events if e["ph"] == "i"}


def test_a_record_in_the_first_format_still_reads(tmp_path):
    found = json.loads(report(FIRST_FORMAT, "--json", cwd=tmp_path).stdout)
    assert (found["command"], found["state"], found["workers"]) == ("train.py", "finished", 2)
    assert (found["summary"]["steps"], found["summary"]["samples"]) == (12, 120)
    assert (found["summary"]["straggler"], found["advice"]["limit"]) == (1, "slowest")
    text = Page(report(FIRST_FORMAT / "events.jsonl", "-o", "-", cwd=tmp_path).stdout).text
    assert "1 Running whole" in text and "Left out" not in text
    assert not re.search(r"abreast itself \d", text), "it was not measured"


def test_abreasts_own_time_is_a_part_of_its_own_and_the_advice_follows(tmp_path):
    # It records as the torch front does, without the seconds that importing torch takes.
    source = """
        import time, abreast
        from abreast._native import steps
        from abreast._runtime.record import Phase, Spending, exchanged
        from abreast._transport import connect
        for _ in range(4):
            with Spending(Phase.MODEL), Spending(Phase.OWN):
                time.sleep(0.1)
                connect().barrier("a step")
                exchanged(8)
            steps.optimized(abreast)
    """
    script, env = write(tmp_path, source), {"ABREAST_RUNS_DIR": "runs"}
    time, advice = on_workers(2, script, cwd=tmp_path, env=env).stderr.splitlines()[-3:-1]
    parts = {name: int(n) for name, n in re.findall(r"[:,] ([a-z ]+) (\d+)%", time)}
    assert parts["abreast itself"] > 50 and sum(parts.values()) == 100
    assert f"abreast itself takes {parts['abreast itself']}%" in advice
    found = json.loads(report("--json", cwd=tmp_path).stdout)
    assert found["advice"]["limit"] == "own" and found["summary"]["time"]["own"] > 0.5
    page = report("-o", "-", cwd=tmp_path).stdout
    assert re.search(r'<span class="own" style="flex:[\d.]+" title="abreast itself \d+%', page)
    assert '<path class="own" d="M' in page
    events = json.loads(report("--trace", "-", cwd=tmp_path).stdout)["traceEvents"]
    assert sum(event["dur"] for event in events if event["name"] == "abreast itself") >= 8e5


@pytest.mark.parametrize("kept", [0, 0.13, 0.55, 0.97])
def test_logs_that_are_cut_short_or_damaged_still_make_a_report(tmp_path, kept):
    folder = shutil.copytree(FIRST_FORMAT, tmp_path / "cut")
    for log in folder.iterdir():
        data = log.read_bytes()
        log.write_bytes(data[: int(kept * len(data))] + b"\0\xff")
    page = report(folder, "-o", "-", cwd=tmp_path).stdout
    assert "killed" in Page(page).text and "Left out: 3 lines" in page and "NaN" not in page
    assert json.loads(report(folder, "--trace", "-", cwd=tmp_path).stdout)["traceEvents"]


def test_a_script_that_takes_no_steps_has_a_report_and_no_summary(tmp_path):
    done = on_workers(2, write(tmp_path, "pass"), cwd=tmp_path, env={"ABREAST_RUNS_DIR": "runs"})
    assert len(done.stderr.splitlines()) == 1
    assert "recorded no steps" in report("-o", "-", cwd=tmp_path).stdout


def test_only_its_owner_may_read_a_runs_record(tmp_path):
    earlier = tmp_path / "runs" / "20200101-000000-aaaa"
    earlier.mkdir(parents=True)
    earlier.chmod(0o755)
    options = {"cwd": tmp_path, "env": {"ABREAST_RUNS_DIR": "runs"}, "umask": 0}
    on_workers(2, write(tmp_path, "pass"), "--token=abc", **options)
    paths = [*tmp_path.glob("runs/*"), *tmp_path.glob("runs/*/*.jsonl")]
    assert len(paths) == 5 and not [path for path in paths if path.stat().st_mode & 0o077]


def test_mistakes_are_explained(tmp_path):
    def error(*words):
        done = report(*words, cwd=tmp_path, check=False)
        assert done.returncode in (1, 2) and "hint: " in done.stderr
        return done.stderr

    assert "there is no run to report on" in error()
    for name in ("20260101-000000-aaaa", "20260101-000000-aaab"):
        folder = shutil.copytree(FIRST_FORMAT, tmp_path / "runs" / name)
    assert "names 2 runs" in error("aaa")
    assert "aaab  train.py" in error("zzz")
    assert "has no event log" in error(tmp_path)
    assert "cannot write `absent/page.html`" in error("-o", "absent/page.html")
    (folder / "events-0.jsonl").write_text('{"event":"log","version":2,"time":0}\n')
    assert "in format 2" in error("aaab")


def test_check_plots_both_comparisons_by_step_and_layer(tmp_path):
    script = write(
        tmp_path,
        """
        import abreast, torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        model.add_module("<img src=x>", torch.nn.Linear(4, 4))
        model = abreast.parallel(model)
        for step in range(1, 5):
            model(torch.randn(6, 4) * (abreast.workers() if step == 3 else 1)).sum().backward()
        """,
    )
    flags = ["--html", "found.html", "--devices", "cpu"]
    done = run(ABREAST, "check", *flags, script, cwd=tmp_path, check=False)
    assert done.returncode == 1, done.stderr
    source = (tmp_path / "found.html").read_text()
    page = Page(source)
    assert page.is_inert() and "Sequential.<img src=x>" in page.text
    for expected in ("first at step 3", "2 workers against one", "One worker against one"):
        assert expected in page.text
    assert min(re.findall(r'class="past" title="step (\d)', source)) == "3"
