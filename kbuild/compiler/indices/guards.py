"""What the tests on the way to an op say about integers."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.indices.ranges import is_integer
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_stepped
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value

_MAX_GUARDS = 64  # that are kept for one op


class Guard(NamedTuple):
    condition: Value
    truth: bool


class Less(NamedTuple):
    """`left < right + slack`, where the slack is 0 or 1."""

    left: Value
    right: Value
    slack: int

    def negated(self) -> Less:
        return Less(self.right, self.left, 1 - self.slack)


def conjuncts(guard: Guard) -> list[Guard]:
    """The simplest guards that together say the same."""
    pending, found = [guard], []
    seen = set(pending)
    for each in pending:
        parts = _parts(each)
        found += [] if parts else [each]
        pending += [part for part in parts if part not in seen]
        seen.update(parts)
    return found


def _parts(guard: Guard) -> list[Guard]:
    op, truth = guard.condition.op, guard.truth
    if op and op.kind is ops.NOT:
        return [Guard(op.operands[0], not truth)]
    if op and op.kind is (ops.AND if truth else ops.OR):
        return [Guard(operand, truth) for operand in op.operands]
    if op and op.kind is ops.IF and all(arm.ops[-1].kind is ops.YIELD for arm in op.regions):
        # One arm of `a && b` or `a || b` yields a constant, so the opposite answer comes by the other arm.
        then, otherwise = (arm.ops[-1].operands[op.results.index(guard.condition)] for arm in op.regions)
        for way, own, other in ((True, then, otherwise), (False, otherwise, then)):
            if isinstance(other, Constant) and other.number != truth:
                return [Guard(op.operands[0], way), Guard(own, truth)]
    return []


def orderings(guard: Guard) -> list[Less]:
    """Those that together say the same as a comparison of integers; none for any other guard."""
    op = guard.condition.op
    if op is None or op.kind not in (*ops.ORDERINGS, ops.EQ, ops.NE) or not is_integer(op.operands[0].type):
        return []
    left, right = op.operands[::-1] if op.kind in (ops.GT, ops.GE) else op.operands
    if op.kind not in ops.ORDERINGS:
        return [Less(left, right, 1), Less(right, left, 1)] if guard.truth == (op.kind is ops.EQ) else []
    less = Less(left, right, int(op.kind in (ops.LE, ops.GE)))
    return [less if guard.truth else less.negated()]


def known_orderings(function: Function) -> dict[Op, tuple[Less, ...]]:
    """For each op, what holds wherever it runs: by the branches and loops around it, and the exits before it."""
    found: dict[Op, tuple[Less, ...]] = {}

    def survey(region: Region, known: tuple[Less, ...]) -> None:
        for op in region.ops:
            found[op] = known
            if op.kind is ops.IF:
                ways = [conjuncts(Guard(op.operands[0], truth)) for truth in (True, False)]
                inside = [(*known, *(less for each in way for less in orderings(each)))[:_MAX_GUARDS] for way in ways]
                for arm, own, other in zip(op.regions, inside, inside[::-1], strict=True):
                    survey(arm, own)
                    known = known if arm.ops[-1].kind is ops.YIELD else other
            elif op.kind is ops.FOR and not is_stepped(op):
                survey(op.regions[0], (*known, Less(op.regions[0].arguments[0], op.operands[1], 0)))
            else:
                for inner in op.regions:
                    survey(inner, known)

    survey(function.body, ())
    return found
