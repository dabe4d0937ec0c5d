"""What the tests on the way to an op say about integers."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.indices.ranges import is_integer
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop, is_stepped, loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, zero
from kbuild.compiler.ir.types import UINT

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
        then, otherwise = (arm.ops[-1].operands[op.results.index(guard.condition)] for arm in op.regions)
    elif op and op.kind is ops.SELECT:
        then, otherwise = op.operands[1:]
    else:
        return []
    # The answer of one arm of `a && b` or `a || b` is known, so the opposite answer comes by the other arm.
    for way, own, other in ((True, then, otherwise), (False, otherwise, then)):
        answer = other.number if isinstance(other, Constant) else not way if other is op.operands[0] else truth
        if answer != truth:
            return [Guard(op.operands[0], way), Guard(own, truth)]
    return []


def orderings(guard: Guard) -> list[Less]:
    """Those that together say the same as a comparison of integers; none for any other guard."""
    op = guard.condition.op
    if op is None or op.kind not in (*ops.ORDERINGS, ops.EQ, ops.NE) or not is_integer(op.operands[0].type):
        return []
    left, right = op.operands[::-1] if op.kind in (ops.GT, ops.GE) else op.operands
    if op.kind not in ops.ORDERINGS and guard.truth == (op.kind is ops.EQ):
        return [Less(left, right, 1), Less(right, left, 1)]
    if op.kind not in ops.ORDERINGS:
        return [Less(right, left, 0)] if right is zero(UINT) else []
    less = Less(left, right, int(op.kind in (ops.LE, ops.GE)))
    return [less if guard.truth else less.negated()]


class Path(NamedTuple):
    """What is known wherever an op runs, from the branches and loops around it and the exits before it."""

    guards: tuple[Guard, ...] = ()
    orderings: tuple[Less, ...] = ()
    is_whole: bool = True  # a thread that passes the guards is sure to get there, in an iteration that it starts

    @property
    def equalities(self) -> list[tuple[Value, Value]]:
        """Each both ways round."""
        return [(one, other) for one, other, slack in self.orderings if slack and Less(other, one, 1) in self.orderings]

    def under(self, guard: Guard) -> Path:
        if len(self.guards) > _MAX_GUARDS:
            return self._replace(is_whole=False)
        parts = conjuncts(guard)
        known = (*self.orderings, *(less for each in parts for less in orderings(each)))
        return Path((*self.guards, *parts), known, self.is_whole)


def paths_in(function: Function) -> dict[Op, Path]:
    found: dict[Op, Path] = {}
    returns = OpSearch(lambda op: op.kind is ops.RETURN)

    def survey(region: Region, path: Path) -> None:
        for op in region.ops:
            found[op] = path
            insides = [path] * len(op.regions)
            if op.kind is ops.IF:
                insides = [path.under(Guard(op.operands[0], truth)) for truth in (True, False)]
            elif op.kind is ops.FOR and not is_stepped(op):
                insides = [
                    path._replace(orderings=(*path.orderings, Less(op.regions[0].arguments[0], op.operands[1], 0)))
                ]
            for inner, inside in zip(op.regions, insides, strict=True):
                survey(inner, inside)
            going_on = [arm for arm in op.regions if arm.ops[-1].kind is ops.YIELD]
            if op.kind is ops.IF and len(going_on) == 1:
                path = insides[op.regions.index(going_on[0])]
            if returns(op) if is_loop(op) else any(returns(arm) or next(loop_exits(arm), None) for arm in going_on):
                path = path._replace(is_whole=False)

    survey(function.body, Path())
    return found
