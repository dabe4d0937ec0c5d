"""Compares the elements that two accesses reach, by how their subscripts, guards and loops are computed.

No block size is known here, so nothing says that a store fills a tile. But accesses that are written alike reach the
same elements in any launch, and a guard such as `base + t < n` admits no more threads as `base` grows.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.indices.affine import WORDS, Affines
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import carried, exits_by, is_stepped, signed_step
from kbuild.compiler.ir.nodes import FALSE, TRUE, Constant, Op, Region, Value
from kbuild.compiler.ir.numbers import convert
from kbuild.compiler.ir.types import UINT, UINT64


def synchronises(op: Op) -> bool:
    """Whether it lets threads see each other's stores."""
    return op.kind in ops.BARRIERS or op.kind is ops.WAVE_SYNC


class Footprint(NamedTuple):
    address: Hashable
    conditions: frozenset[Hashable]  # of the branches and loops around the access

    def covers(self, other: Footprint) -> bool:
        """Whether each thread reaches all the elements that it reaches by the other."""
        return self.address == other.address and self.conditions <= other.conditions


class Footprints:
    def __init__(self, sites: dict[Op, Site]) -> None:
        self.sites = sites
        self.loops = {op.regions[0].arguments[0]: op for op in sites if op.kind is ops.FOR}
        self.affines = Affines()
        self.shape = cache(self._shape)
        self._numbers: dict[Hashable, int] = {}

    def of(self, site: Site, subscripts: Sequence[Value]) -> Footprint:
        conditions = frozenset(map(self.condition, site.around, site.regions[1:]))
        return Footprint(tuple(map(self.shape, subscripts)), conditions)

    def condition(self, holder: Op, region: Region) -> Hashable:
        if holder.kind is ops.IF:
            return self.shape(holder.operands[0]), holder.regions.index(region)
        return self.shape(region.arguments[0]) if holder.kind is ops.FOR else region

    def _shape(self, value: Value) -> Hashable:
        """Equal for values that are computed alike. So are the counters of two loops over one range."""
        key: Hashable
        if value in self.loops:
            loop = self.loops[value]
            key = self._range(loop), [self._range(each) for each in self.sites[loop].loops].count(self._range(loop))
        elif not (value.op and value.op.kind.is_pure):
            return value
        elif value.type in WORDS and (form := self.affines.of(value)).atom is not value:
            key = value.type, frozenset((self.shape(atom), factor) for atom, factor in form.terms), form.constant
        else:
            key = value.op.kind, value.op.attribute, *map(self.shape, value.op.operands)
        return self._numbers.setdefault(key, len(self._numbers))

    def _range(self, loop: Op) -> Hashable:
        return (loop.attribute.test or ops.LT, *map(self.shape, loop.operands[:3])) if loop.kind is ops.FOR else loop


def direction(loop: Op) -> int:
    """Positive if a `for`'s counter rises, negative if it falls, and zero if that is not known."""
    step, test = loop.operands[2], loop.attribute.test
    if not is_stepped(loop):
        return 1
    if isinstance(step, Constant):
        return signed_step(step)
    return {ops.LT: 1, ops.LE: 1, ops.GT: -1, ops.GE: -1}.get(test, 0)  # or else it would only end by wrapping


# The ways in which a value may move from one iteration to the next. For a bool, true is the greater.
Trend = frozenset[int]
INVARIANT, RISING, FALLING, EITHER = (frozenset(each) for each in ((), (1,), (-1,), (1, -1)))
_SIGNS = {ops.SUB: (1, -1), ops.NEG: (-1,), ops.NOT: (-1,), ops.LT: (-1, 1), ops.LE: (-1, 1)}
_SIGNS |= {ops.GT: (1, -1), ops.GE: (1, -1), ops.CAST: (1,)}
_SIGNS |= dict.fromkeys((ops.ADD, ops.MIN, ops.MAX), (1, 1))


class Trends:
    """How values move over the iterations of one prepared loop, as long as their arithmetic does not wrap."""

    def __init__(self, loop: Op, sites: dict[Op, Site]) -> None:
        self.loop, self.sites = loop, sites
        inner = [op for op in loop.regions[0].walk() if op.regions]
        self.holders = {each: op for op in inner for region in op.regions for each in region.arguments}
        self.of = cache(self._trend)

    def never_grows(self, site: Site, subscripts: Sequence[Value], depth: int) -> bool:
        """Whether an access reaches no element that it did not in the iteration before.

        The `depth` outermost ops around it are left out of account.
        """
        if any(map(self.of, subscripts)):
            return False
        return not any(1 in trend for trend in map(self._chance, site.around[depth:], site.regions[depth + 1 :]))

    def _chance(self, holder: Op, region: Region) -> Trend:
        """The trend of whether, or how often, the region runs."""
        if holder.kind is ops.IF:
            return _times(self.of(holder.operands[0]), 1 if region is holder.regions[0] else -1)
        if holder.kind is ops.FOR and not self.of(region.arguments[0]) and holder.attribute.test is not ops.NE:
            return _times(self.of(holder.operands[1]), direction(holder))
        return INVARIANT if holder.kind is ops.TARGET_SWITCH else EITHER

    def _trend(self, value: Value) -> Trend:
        op, arguments = value.op, self.loop.regions[0].arguments
        if value in carried(self.loop):
            return self._of_carried(value)
        if value in arguments:
            return _times(RISING, direction(self.loop))
        if holder := self.holders.get(value):
            is_counter = holder.kind is ops.FOR and value is holder.regions[0].arguments[0]
            return INVARIANT if is_counter and not any(map(self.of, holder.operands[:3:2])) else EITHER
        if op is None or self.loop not in self.sites[op].around:
            return INVARIANT
        if not op.kind.is_pure:
            return EITHER
        trends = list(map(self.of, op.operands))
        if not any(trends):
            return INVARIANT
        return INVARIANT.union(*(_times(each, sign) for each, sign in zip(trends, self._signs(op), strict=False)))

    def _signs(self, op: Op) -> Iterator[int]:
        """For each operand, 1 if the result rises with it, -1 if it falls, and else 0."""
        kind, operands = op.kind, op.operands
        if kind is ops.MUL:
            yield from (self._sign(other) for other in reversed(operands))
        elif kind in (ops.AND, ops.OR) and op.result.type is types.BOOL:
            yield from (1, 1)
        elif kind is ops.SELECT and (operands[1] is TRUE or operands[2] is FALSE):  # as `||` and `&&` leave it
            yield from (1, 1, 1)
        elif kind is not ops.CAST or op.result.type in WORDS:
            yield from _SIGNS.get(kind, ())
        yield from [0] * len(operands)

    def _sign(self, value: Value) -> int:
        """That of a value that does not move, or 0 if it is not known."""
        if isinstance(value, Constant) and value.type in WORDS:
            return 1 if convert(value.number, types.INT) >= 0 else -1
        is_fixed = not value.op or not self.of(value)
        return int(value.type in (UINT, UINT64) and value not in self.loop.regions[0].arguments and is_fixed)

    def _of_carried(self, value: Value) -> Trend:
        position = carried(self.loop).index(value)
        ends = exits_by(self.loop, ops.CONTINUE)
        step = ends[0].operands[position].op if ends else None
        if not (step and step.kind in (ops.ADD, ops.SUB) and step.operands[0] is value):
            return EITHER
        by = step.operands[1]
        is_outer = by.op is None or by.op.kind in ops.LAUNCH or self.loop not in self.sites[by.op].around
        return _times(RISING if step.kind is ops.ADD else FALLING, self._sign(by)) if is_outer else EITHER


def _times(trend: Trend, factor: int) -> Trend:
    if factor == 0:
        return EITHER if trend else INVARIANT
    return trend if factor > 0 else frozenset(-each for each in trend)
