"""The private parts of torch.distributed's engines."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from abreast._compat.checks import expect_members, relied_on

with relied_on():
    default_store = dist.distributed_c10d._get_default_store
    _Gloo: Any = dist.ProcessGroupGloo
    expect_members(_Gloo, "_Options _allgather_base")
    expect_members(_Gloo._Options, "_devices _timeout")


def nccl_options(engine: Any, timeout: timedelta) -> Any:
    expect_members(engine.Options, "_timeout")
    options = engine.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return options


def gloo_options(device: Any, timeout: timedelta) -> Any:
    options = _Gloo._Options()
    options._devices, options._timeout = [device], timeout
    return options


def set_timeout(backend: Any, timeout: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


def gather_into(backend: Any, whole: Tensor, own: Tensor) -> dist.Work:
    return backend._allgather_base(whole, own)
