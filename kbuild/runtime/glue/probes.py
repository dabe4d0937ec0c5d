"""Searches a launch for a thread that is sure to go wrong, with the compiler's probes of what one thread does.

A point is a block's index, a thread's index, and an iteration of each loop. The search is not complete: what it
misses, the kernel's own checks find.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from .errors import MAX_RANK

Point = tuple[int, ...]
_VIEW = struct.Struct(f"<Q{2 * MAX_RANK}qi4x")  # kb::View
_THREAD_AXES = range(6)
_MOST_ITERATIONS = 1 << 31


class _View(NamedTuple):
    data: int
    size: Sequence[int]
    stride: Sequence[int]
    rank: int
    span: int


def _view(arguments: bytes, offset: int, scalar_size: int) -> _View:
    data, *extents, rank = _VIEW.unpack_from(arguments, offset)
    sizes, strides = extents[:MAX_RANK], extents[MAX_RANK:]
    span = scalar_size + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return _View(data, sizes, strides, rank, span if data and all(sizes) else 0)


def _read(arguments: bytes, offset: int, bits: int, signed: bool) -> int:
    return int.from_bytes(arguments[offset : offset + bits // 8], "little", signed=signed)


def _wrap(number: int, bits: int, signed: bool) -> int:
    lowest = -(1 << bits - 1) if signed else 0
    return (number - lowest) % (1 << bits) + lowest


def _quotient(dividend: int, divisor: int) -> int:
    """As a kernel divides: towards zero, and by zero to all ones."""
    if divisor == 0:
        return -1
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def _remainder(dividend: int, divisor: int) -> int:
    return dividend - _quotient(dividend, divisor) * divisor if divisor else -1


@cache
def _compiled(source: str) -> Callable[..., tuple[int, ...]]:
    names: dict[str, Any] = {"read": _read, "wrap": _wrap, "quotient": _quotient, "remainder": _remainder}
    names["view"] = lru_cache(maxsize=16)(_view)
    exec(source, names)
    probe: Callable[..., tuple[int, ...]] = names["probe"]
    return probe


class Search:
    def __init__(self, source: str, loops: int, arguments: bytes, grid: Point, block: Point) -> None:
        self.probe = partial(_compiled(source), arguments, grid, block)
        self.limits = (*grid, *block, *[_MOST_ITERATIONS] * loops)
        self.start = next(filter(self._is_reached, self._starts()), None)

    def _is_reached(self, point: Point) -> bool:
        return all(at < limit for at, limit in zip(point, self.limits, strict=True)) and bool(self.probe(point)[0])

    def _starts(self) -> Iterator[Point]:
        """The first points, since a kernel may leave out a border."""
        origin = (0,) * len(self.limits)
        yield origin
        for margin in (1, 2, 3):
            yield from (_moved(origin, axis, margin) for axis in range(len(origin)))
            yield (0, 0, 0, *(min(margin, limit - 1) for limit in self.limits[3:6]), *origin[6:])

    def _furthest(self, point: Point, axis: int) -> Point:
        """The last point that is reached along an axis, if those before it all are."""
        low, high = point[axis], self.limits[axis] - 1
        if self._is_reached(_moved(point, axis, high)):
            low = high
        while low + 1 < high:
            middle = (low + high) // 2
            low, high = (middle, high) if self._is_reached(_moved(point, axis, middle)) else (low, middle)
        return _moved(point, axis, low)

    def extremes(self) -> Iterator[Point]:
        """Points that are reached, at which a subscript is likely to be least or greatest."""
        if self.start is None:
            return
        yield (corner := self.start)
        for axis in range(len(self.limits)):
            yield self._furthest(self.start, axis)
            yield (corner := self._furthest(corner, axis))

    def two_threads_alike(self) -> tuple[Point, Point] | None:
        """Two threads that are reached and give the same values, if the first has such a neighbour."""
        for axis in _THREAD_AXES if self.start else ():
            assert self.start
            other = _moved(self.start, axis, self.start[axis] + 1)
            if self._is_reached(other) and self.probe(other) == self.probe(self.start):
                return self.start, other
        return None


def _moved(point: Point, axis: int, to: int) -> Point:
    return (*point[:axis], to, *point[axis + 1 :])
