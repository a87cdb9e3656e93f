from collections.abc import Sequence
from typing import TypeAlias, final

_Span: TypeAlias = tuple[int, int]

@final
class Layer:
    def __new__(
        cls, channels: int, plane: int, counts: Sequence[int], is_double: bool
    ) -> Layer: ...
    def moments(self, x: _Span, into: _Span) -> None: ...
    def normalise(
        self,
        x: _Span,
        moments: _Span,
        affine: Sequence[_Span],
        running: Sequence[_Span],
        momentum: float,
        eps: float,
        into: Sequence[_Span],
    ) -> None: ...
    def gradient_sums(self, x: _Span, grad: _Span, saved: Sequence[_Span], into: _Span) -> None: ...
    def gradients(
        self,
        x: _Span,
        grad: _Span,
        saved: Sequence[_Span],
        weight: _Span,
        sums: _Span,
        into: Sequence[_Span],
    ) -> None: ...
