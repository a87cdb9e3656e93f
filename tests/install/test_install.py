"""Installed away from the checkout, in each way that a user can, abreast does its main job.

The builds share one cargo target folder, and the environments borrow an installed torch. The git
install is of the last commit. `MATURIN_PEP517_ARGS="--profile dev"` makes the builds quicker.
"""

import os
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from launch import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PIP = (sys.executable, "-m", "pip", "--quiet")
BUILDING = {
    "env": {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))},
    "timeout": 3000,
}


def say(python, expression, **options):
    return run(python, "-c", f"print({expression})", **options).stdout.strip()


def install(source, folder):
    """Makes an environment with `source` in it, and returns its `bin`."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env/bin/python"
    run(*PIP, "--python", python, "install", "--no-deps", source, cwd=folder, **BUILDING)
    # A folder named in a .pth file has its own .pth files ignored, and so the checkout too.
    packages = "__import__('sysconfig').get_path('platlib')"
    Path(say(python, packages), "borrowed.pth").write_text(say(sys.executable, packages))
    assert Path(say(python, "__import__('abreast').__file__", cwd=folder)).is_relative_to(folder)
    return python.parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", dist, ROOT, **BUILDING)
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    dist = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "maturin", "sdist", "--out", dist, cwd=ROOT)
    return next(dist.glob("*.tar.gz"))


@pytest.fixture
def git():
    return f"git+{ROOT.as_uri()}"


def test_wheel_serves_every_python_and_carries_its_types_and_licences(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "-cp310-abi3-" in wheel.name
    assert {"abreast/py.typed", "abreast/_native/tracker.pyi"} <= set(names)
    assert {"LICENSE-APACHE", "LICENSE-MIT"} <= {Path(name).name for name in names}
    assert not [name for name in names if name.endswith(".pyc")]


def test_neither_the_sdist_nor_the_wheels_build_has_candle(sdist):
    with tarfile.open(sdist) as archive:
        names = archive.getnames()
    assert not [name for name in names if "candle" in name or name.endswith(".so")]
    built = run("cargo", "tree", "--package", "abreast-py", cwd=ROOT).stdout
    assert "abreast-core" in built and "candle" not in built


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_demo_runs_when_installed_from(source, request, tmp_path):
    commands = install(request.getfixturevalue(source), tmp_path)
    demo = run(commands / "abreast", "demo", "-n", 2, "--steps", 16, cwd=tmp_path)
    several = re.search(r"^ +2 +[\d.]+% .* (\S+)$", demo.stdout, re.MULTILINE)
    assert several and float(several[1]) < 1e-3, demo.stdout  # The losses' largest difference.
