"""Runs corpus cases on a device, plainly and in parallel, and reports how the two differ.

    abreast run -n 3 tests/devices/on_device.py DEVICE FOLDER CASE.py...

The cases name no device, so what they create is put there for them. What abreast creates is not:
a tensor that it leaves on the CPU by mistake makes the case fail.
"""

import importlib.util
import json
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import abreast
import torch
from abreast._engine import peers
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only

sys.path.append(str(Path(__file__).parents[1]))
import sameness

OTHERS_OWN = (abreast.__path__[0], torch.utils.data.__path__[0], torch.optim.__path__[0])


class Placing(TorchFunctionMode):
    def __init__(self, device, file):
        super().__init__()
        self.device, self.file = device, file

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_factory = func in _device_constructors() or func is torch.normal
        if is_factory and kwargs.get("device") is None and self._is_for_the_case():
            kwargs = kwargs | {"device": self.device}
        elif func is torch._pack_padded_sequence:
            args = args[0], args[1].cpu(), *args[2:]
        return func(*args, **kwargs)

    def _is_for_the_case(self):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith((self.file, *OTHERS_OWN)):
            frame = frame.f_back
        return frame is not None and frame.f_code.co_filename == self.file


class Moving:
    """A loader whose batches are all on the device, with what collation has made."""

    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __len__(self):
        return len(self.loader)

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def __iter__(self):
        for batch in self.loader:
            yield tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), batch)


def values_of(case, device, wrap_model):
    def place(model):
        assert {p.device.type for p in model.parameters()} == {device}
        return wrap_model(model)

    with Placing(device, case.__file__):
        values = case.run(
            SimpleNamespace(model=place, loader=lambda loader: Moving(loader, device))
        )
    return {name: value.detach().to_dense().cpu().clone() for name, value in values.items()}


def outcome(path, device):
    spec = importlib.util.spec_from_file_location(path.stem, path.resolve())
    case = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    try:
        want = abreast.once(values_of, case, device, lambda model: model)
        peers.traffic.clear()
        gap, worst = sameness.distance(want, values_of(case, device, abreast.parallel))
    except Exception:
        return {"error": traceback.format_exc()}
    return {"gap": gap, "worst": worst, "tolerance": sameness.TOLERANCE, **peers.traffic}


def main(device, folder, *paths):
    if device == "sim":
        import strict  # noqa: F401
    outcomes = {}
    for path in map(Path, paths):
        outcomes[path.stem] = outcome(path, device)
        # After each case, so that a crash leaves a trace of how far the run came.
        Path(folder, f"{abreast.rank()}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
