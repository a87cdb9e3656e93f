"""The corpus comes out the same on a device that is not the CPU, and refuses to mix with it."""

import json
import sys
from pathlib import Path

import launch
import pytest
import sameness

HERE = Path(__file__).parent
# The device has no sparse tensors.
CASES = [
    path
    for path in sorted(launch.ROOT.glob("tests/corpus/cases/*.py"))
    if "sparse" not in path.stem
]


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.slow)])
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    launch.cases_on_workers(request.param, HERE / "on_device.py", "sim", folder, *CASES)
    return [json.loads(file.read_text()) for file in folder.glob("*.json")]


@pytest.mark.parametrize("case", [path.stem for path in CASES])
def test_script_gives_the_plain_result_with_its_work_split(outcomes, case):
    sameness.assert_same([rank[case] for rank in outcomes])
    assert outcomes[0][case].get("sum") or outcomes[0][case].get("gather")


def test_the_device_catches_a_mix_up():
    code = "import simulated, torch; torch.cat([torch.ones(2, device='sim'), torch.ones(2)])"
    done = launch.run(sys.executable, "-c", code, cwd=HERE, check=False)
    assert "on the CPU and the rest on sim" in done.stderr


def test_a_device_of_wrapper_tensors_gives_the_plain_result():
    assert launch.on_workers(2, HERE / "wrapper_device.py").stdout == "same\n"
