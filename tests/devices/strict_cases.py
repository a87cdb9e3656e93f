"""Runs on the strict device, and writes to FOLDER what each worker found.

    abreast run -n 3 tests/devices/strict_cases.py FOLDER DEPTH

Cases that only a GPU could otherwise show; some again without what mends them; real architectures.
"""

import contextlib
import io
import json
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import abreast
import strict
import torch
from abreast._commands.doctor import sameness as architectures
from abreast._commands.doctor.models import Size
from abreast._engine.grads import repeats
from abreast._engine.ops.kernels import conversions, draws
from abreast._engine.tensor import layout
from abreast._engine.world import dispatcher
from abreast._loader import upload

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "gpu")]
import cuda_cases
import sameness

NEED_CUDA = {"autocast", "a_side_stream", "a_gradient_scaler", "buckets_that_start_during_backward"}
NEED_CUDA |= {"weights_on_two_streams", "batch_norm_of_a_transposed_input_without_cudnn"}
FAULTS = {
    "cudnn_attention_with_a_mask_that_is_whole": patch.object(layout, "_ALIGNMENT", 1),
    "a_copy_to_the_host_that_does_not_block": patch.object(conversions, "_at_once", lambda _: None),
    "a_table_outside_the_model_has_the_leads_bits": patch.object(repeats, "take_the_leads"),
    "flash_attention_with_dropout": patch.object(draws, "fused_attention"),
}


def outcome(name, fault=None):
    case = getattr(cuda_cases, f"case_{name}")
    case.counts_work = False
    dispatcher.forget_plans()
    with fault or contextlib.nullcontext():
        return sameness.outcome_of(case, sameness.reference_of(case, {}), {})


def bytes_sent(use, steps=4):
    """For each batch of a loader. `use(batch, step)` moves it to the device."""
    batches = [[torch.randn(6, 1 << 18), torch.arange(6)] for _ in range(steps)]
    sent = []

    class Loader:
        def __iter__(self):
            return ([tensor.clone() for tensor in batch] for batch in batches)

    # Between GPUs nothing would pass through the host.
    gather = abreast._transport.connect().gather

    def between_devices(local, into, *more):
        gather(strict._to_host(local), strict._to_host(into), *more)

    strict.counts.clear()
    with (
        patch.object(upload, "pays", lambda link: True),
        patch.object(abreast._transport.connect(), "gather", between_devices),
    ):
        for step, (x, _) in enumerate(abreast.loader(Loader())):
            assert len(x) == x.shape[0] == 6
            moved = use(x, step)
            sent.append(round(strict.counts["bytes sent"] / x.nbytes, 2))
            assert type(x) is type(moved) is torch.Tensor and moved.device == strict.DEVICE
            assert torch.equal(moved.cpu(), use(batches[step][0], step).cpu())
            strict.counts.clear()
    return sent


def edited_from_the_third(x, step):
    if step >= 2:
        x.numpy()[0] = step
    return x.to("sim")


def contracts():
    """Those that no worker can break, since torch chooses and runs the kernel on real rows."""
    aten, heads = torch.ops.aten, torch.randn(3, 1, 2, 13, 8, device="sim").bfloat16()
    forward = aten._scaled_dot_product_efficient_attention
    (out, *saved), again = (forward(*heads, None, True) for _ in range(2))

    def backward(out):
        given = heads[0], *heads, None, out, *saved, 0.0, [True] * 4
        return aten._scaled_dot_product_efficient_attention_backward(*given)[0]

    found = {
        "seeds without dropout repeat": all(map(torch.equal, saved[1:], again[2:])),
        "backward reads `out` by its strides": torch.equal(
            backward(out), backward(out.contiguous())
        ),
    }
    try:
        forward(*heads[:, :0], None, True)
    except RuntimeError as error:
        found["an empty batch"] = str(error)
    return found


abreast.parallel(torch.nn.Identity())  # From here on, no other model is made parallel.
folder, depth = Path(sys.argv[1]), int(sys.argv[2])
names = [name for name in sameness.case_names(cuda_cases.__file__) if name not in NEED_CUDA]
found = {
    "cases": {name: outcome(name) for name in names},
    "faults": {name: outcome(name, fault) for name, fault in FAULTS.items()},
    "contracts": contracts(),
    "sent": {
        "moved": bytes_sent(lambda x, _: x.to("sim", non_blocking=True)),
        "edited": bytes_sent(edited_from_the_third, 5),
        "by one": bytes_sent(lambda x, _: (x if abreast.rank() else x + 0).to("sim")),
    },
}
dispatcher.forget_plans()
with contextlib.redirect_stderr(io.StringIO()) as said:
    compared = architectures.compare(strict.DEVICE, Size(depth=depth), ["float32", "bfloat16"])
    found["models"] = [asdict(each) | {"verdict": each.verdict} for each in compared]
found["said"] = said.getvalue()
(folder / f"{abreast.rank()}.json").write_text(json.dumps(found))
