from typing import TypeAlias

_Span: TypeAlias = tuple[int, int]

READ_WHOLE_BYTES: int
DIGEST_SAMPLES: int
MAGNITUDE_SAMPLES: int

def sampling_step(len: int, most: int) -> int: ...
def digest(span: _Span, width: int, earlier: int) -> int: ...
def magnitude(span: _Span, dtype: str) -> float: ...
