"""Ordinary training scripts, each with a trap for data parallelism, come out the same."""

from pathlib import Path

import pytest
import sameness

CASES = sorted(Path(__file__).parent.glob("cases/*.py"))
# It has no matrix product, which is how work is counted.
UNCOUNTED = {"sparse_embedding"}

MORE = "2 divided", "3 auto --unedited", "5 auto"
SLOW = [pytest.param(run, marks=pytest.mark.slow) for run in MORE]


@pytest.fixture(scope="module", params=["2 auto --unedited", "3 divided", *SLOW])
def outcomes(request, tmp_path_factory):
    (workers, state, *words), folder = request.param.split(), tmp_path_factory.mktemp("corpus")
    return sameness.outcomes(
        int(workers), [*words, *CASES], folder, flags=["--optimizer-state", state]
    )


@pytest.mark.parametrize("case", [path.stem for path in CASES])
def test_script_gives_the_plain_result_with_its_work_split(outcomes, case):
    sameness.assert_same(outcomes[case])
    assert case in UNCOUNTED or sameness.work_share(outcomes[case]) <= sameness.SPLIT
