"""The ways in which code may use one tensor."""

from __future__ import annotations

from enum import Flag, auto
from typing import NamedTuple

from kbuild.compiler.ir.types import MAX_RANK

_DIMENSION_NAMES = "NHWC"


class Use(Flag):
    NONE = 0
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    SIZE = auto()
    STRIDE = auto()
    RANK = auto()
    ESCAPE = auto()  # accessed by `data_ptr()`, pointer arithmetic or target text, not by subscripts alone
    OPAQUE = auto()  # given to code that cannot be followed, along with all that it leads to
    UNTESTED = auto()  # subscripted with no test that it is there, which a gradient may not be


class Usage(NamedTuple):
    use: Use = Use.NONE
    subscripts: int = 0  # bit n: it is used with n subscripts
    narrowed_sizes: int = 0  # bit d: dimension d's size is cut to 32 bits or fewer
    narrowed_strides: int = 0

    def __or__(self, other: Usage) -> Usage:
        return Usage(
            self.use | other.use,
            self.subscripts | other.subscripts,
            self.narrowed_sizes | other.narrowed_sizes,
            self.narrowed_strides | other.narrowed_strides,
        )

    @property
    def loaded(self) -> bool:
        return bool(self.use & (Use.LOAD | Use.ATOMIC))

    @property
    def stored(self) -> bool:
        return bool(self.use & (Use.STORE | Use.ATOMIC))

    @property
    def subscript_counts(self) -> list[int]:
        return [count for count in range(1, MAX_RANK + 1) if self.subscripts >> count & 1]

    @property
    def dimensions(self) -> tuple[str, ...]:
        """Its multi-dimensional view: a name for each dimension that is subscripted."""
        count = max(self.subscript_counts, default=0)
        return tuple(_DIMENSION_NAMES[index] if index < 4 else f"D{index}" for index in range(count))

    @property
    def flat_dimension(self) -> str:
        """Its flat view: the one dimension that is the product of those."""
        return "".join(self.dimensions)
