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
import pickle
import shutil
import sys
import tempfile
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


def outcomes(workers, paths, folder, **options):
    """For each case, every worker's outcome."""
    launch.cases_on_workers(workers, __file__, "--into", folder, *paths, **options)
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
    dense = {key: torch.as_tensor(value).detach().to_dense() for key, value in values.items()}
    return {
        key: torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t) for key, t in dense.items()
    }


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
        from abreast._engine.compiled import graph
        from abreast._runtime import report
        from abreast._runtime.place import is_alone

        torch._dynamo.reset()
        report._said.clear()  # Each line is told once a run, and many cases have the same.
        with mock.patch.object(graph, "_divides", lambda: not is_alone()):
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


def _plain(options):
    same = {"model": lambda model, **_: model, "loader": lambda loader: loader}
    return SimpleNamespace(**same, is_parallel=False, in_chunks=bool(options))


def _counts_work(case, options):
    return getattr(case, "counts_work", True) and not options


def reference_of(case, options):
    try:
        want = _call(case, _plain(options))
        assert want, "the case returned nothing to compare"
        return want, _count_work(case, _plain(options)) if _counts_work(case, options) else None
    except Exception:
        return f"in one process: {traceback.format_exc()}"


def references(cases, options):
    """By name. Each is made by the first worker to have time for it."""
    import abreast
    from abreast._engine import peers
    from abreast._runtime.place import alone

    folder = Path(abreast.once(tempfile.mkdtemp))
    with alone():
        for name, case in cases.items():
            with contextlib.suppress(FileExistsError):
                (folder / name).mkdir()
                (folder / name / "made").write_bytes(pickle.dumps(reference_of(case, options)))
    peers.exchange(b"", "making the references")
    with alone():
        found = {name: pickle.loads((folder / name / "made").read_bytes()) for name in cases}
    peers.exchange(b"", "reading them")
    abreast.once(shutil.rmtree, folder)
    return found


def outcome_of(case, reference, options, is_unedited=False):
    import abreast
    from abreast._engine import peers

    if isinstance(reference, str):
        return {"error": reference}
    (want, plain_work), parallel, said = reference, _plain(options), io.StringIO()
    if not is_unedited:
        parallel.model, parallel.loader = partial(abreast.parallel, **options), abreast.loader
        parallel.is_parallel = True
    try:
        peers.traffic.clear()
        with contextlib.redirect_stderr(said):
            gap, worst = distance(want, _call(case, parallel))
        outcome = {"gap": gap, "worst": worst, "tolerance": getattr(case, "tolerance", TOLERANCE)}
        outcome |= {"said": said.getvalue(), "traffic": dict(peers.traffic)}
        if _counts_work(case, options):
            outcome |= {"plain_work": plain_work, "work": _count_work(case, parallel)}
    except Exception:
        return {"error": traceback.format_exc()}
    return outcome


def cases_in(files, backend):
    for argument in files:
        path, _, chosen = argument.partition("::")
        sys.path.insert(0, str(Path(path).parent))
        spec = importlib.util.spec_from_file_location(Path(path).stem, path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for name in chosen.split(",") if chosen else case_names(path):
            case = getattr(module, f"case_{name}", None) or module.run
            yield name, with_every_model_compiled(case, backend) if backend else case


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
    if not given.unedited:
        abreast.parallel(torch.nn.Identity())  # From here on, no other model is made parallel.
    cases, results = dict(cases_in(given.files, given.compile)), {}
    for name, reference in references(cases, options).items():
        result = results[name] = outcome_of(cases[name], reference, options, given.unedited)
        if "error" in result:
            print(f"{name:28} {result['error']}")
            continue
        verdict = "same" if result["gap"] <= result["tolerance"] else f"DIFFERS {result['worst']}"
        share = f"{work_share([result]):.2f}" if "work" in result else "-"
        print(f"{name:28} {verdict} {result['gap']:.0e}, the lead's work {share}")
        print(result["said"], end="")
    if folder:
        (folder / f"{abreast.rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
