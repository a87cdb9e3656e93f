"""Whatever its loop, a resumed run is exact or says that it isn't, and never cries wolf."""

import json
from collections import Counter

import composed_loops
import pytest
from launch import on_workers, plain

CASES_A_LAUNCH = 400


def results(folder, phase):
    files = folder.glob(f"{phase}-*.json")
    return {int(seed): r for file in files for seed, r in json.loads(file.read_text()).items()}


def verdict(case, expected, stopped, resumed):
    said = stopped["said"] + resumed["said"]
    pairs = zip(resumed["weights"] or [], expected["weights"], strict=False)
    is_exact = bool(resumed["weights"]) and all(abs(a - b) < 1e-9 for a, b in pairs)
    if "refused: " in said:
        return "refused" if case.outer == "forgotten" else "WRONGLY REFUSED"
    if is_exact:
        return "FALSE WARNING" if "warning" in said else "exact"
    if case.is_wrapped and not case.has_mistake:
        return "WRAPPED AND NOT EXACT"
    return "warned" if "warning" in said else "unchecked" if "unchecked" in said else "SILENT"


def judge(folder, seeds, stop_counts):
    plain_, stopped, resumed = (results(folder, each) for each in ("plain", "stop", "resume"))
    counts, faults = Counter(), []
    for seed in seeds:
        case = composed_loops.Case.draw(seed, stop_counts)
        counts[word := verdict(case, plain_[seed], stopped[seed], resumed[seed])] += 1
        if word.isupper():
            faults.append(f"{word}: {seed} {case}\n{stopped[seed]['said']}{resumed[seed]['said']}")
    return counts, faults


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first", range(0, 2000, CASES_A_LAUNCH))
def test_none_of_2000_composed_loops_is_silently_different(first, tmp_path):
    seeds, stop_counts = list(range(first, first + CASES_A_LAUNCH)), [1, 2, 3]
    words = composed_loops.__file__, tmp_path, seeds, stop_counts
    for count in stop_counts[1:]:
        on_workers(count, *words, "stop", flags=["--seed", 1], timeout=1800)
    plain(*words, "plain", "stop", "resume", timeout=1800)
    for count in (2, 3):
        on_workers(count, *words, "resume", flags=["--seed", 1], timeout=1800)

    counts, faults = judge(tmp_path, seeds, stop_counts)
    print(dict(counts))
    assert not faults, "\n".join(faults[:20])
    assert counts["exact"] > len(seeds) / 2 and counts["warned"] > len(seeds) / 30
