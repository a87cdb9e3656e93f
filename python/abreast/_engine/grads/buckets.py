"""Sums gradients over the workers in buckets, beside backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._compat.tensors import flatten, is_zero_tensor, unflatten
from abreast._engine import meter, peers
from abreast._engine.world import Backward, world
from abreast._transport import Pending

BUCKET_BYTES = {True: 1 << 20, False: 25 << 20}
"""By whether it is on the host, where a small one is still in cache. A GPU's hides the latency."""

# On the host a term of this size is summed where it lies. Copying it would cost more than the sum.
IN_PLACE_BYTES = 256 << 10
shared_sizes: set[int] = set()
"""A term with so many elements may be the very tensor that autograd also hands to another node."""


class Bucket:
    """Terms of one dtype and device that are summed together."""

    def __init__(self, owner: int | None) -> None:
        self.owner = owner
        """The one worker that needs the sums, if not all do."""
        self.terms: list[Any] = []
        """Replaced by their sums, and then by None as those are taken."""
        self.nbytes = 0
        self.pending: Pending | None = None
        self.streams: set[Any] = set()
        """Those on which the terms were computed; later, the one that has waited for the sum."""

    def _follow_streams(self) -> None:
        """Autograd orders only the nodes that depend on one another."""
        if self.streams and (others := self.streams - {stream := torch.cuda.current_stream()}):
            for other in others:
                stream.wait_stream(other)
            for term in self.terms:
                if term is not None:
                    term.record_stream(stream)

    def start(self, must_copy: bool = False) -> None:
        self._follow_streams()
        self.streams.clear()
        terms = self.terms
        limit = IN_PLACE_BYTES if terms[0].is_cpu and not must_copy else self.nbytes + 1
        alone = [n for n, term in enumerate(terms) if term.nbytes >= limit]
        places: set[int] = set()
        for n in alone:
            term = terms[n].resolve_conj()
            is_shared = term.numel() in shared_sizes or term.data_ptr() in places
            if is_shared or is_zero_tensor(term) or not term.is_contiguous():
                term = term.clone(memory_format=torch.contiguous_format)
            terms[n] = term
            places.add(term.data_ptr())
        parts = [terms[n] for n in alone]
        if len(alone) < len(terms):
            packed = [term for term in terms if term.nbytes < limit] if alone else terms
            flat = (
                flatten(packed) if len(packed) > 1 else packed[0].resolve_conj().flatten().clone()
            )
            sums = iter(unflatten(flat, packed))
            self.terms = (
                [t if t.nbytes >= limit else next(sums) for t in terms] if alone else [*sums]
            )
            parts.append(flat)
        tag = f"summing {len(terms)} gradients, from {_name(terms[0])} to {_name(terms[-1])}"
        tag += "" if self.owner is None else f", for worker {self.owner}"
        self.pending = peers.start_sum(parts, self.nbytes, tag, self.owner)

    def wait(self) -> None:
        if pending := self.pending:
            meter.current.collective(pending.wait) if meter.current else pending.wait()

    def take(self, first: int, count: int) -> list[Tensor]:
        """Autograd stores a gradient without a copy only if nothing else holds it."""
        if self.pending is None and world.backward:
            start_all(world.backward)
        self.wait()
        if self.terms[first].is_cuda and not self.streams:
            self.streams.add(torch.cuda.current_stream())
        else:
            self._follow_streams()
        taken = self.terms[first : first + count]
        self.terms[first : first + count] = [None] * count
        return taken


def _name(term: Tensor) -> str:
    return f"{str(term.dtype).removeprefix('torch.')}{list(term.shape)}"


def add(
    backward: Backward, terms: Sequence[Tensor], are_lent: bool = False, owner: int | None = None
) -> tuple[Bucket, int]:
    """Puts terms of one dtype and device into a bucket. Returns it, and the first one's place."""
    kind = terms[0].dtype, terms[0].device, owner
    if (bucket := backward.filling.get(kind)) is None:
        bucket = backward.filling[kind] = Bucket(owner)
    first = len(bucket.terms)
    bucket.terms.extend(terms)
    if terms[0].is_cuda:
        bucket.streams.add(torch.cuda.current_stream())
    bucket.nbytes += sum([term.nbytes for term in terms])
    if are_lent or bucket.nbytes >= BUCKET_BYTES[terms[0].is_cpu]:
        _start(backward, backward.filling.pop(kind), are_lent)
    return bucket, first


def start_all(backward: Backward) -> None:
    while backward.filling:
        _start(backward, backward.filling.pop(next(iter(backward.filling))))


def _start(backward: Backward, bucket: Bucket, must_copy: bool = False) -> None:
    bucket.start(must_copy)
    backward.started.append(bucket)
