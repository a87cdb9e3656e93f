"""Keeps each worker on its own GPU, whatever a script written for one GPU says of devices."""

import os
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from abreast._compat.cpython import Environ, change_environment_to
from abreast._compat.imports import after_import
from abreast._runtime.report import note, script_line

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_SUCH_CARD = ("invalid device ordinal", "Invalid device id", "device_count() is 1")


def has_driver() -> bool:
    """Whether the kernel offers a GPU: AMD's, NVIDIA's, or either through WSL."""
    return any(Path("/dev", node).exists() for node in ("kfd", "nvidiactl", "dxg"))


def keep_own_card() -> None:
    """For a worker of `abreast run`, which is shown one card: the one that it has leased."""
    if descriptor := os.environ.pop("ABREAST_LEASE_FD", None):
        _keep_from_children(int(descriptor))
    if os.environ.get("ABREAST_DEVICE") == "cuda":
        _explain_other_cards()
    # CPU workers on a machine with GPUs are shown none, and must not take one either.
    if os.environ.get("ABREAST_DEVICE") == "cuda" or has_driver():
        change_environment_to(_Environment)


def make_current(local_rank: int) -> None:
    """For a rank of another launcher, which sees all of its machine's cards.

    They stay visible, as the script may pick its own by `LOCAL_RANK`. This only changes what plain
    "cuda" means, and does so when CUDA starts.
    """

    def choose(torch: ModuleType) -> None:
        if not torch.cuda.is_initialized():
            from abreast._compat.tensors import when_cuda_starts

            cuda = torch.cuda
            when_cuda_starts(lambda: cuda.set_device(local_rank % cuda.device_count()))

    after_import("torch", choose)


class _Environment(Environ[str]):
    """Ignores a script's choice of GPUs, which would put all workers on the same one."""

    def __setitem__(self, name: str, value: str) -> None:
        # A script that wants no GPU at all may have its way.
        if name not in _VISIBLE or str(value).strip() in ("", "-1", self.get(name)):
            super().__setitem__(name, value)
        else:
            self._decline(name)

    def __delitem__(self, name: str) -> None:
        if name in _VISIBLE and name in self:
            self._decline(name)
        else:
            super().__delitem__(name)

    def clear(self) -> None:
        for name in set(self).difference(_VISIBLE):
            del self[name]

    def _decline(self, name: str) -> None:
        note(
            f"{name} is left as it is at {script_line()}, so that each worker keeps its own "
            "device; choose GPUs with `abreast run --devices`"
        )


def _keep_from_children(lease: int) -> None:
    """A loader process that outlived its worker would keep the GPU leased."""
    os.set_inheritable(lease, False)
    held = [lease]

    def let_go() -> None:
        if held:  # In a grandchild, the number may be another file's.
            os.close(held.pop())

    os.register_at_fork(after_in_child=let_go)


def _explain_other_cards() -> None:
    show = sys.excepthook

    def explain(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        show(kind, error, trace)
        if any(words in str(error) for words in _NO_SUCH_CARD):
            print(
                "hint: each worker sees only its own GPU, as `cuda:0`, and the script names "
                'another. Write "cuda" or `abreast.device()`, also as `map_location`, and choose '
                "GPUs with `abreast run --devices`",
                file=sys.stderr,
            )

    sys.excepthook = explain
