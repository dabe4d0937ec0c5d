"""What the compiler has left about one source's bounds checks."""

from __future__ import annotations

import ctypes
import json
from functools import cache
from typing import Any, NamedTuple

_UNITS = {-1: "scalars", -2: "bytes"}  # in place of a dimension
_LANES, _TYPES = -3, -4


class Site(NamedTuple):
    subject: str
    dimension: int
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    @property
    def is_about_types(self) -> bool:
        """Whether it checks a dynamic call, in which case `subject` is the whole message."""
        return self.dimension == _TYPES

    @property
    def fact(self) -> str:
        """The words between an index and the size that it is not below, or the whole message about types."""
        if self.dimension == _LANES:
            return f" is a lane that is missing: a `{self.subject}` needs all 32 lanes of its warp, but has "
        if self.is_about_types:
            return self.subject
        if self.dimension in _UNITS:
            unit = _UNITS[self.dimension]
            return f" is out of bounds for a pointer into `{self.subject}`, whose offset in {unit} must be below "
        return f" is out of bounds for dimension {self.dimension} of `{self.subject}`, whose size is "


class Checks(NamedTuple):
    tolerant: bool  # whether a fault is only a warning
    checked: bool
    sites: list[Site]
    inquiries: list[dict[str, Any]]


@cache
def checks_at(address: int) -> Checks:
    found = json.loads(ctypes.string_at(address))
    return Checks(**found | {"sites": [Site(*each) for each in found["sites"]]})
