"""A compiled model gives the result of the plain compiled script, and says how it runs."""

import shutil
from importlib.metadata import version
from pathlib import Path

import launch
import pytest
import sameness

HERE = Path(__file__).parent
CASES = HERE / "compiled_cases.py", HERE / "graph_cases.py"
CORPUS = sorted(HERE.parent.glob("corpus/cases/*.py"))
ON_ROWS = "is split, and runs compiled on each worker's rows"
UNCOMPILED = "is split, and runs uncompiled, because "
WHOLE = "runs compiled and whole, because "
JOINS = ON_ROWS + "; it joins them for "
BREAK_IN_A_LOOP = "bn_convnet branch_heads feature_hooks moe_router numpy_sampling trim_to_longest"
SAID = {
    "draws_of_the_backends_own": WHOLE + "its backend has random draws of its own",
    "max_rows": UNCOMPILED + "`max_rows`",
    "cond": WHOLE + "a share can't be taken through `cond`",
    "custom_operator": JOINS + "`cases::centred`\n",
    "reductions": JOINS + "`amax`\n",
    "all_pairs": JOINS + "`mm`, `cumsum`\n",
    "buffers": JOINS + "`copy_`\n",
    "changes_in_place": JOINS + "`a change in place`\n",
    "late_rescale": JOINS + "`max`\n",
    "encode_decode": "",  # It never calls the `forward` that is compiled.
    **dict.fromkeys(BREAK_IN_A_LOOP.split(), UNCOMPILED + "dynamo has given up"),
    "masked_batchnorm": UNCOMPILED + "it changes an input that is whole",
    "sparse_embedding": UNCOMPILED + "`embedding` has a sparse gradient",
}
SECOND_DERIVATIVES = {"gan", "maml"}
IS_OLDEST_TORCH = version("torch").startswith("2.11.")
if IS_OLDEST_TORCH:
    SAID["graph_break_and_recurrence"] = UNCOMPILED + "dynamo has given up"
with_inductor = [
    pytest.mark.slow,
    pytest.mark.timeout(7200),
    pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler"),
]


def check(name, ranks):
    sameness.assert_same(ranks)
    said = SAID.get(name, ON_ROWS + "\n")
    assert said in ranks[0]["said"]
    assert {"sum", "gather"}.isdisjoint(ranks[0]["traffic"]) == said.startswith(WHOLE)


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.slow)])
def outcomes(request, tmp_path_factory):
    return sameness.outcomes(request.param, CASES, tmp_path_factory.mktemp("compiled"))


@pytest.mark.parametrize("name", [name for path in CASES for name in sameness.case_names(path)])
def test_a_compiled_model_is_the_same_and_says_how_it_runs(name, outcomes):
    check(name, outcomes[name])


@pytest.fixture(scope="module", params=["aot_eager", pytest.param("inductor", marks=with_inductor)])
def corpus(request, tmp_path_factory):
    words = "--unedited", "--compile", request.param, *CORPUS
    return sameness.outcomes(2, words, tmp_path_factory.mktemp("corpus"), timeout=7200)


@pytest.mark.parametrize("name", [path.stem for path in CORPUS])
def test_the_unedited_corpus_with_every_model_compiled(name, corpus):
    if IS_OLDEST_TORCH:  # Its `compile()` does nothing to a model that is all torch's own layers.
        sameness.assert_same(corpus[name])
    elif name in SECOND_DERIVATIVES:
        error = corpus[name][0]["error"]
        assert error.startswith("in one process") and "double backward" in error
    else:
        check(name, corpus[name])


@pytest.mark.parametrize("workers", [pytest.param(n, marks=with_inductor) for n in (2, 3)])
def test_with_inductor(workers, tmp_path):
    outcomes = sameness.outcomes(workers, [HERE / "inductor_cases.py"], tmp_path, timeout=1800)
    for name, ranks in outcomes.items():
        check(name, ranks)


def test_the_trades_stay_compiled_and_a_long_compile_is_no_hang():
    flags = "--draws", "independent", "--batch-norm", "local", "--hang-timeout", "1s"
    said = launch.on_workers(2, HERE / "trades.py", flags=flags).stderr
    assert ON_ROWS in said and UNCOMPILED not in said and WHOLE not in said


def test_on_an_unknown_torch_it_runs_whole_with_one_line(tmp_path):
    script = launch.write(
        tmp_path,
        """
        import abreast
        import torch._dynamo.output_graph

        graph = torch._dynamo.output_graph.OutputGraph
        plainly = graph.call_user_compiler
        graph.call_user_compiler = lambda self, gm, inputs, new=None: plainly(self, gm, inputs)

        model, x = torch.nn.Linear(3, 4), torch.randn(6, 3)
        want = model(x)
        compiled = torch.compile(abreast.parallel(model), backend="aot_eager")
        compiled(x).sum().backward()
        torch.testing.assert_close(compiled(x), want)
        torch.testing.assert_close(model.bias.grad, torch.full((4,), 6.0))
        """,
    )
    said = launch.on_workers(2, script, flags=["--explicit"]).stderr
    assert said.count("compiled code will run whole") == 1
