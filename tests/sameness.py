"""Runs cases plainly and in parallel in one launch, and reports how the two differ.

A case is a function of `wrap` that returns a dict of tensors; `wrap.model` and `wrap.loader` are
abreast's or the identity. A file's cases are its `run`, or its functions named `case_*`.

    abreast run -n 3 tests/sameness.py FILE[::CASE]...
"""

import argparse
import contextlib
import importlib.util
import io
import json
import sys
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import launch

TOLERANCE = 1e-9
SPLIT = 0.8  # A case is split if in some step no worker does more of the matrix work than this.


def case_names(path):
    """Read from the source, so that collecting tests imports no torch."""
    heads = [line for line in Path(path).read_text().splitlines() if line.startswith("def ")]
    names = [head[4:].split("(")[0] for head in heads]
    return [name[5:] for name in names if name.startswith("case_")] or [Path(path).stem]


def outcomes(workers, paths, folder, flags=()):
    """For each case, every worker's outcome."""
    launch.on_workers(workers, __file__, "--into", folder, *paths, flags=flags)
    ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(workers)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def assert_same(ranks):
    for outcome in ranks:
        assert "error" not in outcome, outcome["error"]
        assert outcome["gap"] <= outcome["tolerance"], f"{outcome['worst']}: {outcome['gap']:.2e}"


def work_share(ranks):
    steps = zip(ranks[0]["plain_work"], *(rank["work"] for rank in ranks), strict=True)
    return min((max(parts) / whole for whole, *parts in steps if whole), default=1.0)


def _count_work(case, wrap):
    """The matrix and convolution operations of each batch of a loader, or of the whole case."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    steps = [0]

    class Work(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(t.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for t in types):
                return NotImplemented  # Let a share unwrap first, so that real shapes count.
            with torch._C.DisableTorchFunction():
                out = func(*args, **(kwargs or {}))
            if count := flop_registry.get(func._overloadpacket):
                steps[-1] += count(*args, **(kwargs or {}), out_val=out)
            return out

    class Marked:
        def __init__(self, loader):
            self.loader = wrap.loader(loader)

        def __len__(self):
            return len(self.loader)

        def __getattr__(self, name):
            return getattr(self.loader, name)

        def __iter__(self):
            for batch in self.loader:
                steps.append(0)
                yield batch

    with Work():
        _call(case, SimpleNamespace(**{**vars(wrap), "loader": Marked}))
    return steps


def _call(case, wrap):
    import torch

    torch.manual_seed(0)
    values = case(wrap)
    return {key: torch.as_tensor(v).detach().to_dense().clone() for key, v in values.items()}


def distance(want, got):
    """The largest difference, relative where values are above 1, and the key that has it."""
    import torch

    if want.keys() != got.keys():
        return float("inf"), f"keys {want.keys() ^ got.keys()}"
    gaps = [(0.0, "nothing")]
    for key, a in want.items():
        b = got[key]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return float("inf"), f"{key} is {b.dtype}{b.shape}, not {a.dtype}{a.shape}"
        if a.numel():
            a, b = (t.to(torch.promote_types(t.dtype, torch.float64)) for t in (a, b))
            gap = (a - b).abs() / a.abs().nan_to_num(0, 0).max().clamp(min=1)
            gap = torch.where((a == b) | (a.isnan() & b.isnan()), 0.0, gap)
            gaps.append((float(gap.nan_to_num(float("inf")).max()), key))
    return max(gaps)


def compiled(case):
    """For a case that compiles. Its plain side's graphs go to the backend as they are."""

    def run(wrap):
        import torch._dynamo
        from abreast import _report
        from abreast._engine.compiled import graph

        torch._dynamo.reset()
        _report._said.clear()  # Each line is told once a run, and many cases have the same.
        with mock.patch.object(graph, "_divides", lambda: wrap.is_parallel):
            return case(wrap)

    run.counts_work = False  # Dynamo compiles nothing under a dispatch mode.
    return run


def with_every_model_compiled(case, backend):
    def run(wrap):
        def model(module, **options):
            module = wrap.model(module, **options)
            module.compile(backend=backend)
            return module

        return case(SimpleNamespace(**{**vars(wrap), "model": model}))

    return compiled(run)


def outcome_of(case, options, is_unedited=False):
    import abreast
    from abreast._engine import peers
    from abreast._place import alone

    plain = SimpleNamespace(model=lambda m, **_: m, loader=lambda dl: dl, is_parallel=False)
    parallel = SimpleNamespace(
        model=partial(abreast.parallel, **options), loader=abreast.loader, is_parallel=True
    )
    plain.in_chunks = parallel.in_chunks = bool(options)
    parallel, apart = (plain, alone) if is_unedited else (parallel, contextlib.nullcontext)
    said = io.StringIO()
    try:
        with apart():
            want = _call(case, plain)
        assert want, "the case returned nothing to compare"
        peers.traffic.clear()
        with contextlib.redirect_stderr(said):
            gap, worst = distance(want, _call(case, parallel))
        outcome = {"gap": gap, "worst": worst, "tolerance": getattr(case, "tolerance", TOLERANCE)}
        outcome |= {"said": said.getvalue(), "traffic": dict(peers.traffic)}
        if getattr(case, "counts_work", True) and not options:
            with apart():
                outcome["plain_work"] = _count_work(case, plain)
            outcome["work"] = _count_work(case, parallel)
    except Exception:
        return {"error": traceback.format_exc()}
    return outcome


def main():
    import abreast
    import torch

    parser = argparse.ArgumentParser()
    parser.add_argument("--into", type=Path)
    parser.add_argument("--max-rows", type=int)
    parser.add_argument("--unedited", action="store_true", help="wrap nothing")
    parser.add_argument("--compile", metavar="BACKEND", help="compile every model")
    parser.add_argument("files", nargs="+")
    given = parser.parse_args()
    folder, options = given.into, {"max_rows": given.max_rows} if given.max_rows else {}
    results = {}
    if not given.unedited:
        abreast.parallel(torch.nn.Identity())  # From here on, no other model is made parallel.
    for argument in given.files:
        path, _, chosen = argument.partition("::")
        sys.path.insert(0, str(Path(path).parent))
        spec = importlib.util.spec_from_file_location(Path(path).stem, path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for name in chosen.split(",") if chosen else case_names(path):
            case = getattr(module, f"case_{name}", None) or module.run
            if given.compile:
                case = with_every_model_compiled(case, given.compile)
            result = results[name] = outcome_of(case, options, given.unedited)
            if "error" in result:
                print(f"{name:28} {result['error']}")
                continue
            verdict = (
                "same" if result["gap"] <= result["tolerance"] else f"DIFFERS {result['worst']}"
            )
            share = f"{work_share([result]):.2f}" if "work" in result else "-"
            print(f"{name:28} {verdict} {result['gap']:.0e}, the lead's work {share}")
            print(result["said"], end="")
    if folder:
        (folder / f"{abreast.rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
