"""Torch is imported once a machine, unless the script prepares for that import."""

import textwrap

import pytest
from abreast._commands.worker.preload import early_imports

TORCH = ["torch"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, numpy\nimport torch.nn as nn", TORCH),
        ("import model", TORCH),
        ("from package import layers", TORCH),
        ("def main():\n  import torch\nmain()", TORCH),
        ("import torch, os\nos.environ['A'] = '1'\ntorch.optim.SGD", TORCH),
        ("import torch, some_library\nfrom torch import optim", ["torch", "torch._dynamo"]),
        ("from torchvision import models", ["torch", "torchvision"]),
        ("import abreast, torch\nabreast.parallel", ["torch", "torch.distributed.tensor"]),
        ("import os\nos.environ['A'], os.environ.get('B'), 'C' in os.environ\nimport torch", TORCH),
        ("import abreast", []),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch", []),
        ("from os import environ as e\ne['A'] = '1'\nimport torch", []),
        ("import sys\nsys.path.insert(0, 'vendor')\nimport torch", []),
        ("import prepare\nimport torch", []),
        ("import some_library\nimport torch", []),
        ("def main():\n  import torch\nimport prepare\nmain()", []),
        ("import torch\ndef broken(", []),
    ],
)
def test_what_is_imported_early(tmp_path, source, expected):
    (tmp_path / "package").mkdir()
    files = {
        "script.py": source,
        "model.py": "import model, torch",
        "package/__init__.py": "",
        "package/layers.py": "from .base import Layer",
        "package/base.py": "import torch",
        "prepare.py": "import os\nos.environ.setdefault('A', '1')",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert early_imports([tmp_path / "script.py"], tmp_path) == expected


def test_workers_forked_after_one_import_compute_and_load_as_usual(project):
    project.write("""
        import torch
        from torch.utils.data import DataLoader
        draw = torch.rand(300, 300)
        total = (draw @ draw).sum().reshape(1)
        own = total.item()
        connect().sum(total, "a sum")
        loader = DataLoader(range(4), 2, True, num_workers=1, multiprocessing_context="fork")
        rows = torch.cat([*loader]).tolist()
        show("seen", (own, rows, torch.get_num_threads(), torch.initial_seed(), total.item() / own))
        show("importer", torch.importer)
    """)
    note_the_importer = """
        import os, sys
        def hook(event, args):
            if event == "import" and args[0] == "torch._C":
                sys.modules["torch"].importer = os.getpid()
        sys.addaudithook(hook)
    """
    project.write(textwrap.dedent(note_the_importer), "site/sitecustomize.py", prelude="")
    env = {"PYTHONPATH": "site", "OMP_NUM_THREADS": "2"}
    done = project.run("-n", 2, "--seed", 11, "script.py", env=env)
    assert done.returncode == 0, done.stderr
    (seen,) = set(project.shown("seen", 2))
    assert seen.endswith(", 2, 11, 2.0)")
    assert len(set(project.shown("importer", 2))) == 1


def test_a_variable_set_before_importing_torch_takes_effect(project):
    project.write("""
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        import torch
        show("seen", (torch.get_num_threads(), torch.initial_seed()))
    """)
    done = project.run("-n", 2, "--seed", 11, "script.py", env={"OMP_NUM_THREADS": "2"})
    assert done.returncode == 0, done.stderr
    assert project.shown("seen", 2) == ["(1, 11)"] * 2


def test_a_torch_that_fails_to_import_fails_at_the_scripts_line(project):
    project.write("raise ImportError('broken install')", "site/torch.py", prelude="")
    project.write("print('begun')\nimport torch", prelude="")
    done = project.run("-n", 2, "script.py", env={"PYTHONPATH": "site"})
    assert (done.returncode, done.stdout) == (1, "begun\n")
    assert 'script.py", line 2' in done.stderr
