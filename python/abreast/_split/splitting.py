"""Runs one operation on this worker's rows, as the tracker planned it."""

import zlib
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _record
from abreast._errors import is_out_of_memory
from abreast._native import tracker
from abreast._split import chunks, gradients, peers, strides, witness
from abreast._split.joining import run_whole
from abreast._split.kernels import KERNELS, Part
from abreast._split.layout import Layout, Spec, contiguous_strides, cut_spec, flat, laid_out
from abreast._split.operation import Args, Kwargs, Operation, substitute
from abreast._split.share import Cell, Origin, Share, from_rows, from_term, over
from abreast._split.state import in_backward, state


class _Seen(NamedTuple):
    """The geometry that an output last had, and the spec that it led to."""

    geometry: object
    spec: Spec
    is_ready: bool
    """Whether such an output is the memory of its share just as it comes."""


class SplitStep:
    """A plan made ready to run many times, on calls of one signature."""

    def __init__(
        self, op: Operation, plan: tracker.Plan, tensors: list[Tensor], args: Args, is_inside: bool
    ) -> None:
        self.op = op
        self.cuts = cuts = [cut and Layout.of(cut) for cut in plan.cuts]
        self.layout = layout = Layout.of(plan.layout)
        self.output_blocks = plan.output_blocks
        self.fates = plan.fates
        self.size_arg = plan.size_arg
        self.can_raise = plan.can_raise
        self.is_inside = is_inside
        self.is_empty = layout.local_size == 0
        self.digest = zlib.crc32(f"{op.name} {cuts}".encode())
        self.has_thin_shares = layout.blocks * min(layout.counts) < 2

        operands = list(enumerate(zip(tensors, cuts, strict=True)))
        self.local = [n for n, (t, _) in operands if type(t) is Share and t.cell.is_local]
        """The positions of the operands of which this worker holds a part."""
        self.whole = [
            n
            for n, (t, cut) in operands
            if n not in self.local and (cut or type(t) is Share or not any(t.stride()))
        ]
        """The positions of the other operands that can't simply be passed on."""
        self.cut_shares = [n for n, (t, cut) in operands if cut and type(t) is Share]
        leading = takewhile(lambda argument: isinstance(argument, Tensor), args)
        self.tensors_lead = len(list(leading)) == len(cuts) and not plan.size_arg
        """Whether the operands are simply the first arguments, as they mostly are."""

        self.call: Callable[..., Any] = op.call
        if kernel := KERNELS.get(op.name):
            rows = [(t, cut) for _, (t, cut) in operands if cut]
            part = Part(op, rows[0][1], tuple(rows[0][0].shape), [t.stride() for t, _ in rows])
            self.call = partial(kernel, part)
        self.is_idle = self.is_empty and bool(op.written) and not kernel
        self.rehearsal: list[Any] | None = None
        """Tensors with the order in memory of each output, where the shares' own don't tell."""
        self.seen: dict[int, _Seen] = {}

    def __call__(self, tensors: list[Any], args: Args, kwargs: Kwargs) -> Any:
        _record.runs_split()
        state.mark(self.digest)
        operands = tensors[:]
        for n in self.local:
            operands[n] = tensors[n].local()
        for n in self.whole:
            operands[n] = self._from_whole(tensors[n], self.cuts[n])
        origin = None
        for n in self.cut_shares:
            origin = origin or tensors[n].cell.origin

        result = failure = None
        try:
            if not self.is_idle:
                result = self._run(operands, tensors, args, kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            if peers.is_known_to_all(error):  # A kernel may hold collectives.
                raise
            failure = error
        if (failure or self.can_raise) and self._has_failed(failure, operands[0]):
            # The whole operation fails with the error, and the values, that the script expects.
            return run_whole(self.op, "raised", tensors, args, kwargs)
        if self.op.written:
            return args[0]
        if self.has_thin_shares and (self.rehearsal is None or self.op.has_dynamic_shape):
            self.rehearsal = self._rehearse(operands, tensors, args, kwargs)
        if isinstance(result, list | tuple):
            return type(result)([self._finish(n, out, origin) for n, out in enumerate(result)])
        return self._finish(0, result, origin)

    def _from_whole(self, tensor: Tensor, cut: Layout | None) -> Tensor:
        if type(tensor) is Share:
            tensor = tensor.joined()
        elif self._is_of_the_loss(tensor, cut):
            witness.see(tensor)
        return cut.as_in_a_share(tensor) if cut else tensor

    def _is_of_the_loss(self, plain: Tensor, cut: Layout | None) -> bool:
        """Whether a whole operand is a target after the call, or a reduced loss's gradient."""
        is_one_number = not any(plain.stride())
        return (is_one_number and in_backward() if self.is_inside else bool(cut)) and (
            not plain.is_complex()
        )

    def _run(
        self, operands: list[Tensor], tensors: list[Tensor], args: Args, kwargs: Kwargs
    ) -> Any:
        if self.is_empty:
            # Not every kernel takes an empty batch, so it gets one blank row, which is dropped.
            operands = [
                strides.blank_rows(whole, cut.dim, 1) if cut else operand
                for whole, operand, cut in zip(tensors, operands, self.cuts, strict=True)
            ]
        if self.tensors_lead:
            return self.call(*operands, *args[len(operands) :], **kwargs)
        local_args, local_kwargs = substitute(args, kwargs, operands)
        if self.size_arg:
            self._state_size(local_args, max(self.layout.local_size, 1))
        return self.call(*local_args, **local_kwargs)

    def _state_size(self, args: list[Any], rows: int) -> None:
        assert self.size_arg
        name, index = self.size_arg
        position = self.op.names.index(name)
        if index is None:
            args[position] = rows
        else:
            args[position][index] = rows

    def _rehearse(
        self, operands: list[Tensor], tensors: list[Tensor], args: Args, kwargs: Kwargs
    ) -> list[Any]:
        # A convolution of one row may go to another kernel, with another memory format.
        is_evident = (
            strides.leads_with_rows(tensors, self.cuts)
            and all(dim == 0 for _, dim in self.fates)
            and not self.op.name.startswith("convolution")
        )
        if is_evident:
            return []

        def run(blanks: list[Tensor]) -> Any:
            blank_args, blank_kwargs = substitute(args, kwargs, blanks)
            if self.size_arg:
                self._state_size(blank_args, 2)
            blank_kwargs = {k: v for k, v in blank_kwargs.items() if k != "generator" or v is None}
            return self.op.func(*blank_args, **blank_kwargs)

        like = [t if cut else o for t, o, cut in zip(tensors, operands, self.cuts, strict=True)]
        return strides.rehearse(self.op, like, self.cuts, run) or [None]

    def _has_failed(self, failure: Exception | None, operand: Tensor) -> bool:
        """Whether all workers should run the operation whole, to raise its error together."""
        if failure is not None and (state.chunk or is_out_of_memory(failure)):
            peers.report_failure(failure, self.op.name)
            raise failure
        # On an accelerator a bad index ends the process, and a vote would only cost time.
        if self.can_raise and operand.is_cpu and not state.chunk:
            return any(peers.exchange(b"!" if failure else b"", f"checking `{self.op.name}`"))
        if failure is not None:
            peers.report_failure(failure, self.op.name)
        return failure is not None

    def _finish(self, index: int, output: Any, origin: Origin | None) -> Any:
        if output is None:
            return None
        if seen := self.seen.get(index):
            # The signature doesn't settle the shape: a mask's values decide how much it selects.
            geometry, spec, is_ready = seen
            if geometry != (output.shape, output.stride(), output.dtype):
                seen = None
            elif is_ready and spec.layout:
                return over(Cell(output, spec, True, origin), spec)
            elif is_ready and chunks.sums_can_wait():
                gradients.finish_later()
                return over(Cell(output, spec, True, None), spec)

        fate, dim = self.fates[min(index, len(self.fates) - 1)]
        if fate == "kept":
            return output
        if fate.startswith("rows"):
            cut = Layout(dim, self.output_blocks, self.layout.counts)
            if output.numel() == 0:
                return _nothing(output, cut)
            if fate == "rows of mean":
                output.mul_(self.layout.local_size / self.layout.whole_size)
            spec = seen.spec if seen else self._spec(index, output, cut)
            rows = output.narrow(dim, 0, 0) if self.is_empty else output
            result: Tensor = from_rows(laid_out(rows, *spec.local[:2]), spec, origin)
        else:
            result = self._fold(fate, self._term(index, output))
        if type(result) is Share:
            is_ready = (
                fate in ("rows", "sum") and result.cell.memory is output and not self.is_empty
            )
            geometry = output.shape, output.stride(), output.dtype
            self.seen[index] = _Seen(geometry, result.spec, is_ready)
        return result

    def _spec(self, index: int, rows: Tensor, cut: Layout) -> Spec:
        if not self.is_empty and rows.size(cut.dim) != cut.local_size:
            raise AssertionError(f"{self.op.name} gave {rows.shape}, not rows along {cut}")
        size = list(rows.shape)
        size[cut.dim] = cut.whole_size
        model = self._model(index, rows)
        if model is None:
            return cut_spec(size, contiguous_strides(size), rows.dtype, cut)
        return cut_spec(size, strides.of_whole(model, cut, self.rehearsal == []), rows.dtype, cut)

    def _model(self, index: int, output: Tensor) -> Tensor | None:
        """A tensor with the order in memory that an output is to have; None for contiguous."""
        if not self.rehearsal:
            return output
        return self.rehearsal[index] if index < len(self.rehearsal) else None

    def _term(self, index: int, output: Tensor) -> Tensor:
        """One worker's part of a folded result, laid out as on every other worker."""
        model = None if self.rehearsal == [] else self._model(index, output)
        is_usable = model is not None and tracker.is_dense(model.shape, model.stride())
        stride = (
            model.stride() if model is not None and is_usable else contiguous_strides(output.shape)
        )
        return laid_out(output, output.shape, stride)

    def _fold(self, fold: str, term: Tensor) -> Tensor:
        tag = f"the {fold} of `{self.op.name}` over the batch"
        if term.numel() == 0:
            return term
        if fold in ("max", "min"):
            terms = chunks.stack_over_batch(term, tag)
            present = [t for t, count in zip(terms, self.layout.counts, strict=True) if count]
            return term.copy_(getattr(torch, f"a{fold}")(torch.stack(present), 0))
        if self.is_empty:
            term.zero_()
        elif fold == "mean":
            term.mul_(self.layout.local_size / self.layout.whole_size)
        if chunks.sums_can_wait():
            gradients.finish_later()
            return from_term(term)
        chunks.sum_over_batch(flat(term), tag)
        return term


def _nothing(output: Tensor, cut: Layout) -> Tensor:
    """The whole of an output without elements: an unused buffer, or rows of no width."""
    size = list(output.shape)
    if cut.dim < len(size) and size[cut.dim]:
        size[cut.dim] = cut.whole_size
    return output.new_empty(size)
