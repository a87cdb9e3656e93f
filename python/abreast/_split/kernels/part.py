"""What a kernel is told besides its arguments."""

import math
from dataclasses import dataclass
from functools import cached_property

from abreast._split.layout import Ints, Layout
from abreast._split.operation import Operation


@dataclass(frozen=True, eq=False)
class Part:
    """This worker's part in the calls of one signature. With no rows, it is given a blank one."""

    op: Operation
    cut: Layout
    """How the first operand that has rows is divided."""
    size: Ints
    """Of all of that operand."""
    strides: list[Ints]
    """Of all of each operand that has rows."""

    @cached_property
    def values_per_channel(self) -> Ints:
        """For each worker or chunk, how many values it has for one position in dimension 1."""
        per_row = math.prod(self.size) // self.size[1] // sum(self.cut.counts)
        return tuple(count * per_row for count in self.cut.counts)
