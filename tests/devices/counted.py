"""A transport that moves nothing and counts everything, so that one process is the lead of many.

Import it before abreast has joined a run. Values come out wrong; shapes and costs are right.
"""

import os
from collections import Counter

from abreast import _transport
from abreast._runtime.place import place


class Counted(_transport.Transport):
    def __init__(self, workers):
        self.rank, self.workers, self.counts = 0, workers, Counter()

    def _count(self, kind, tensors):
        side = "host" if tensors[0].is_cpu else "device"
        self.counts[f"{side} collectives"] += 1
        self.counts[f"{kind} bytes"] += sum(tensor.nbytes for tensor in tensors)

    def sum(self, tensor, tag):
        self._count("sum", [tensor])

    def start_sum(self, tensors, tag, root=None):
        self._count("gradient" if root is None else "owned gradient", tensors)
        return self

    def wait(self):
        pass

    def gather(self, local, into, outer, counts, tag):
        self._count("gather", [into])
        if len(set(counts)) == 1:
            into.data.view(outer, len(counts), -1).copy_(local.data.view(outer, 1, -1))
        else:
            into.data.fill_(1)

    def broadcast(self, tensor, tag, root=0):
        self._count("broadcast", [tensor])

    def exchange(self, message, tag):
        self.barrier(tag)
        return [message] * self.workers

    def barrier(self, tag):
        self.counts["host meetings"] += 1


def lead(workers):
    os.environ.update(ABREAST_RANK="0", ABREAST_WORKERS=str(workers), ABREAST_DEVICE="cpu")
    place.cache_clear()
    link = Counted(workers)
    _transport._inherited = lambda: link
    return link
