"""Ordinary training scripts, each with a trap for data parallelism, come out the same."""

from pathlib import Path

import pytest
import sameness

CASES = sorted(Path(__file__).parent.glob("cases/*.py"))
# It has no matrix product, which is how work is counted.
UNCOUNTED = {"sparse_embedding"}


SLOW = [pytest.param(run, marks=pytest.mark.slow) for run in ("2", "3 --unedited", "5")]


@pytest.fixture(scope="module", params=["2 --unedited", "3", *SLOW])
def outcomes(request, tmp_path_factory):
    workers, *flags = request.param.split()
    return sameness.outcomes(int(workers), [*flags, *CASES], tmp_path_factory.mktemp("corpus"))


@pytest.mark.parametrize("case", [path.stem for path in CASES])
def test_script_gives_the_plain_result_with_its_work_split(outcomes, case):
    sameness.assert_same(outcomes[case])
    assert case in UNCOUNTED or sameness.work_share(outcomes[case]) <= sameness.SPLIT
