"""Cases for the transports over torch.distributed. Every rank runs them all, and names each pass.

The GPU transport runs on CUDA if there are GPUs enough. Otherwise Gloo stands in for NCCL, and only
the engine and the cards' names differ.
"""

import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import abreast
import torch
from abreast._native import cluster
from abreast._transport import connect, gpu, self_test
from torch.utils._python_dispatch import TorchDispatchMode

FOLDER, DEVICE = Path(sys.argv[1]), torch.device(sys.argv[2])
host = connect().host
RANK, WORKERS = host.rank, host.workers
os.environ["XDG_CACHE_HOME"] = str(FOLDER)
if DEVICE.type == "cpu":
    gpu.card_of = lambda device: gpu.Card(f"card {RANK}", "cuda:0", False)
    # A child that imports torch takes seconds, so only one case has them.
    os.environ["ABREAST_SELF_TEST_TIMEOUT"] = "0"


def with_gpus():
    return gpu.WithGpus(host, "127.0.0.1", DEVICE.type)


LINKS = [host, with_gpus()]


def values(rank, count, dtype):
    numbers = torch.randint(8, (count,), generator=torch.Generator().manual_seed(rank))
    return (numbers * (1 + 1j) if dtype.is_complex else numbers).to(DEVICE, dtype)


def raised(kind, action):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def case_sums_of_every_dtype():
    names = [
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "uint8",
        "int16",
        "int64",
        "bool",
    ]
    for link in LINKS:
        for dtype in (getattr(torch, name) for name in names):
            for count in (0, 1, 70_001):
                link.sum(tensor := values(RANK, count, dtype), "a sum")
                terms = [values(rank, count, dtype) for rank in range(WORKERS)]
                assert torch.equal(tensor, sum(terms).to(dtype)), dtype
        # In bfloat16, 256 + 1 is 256.
        tensor = torch.tensor([1, 256, 1][RANK], dtype=torch.bfloat16, device=DEVICE)
        link.sum(tensor, "a sum in float32")
        assert tensor == (258 if WORKERS == 3 else 256)
    assert LINKS[1].route in ("NCCL", gpu.THROUGH_HOST if DEVICE.type == "cuda" else "")


def case_a_sum_for_one_worker():
    for link in LINKS:
        for root in range(WORKERS):
            bucket = values(RANK, 504, torch.float64).split([3, 501])
            link.start_sum(bucket, "a bucket", root).wait()
            terms = [values(rank, 504, torch.float64) for rank in range(WORKERS)]
            assert root != RANK or torch.equal(torch.cat(bucket), sum(terms))


def case_other_collectives_go_on_while_buckets_are_pending():
    for link in LINKS:
        buckets = [values(RANK, 50_004, torch.float64).split([3, 0, 50_001]) for _ in range(2)]
        pending = [link.start_sum(bucket, "a bucket") for bucket in buckets]
        link.sum(small := torch.ones(2, device=DEVICE), "meanwhile")
        assert link.exchange(b"%d" % RANK, "a vote") == [b"%d" % r for r in range(WORKERS)]
        for started, bucket in zip(pending[::-1], buckets[::-1], strict=True):
            started.wait(), started.wait()
            terms = [values(rank, 50_004, torch.float64) for rank in range(WORKERS)]
            assert torch.equal(torch.cat(bucket), sum(terms)) and small[0] == WORKERS


def case_even_and_uneven_shares_are_joined_along_any_axis():
    for link in LINKS:
        for rows in ([5, 0, 9][:WORKERS], [2] * WORKERS):
            for outer, inner in [(1, 1), (4, 3), (0, 2)]:
                whole = torch.arange(outer * sum(rows) * inner, dtype=torch.int16, device=DEVICE)
                whole = whole.view(outer, sum(rows), inner)
                share, into = whole.split(rows, 1)[RANK].contiguous(), torch.empty_like(whole)
                link.gather(share, into, outer, [count * inner for count in rows], "a join")
                assert torch.equal(into, whole)


def case_broadcasts_and_messages_have_any_size_and_strides():
    for link in LINKS:
        link.broadcast(tensor := values(RANK, 12, torch.float64).view(3, 4).t(), "weights", root=1)
        assert torch.equal(tensor.t().flatten(), values(1, 12, torch.float64))
        messages = [b"", b"x" * 100_000, b"\0" * 241][:WORKERS]
        assert link.exchange(messages[RANK], "messages") == messages
        for length in range(cluster.MESSAGE_BYTES - 20, cluster.MESSAGE_BYTES + 2):
            messages = [bytes([rank]) * length for rank in range(WORKERS)]
            assert link.exchange(messages[RANK], "at the limit") == messages


def case_tags_and_short_messages_need_no_ring():
    with patch.object(host, "_group", None):
        host.barrier("before a sum on the GPU")
        assert host.exchange(b"%d" % RANK, "a vote") == [b"%d" % r for r in range(WORKERS)]


def case_a_long_message_that_changes_on_its_way_is_not_handed_on():
    broadcast = host._group.broadcast

    def garble(tensor, root):
        broadcast(tensor, root)
        tensor[-1] += 1

    with patch.object(host._group, "broadcast", garble), patch.object(host, "_loss", ""):
        message = bytes(100_000 * (RANK == 1))
        error = raised(abreast.WorkerLost, lambda: host.exchange(message, "a pickle"))
    assert "worker 1 on " in str(error) and "what it did not sign" in str(error)


def case_neither_a_dispatch_mode_nor_autograd_sees_a_collective():
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    for link in LINKS:
        tensors = [torch.ones(3, device=DEVICE, requires_grad=True) for _ in range(2)]
        with torch.inference_mode():
            frozen = torch.ones(3, device=DEVICE)
        with Refuse():
            link.start_sum([*tensors, frozen], "a bucket").wait()
            link.sum(tensors[0], "a sum")
        assert [t[0].item() for t in (*tensors, frozen)] == [WORKERS**2, WORKERS, WORKERS]
        assert [tensor._version for tensor in tensors] == [0, 0]


def case_a_mismatch_is_found_on_the_host_and_changes_nothing():
    for link in LINKS:
        tensor = torch.ones(512 if RANK == 1 else 256, device=DEVICE)
        error = raised(abreast.OutOfStep, lambda: link.sum(tensor, "the gradient"))  # noqa: B023
        assert all(tag.startswith("the gradient") for tag in error.tags)
        assert all(words in str(error) for words in ("[512]", "[256]", "engine_cases.py:"))
        link.sum(tensor[:2], "the gradient")
        assert tensor[:3].tolist() == [WORKERS, WORKERS, 1]


def case_two_workers_on_one_card_are_an_error_unless_asked_for():
    own = gpu.card_of
    gpu.card_of = lambda device: gpu.Card(f"card {RANK // 2}", "cuda:0", False)
    asked = os.environ.pop("ABREAST_SHARE_DEVICES", "")
    tensor = torch.ones(1, device=DEVICE)
    error = raised(abreast.AbreastError, lambda: with_gpus().sum(tensor, "a sum"))
    assert "workers 0, 1 are all on one GPU, cuda:0" in str(error)
    os.environ["ABREAST_SHARE_DEVICES"] = "True"
    (link := with_gpus()).sum(tensor, "a sum")
    assert (link.route, tensor.item()) == (gpu.THROUGH_HOST, WORKERS)
    gpu.card_of, os.environ["ABREAST_SHARE_DEVICES"] = own, asked


def case_a_self_test_that_hangs_is_repeated_without_peer_to_peer():
    if DEVICE.type != "cpu":
        return
    # A child of rank 1 hangs in its first sum, as a kernel does that waits for a lost write.
    self_test._CHILD = (
        "import os, signal; from abreast._transport import group, self_test\n"
        f"if {RANK} == 1 and 'NCCL_P2P_DISABLE' not in os.environ:\n"
        "    group.Group.start_sum = lambda *_: signal.pause()\n"
        "self_test.main()"
    )
    trial = self_test._trial
    # The second trial gets all the time that a loaded machine may need.
    self_test._trial = lambda *args: trial(*args[:-1], 300 if args[-2] else args[-1])
    os.environ["ABREAST_SELF_TEST_TIMEOUT"] = "1"
    (link := with_gpus()).sum(tensor := torch.ones(1), "a sum")
    assert (link.route, tensor.item()) == ("NCCL without peer-to-peer", WORKERS)
    assert os.environ["NCCL_P2P_DISABLE"] == "1" and not any(FOLDER.rglob("nccl-passed/*"))
    link.close()


def case_a_worker_that_is_stopped_past_the_link_timeout_is_not_lost():
    pid = int(host.exchange(b"%d" % os.getpid(), "finding the lead")[0])
    if RANK == 1:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(3)
        os.kill(pid, signal.SIGCONT)
    host.barrier("after the pause")


def case_a_killed_worker_is_named_by_all_others():
    if DEVICE.type != "cpu":
        return LINKS[1].close()
    if RANK == WORKERS - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        error = raised(abreast.WorkerLost, lambda: host.sum(torch.ones(1), "the loss"))
        assert f"cause: worker {WORKERS - 1} on " in str(error) and "the loss" in str(error), error


for name, case in list(globals().items()):
    if name.startswith("case_"):
        case()
        print(name, flush=True)
