"""How a run of ops works out new values from one old value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import alternatives, handovers, is_loop, loop_exits, steering_operands
from kbuild.compiler.ir.nodes import FALSE, TRUE, Op, OpKind, Value
from kbuild.compiler.ir.types import BOOL, Scalar

_WRAPPING = (ops.ADD, ops.MUL, ops.AND, ops.OR, ops.XOR)  # which give the same low bits in a wider integer
_COMBINERS = (*_WRAPPING, ops.MIN, ops.MAX)
_ADDENDS = {ops.SUB: 0, ops.FMA: 2}  # the operand that these only add to
_ABSORBING = {ops.OR: TRUE, ops.AND: FALSE}


class OldValue:
    def __init__(self, old: Value, run: Sequence[Op]) -> None:
        self.old = old
        self.reached = {old}  # the values that depend on it
        self._steered: set[Value] = set()  # those of them for which it chooses a branch or a number of iterations
        self._handed: defaultdict[Value, list[Value]] = defaultdict(list)  # what branches and loops give each value
        inside = [inner for op in run for inner in op.walk()]
        for source, target in (pair for op in inside for pair in handovers(op)):
            self._handed[target].append(source)
        count = 0
        while count != (count := len(self.reached) + len(self._steered)):
            for op in inside:
                self._follow(op)
        self.users = [op for op in run if not self.reached.isdisjoint(operands_in([op]))]

    def _follow(self, op: Op) -> None:
        if not op.regions:
            self.reached.update(() if self.reached.isdisjoint(op.operands) else op.results)
            return
        given = (*op.results, *(argument for region in op.regions for argument in region.arguments))
        if not self.reached.isdisjoint(_deciders(op)):
            self._steered.update(given)
            self.reached.update(given)
        self.reached.update([each for each in given if not self.reached.isdisjoint(self._handed[each])])

    def combiner_of(self, new: Value) -> OpKind | None:
        """The operation for which `new` is the old value combined with terms that do not depend on that."""
        return next((each for each in _COMBINERS if self._combines(new, each)), None)

    def _combines(self, new: Value, combiner: OpKind) -> bool:
        pending, seen = [new], {new, self.old}
        for value in pending:
            sources = self._sources(value, combiner) if value in self.reached else None
            if sources is None:
                return False
            pending += [each for each in sources if each not in seen]
            seen.update(sources)
        return True

    def _sources(self, value: Value, combiner: OpKind) -> list[Value] | None:
        """The values that must be such combinations for this to be one. None if it cannot be."""
        op = value.op
        if op and op.kind in (ops.IF, ops.SELECT):
            return self._choices(op, list(alternatives(value)), combiner)
        if op is None or op.regions:
            return None if value in self._steered else self._handed[value]
        if op.kind is ops.CAST:
            return [*op.operands] if combiner in _WRAPPING and self._keeps_bits(value) else None
        dependent = [each for each in op.operands if each in self.reached]
        is_addend = combiner is ops.ADD and op.kind in _ADDENDS and dependent == [op.operands[_ADDENDS[op.kind]]]
        return dependent if is_addend or (op.kind is combiner and len(dependent) == 1) else None

    def _choices(self, branch: Op, arms: list[Value], combiner: OpKind) -> list[Value] | None:
        condition, absorbing = branch.operands[0], _ABSORBING.get(combiner)
        if condition not in self.reached:
            return [each for each in arms if each is not absorbing]
        # This is the form of `old || term` and of `old && term`.
        settled, other = (arms if combiner is ops.OR else arms[::-1]) if len(arms) == 2 else (None, None)
        is_logical = self.old.type is BOOL and absorbing and settled is absorbing and other not in self.reached
        return [condition] if is_logical else None

    def _keeps_bits(self, cast: Value) -> bool:
        own, made = self.old.type, cast.type
        assert isinstance(own, Scalar) and isinstance(made, Scalar)
        return own.is_integer and made.is_integer and made.bits >= own.bits


def _deciders(op: Op) -> list[Value]:
    """The values that choose the way through a branch or a loop."""
    inner = op.regions[0].walk() if is_loop(op) else ()
    exits = [each for each in inner if each.kind is ops.IF and may_leave(each)]
    return [*steering_operands(op), *(each.operands[0] for each in exits)]


def may_leave(op: Op) -> bool:
    """Whether control may leave the region that holds the op from within it."""
    if any(inner.kind is ops.RETURN or inner.kind is ops.UNREACHABLE for inner in op.walk()):
        return True
    return not is_loop(op) and any(any(loop_exits(region)) for region in op.regions)
