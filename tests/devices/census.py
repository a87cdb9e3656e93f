"""Which operations would CUDA dispatch for real models, and can each be run on rows? Prints JSON.

The models run on fake `cuda` tensors, under autocast and a gradient scaler. The tracker follows the
batch through their forward. Backward meets no share, so it needs no rules.
"""

import json
from itertools import product
from unittest.mock import patch

import fused
import torch
import torch.nn.functional as F
from abreast._commands.doctor.models import WORKLOADS, Size
from abreast._engine.ops.following import Follower, NeedsCut, NotRowWise
from abreast._engine.ops.operation import FACTORIES, fates_of, operation, output_layout
from abreast._engine.tensor.layout import Layout, cut_spec
from abreast._engine.world import world
from abreast._values.arguments import tensors_among
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, ROWS = torch.device("cuda", 0), 14
BACKENDS = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
world.speeds = (1, 1, 1)


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.follower, self.split, self.joining = Follower(), set(), set()

    def cut(self, tensor, layout):
        spec = cut_spec(tensor.shape, tensor.stride(), tensor.dtype, CUDA, layout)
        self.follower.known[id(tensor)] = self.follower.of(tensor)._replace(spec=spec)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, kwargs = operation(func), kwargs or {}
        has_rows = any(map(self.follower.layout_of, tensors_among(args, kwargs)))
        if not (op.is_aten and has_rows) or op.name in FACTORIES:
            return func(*args, **kwargs)
        if op.is_view:
            try:
                return self.follower.run(func, args, kwargs)
            except (NotRowWise, NeedsCut):
                self.joining.add(op.name)
                return func(*args, **kwargs)
        plan, result = op.plan(args, kwargs, self.follower.layout_of), func(*args, **kwargs)
        if plan.reason or plan.joins:
            self.joining.add(op.name)
            return result
        self.split.add(op.name)
        results = result if isinstance(result, tuple | list) else [result]
        for index, out in enumerate(results[: len(fates_of(op, plan))]):
            if isinstance(out, torch.Tensor) and (layout := output_layout(plan, index)):
                self.cut(out, layout)
        return result


def take(model, loss_of, batch):
    with FakeTensorMode(allow_non_fake_inputs=True), Census() as census:
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                table.update({name: fake(t) for name, t in table.items() if t is not None})
        batch = {name: fake(tensor) for name, tensor in batch.items()}
        # As in a run, the batch is cut at the first layer.
        first = next(iter(batch.values()))
        census.cut(first, Layout.even(first.shape, 0))
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model, batch)
        assert torch.GradScaler().scale(loss) is not loss
    return {"split": sorted(census.split), "joining": sorted(census.joining)}


def fake(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)


def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    halves = [
        t.half() if t is not None and t.is_floating_point() else t
        for t in (query, key, value, attn_mask)
    ]
    return fused.attend(*halves, dropout_p, is_causal, **options)


found, size = {}, Size(depth=1)
with (
    patch.object(F, "scaled_dot_product_attention", attend),
    patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
):
    for (name, workload), backend in product(WORKLOADS.items(), BACKENDS):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, backend]):
            batch = workload.batch(size, ROWS, 13)
            found[f"{name}, {backend.name}"] = take(workload.model(size), workload.loss, batch)
    control = {"x": torch.ones(ROWS, 4)}
    found["control"] = take(torch.nn.Linear(4, 4), lambda m, b: m(b["x"]).cumsum(0), control)
print(json.dumps(found))
