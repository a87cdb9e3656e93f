"""The kernel, through a real client, against the plain kernel; and `abreast run` on a notebook."""

import json

import launch
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

DEADLINE = 180
TRAIN = """
import torch
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
def train(steps):
    for _ in range(steps):
        model.zero_grad()
        loss = model(torch.randn(6, 4)).square().mean()
        loss.backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
    return round(loss.item(), 9)
print(train(5))
"""
CELLS = [
    TRAIN,
    "import matplotlib.pyplot as plt\nplt.plot([train(1), train(1)]);",
    "train(2)\n1 / 0",
    "!echo once >> marks\nmarks = !cat marks\nmarks, int(input()) * train(1)",
    "x = torch.randn(6, 4)\nmodel.eval()(x)\nprint('stop me', flush=True)\nwhile True: model(x)",
    "model.train()\ntrain(3)",
    "import time\nprint('stop me', flush=True)\ntime.sleep(600)",
    "turns = 0\nprint('stop me', flush=True)\nwhile True: turns += 1",
    "model(x + turns)\ntrain(3) > 0",
]


def outputs_of(manager, client, cell):
    found = []

    def note(message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream" and content["name"] == "stdout":
            found.extend(content["text"].split())
            if "stop me" in content["text"]:
                manager.interrupt_kernel()
        elif kind in ("execute_result", "display_data"):
            found.append(content["data"])
        elif kind == "error":
            found.append(content["ename"])

    options = {"output_hook": note, "stdin_hook": lambda _: client.input("2"), "allow_stdin": True}
    client.execute_interactive(cell, timeout=DEADLINE, stop_on_error=False, **options)
    return found


def processes_of(manager):
    launcher = psutil.Process(manager.provisioner.pid)
    return [launcher, *launcher.children(recursive=True)]


@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_kernel_gives_the_plain_kernels_outputs(workers, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    launch.run(launch.ABREAST, "kernel", "-n", workers, "--devices", "cpu")
    found = {}
    for name in ("python3", "abreast"):
        (folder := tmp_path / name).mkdir()
        manager, client = start_new_kernel(DEADLINE, kernel_name=name, cwd=folder)
        try:
            found[name] = [outputs_of(manager, client, cell) for cell in CELLS]
            if name == "abreast":
                sums = outputs_of(manager, client, "import abreast._engine as e; e.traffic['sum']")
                assert int(sums[0]["text/plain"]) > 15
                before = processes_of(manager)
                manager.restart_kernel()
                assert len(before) > workers and not psutil.wait_procs(before, DEADLINE)[1]
                client.wait_for_ready(DEADLINE)
                assert outputs_of(manager, client, "train") == ["NameError"]
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
    assert found["abreast"] == found["python3"]
    assert "image/png" in found["abreast"][1][0] and found["abreast"][4][-1] == "KeyboardInterrupt"


def test_a_wrong_flag_is_refused_before_a_kernel_is_installed(tmp_path):
    env = {"JUPYTER_DATA_DIR": str(tmp_path)}
    done = launch.run(launch.ABREAST, "kernel", "-n", "many", env=env, check=False)
    assert done.returncode == 2 and not any(tmp_path.iterdir())


def test_a_notebook_runs_up_to_its_first_error(tmp_path):
    sources = [
        "text = 'é'",
        "!echo {text} >> marks",
        "%%bash\necho b >> marks",
        "open('marks', 'a').write('c');",
        "print(open('marks').read())",
        "1/0",
        "print(2)",
    ]
    cells = [{"cell_type": "code", "source": [source]} for source in sources]
    notebook = json.dumps({"cells": [{"cell_type": "markdown", "source": "Words"}, *cells]})
    (tmp_path / "train.ipynb").write_text(notebook, "utf-8-sig")
    done = launch.on_workers(2, "train.ipynb", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout.split()) == (1, ["é", "b", "c"])
    assert "ZeroDivisionError" in done.stderr

    (tmp_path / "train.ipynb").write_text("print(1)")
    assert "not a notebook" in launch.on_workers(2, "train.ipynb", cwd=tmp_path, check=False).stderr
