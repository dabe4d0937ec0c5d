"""Unrolls loops whose length is known, so that their subscripts become constants.

    for 0, 2, 1 (%i, %s = %a) { continue %s * %v[%i] }      ->      %a * %v[0] * %v[1]

Loops must have been through `remove_exits`.
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, is_stepped, loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, constant
from kbuild.compiler.ir.numbers import Number, convert
from kbuild.compiler.ir.rewriter import Rewriter

# In ops after unrolling. Past them the loop stays, which changes no result.
_MAX_OPS = 400
_MAX_OPS_WITH_HINT = 4_000
_MAX_OPS_PER_FUNCTION = 50_000


class _SingleIteration(ops.Loop):
    """The attribute of a `loop` that never continues, such as a `switch`."""


def mark_single_iterations(function: Function) -> None:
    """Marks the loops that never continue. It must come before `remove_exits`, which gives each a `continue`."""
    for op in function.body.walk():
        if op.kind is ops.LOOP and not exits_by(op, ops.CONTINUE):
            op.attribute = _SingleIteration(*op.attribute)


class Unroll(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function, callees)
        self.budget = _MAX_OPS_PER_FUNCTION

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.LOOP and exits_by(op, ops.BREAK):  # it has none if it ends in a loop that never does
            if isinstance(op.attribute, _SingleIteration) or op.regions[0].ops[-1].kind is ops.BREAK:
                return self._single_iteration(op)
        counters = self._counters(op) if op.kind is ops.FOR else None
        if counters is None:
            return super().rewrite(op)
        (body,), carried = op.regions, self.operands(op)[3:]
        for counter in counters:
            self.values.update(zip(body.arguments, [constant(body.arguments[0].type, counter), *carried], strict=True))
            self.rewrite_all(body.ops[:-1])
            carried = self.operands(body.ops[-1])
        return tuple(carried)

    def _counters(self, loop: Op) -> Sequence[Number] | None:
        """The counter's value in each iteration, or None if the loop is not to be unrolled."""
        counters, (body,) = self._range(loop), loop.regions
        if counters is None or loop.attribute.unroll == 1 or list(loop_exits(body)) != body.ops[-1:]:
            return None
        size = self._unrolled_size(loop)
        if size > min(self.budget, _MAX_OPS_WITH_HINT if loop.attribute.unroll == 0 else _MAX_OPS):
            return None
        self.budget -= size
        return counters

    def _range(self, op: Op) -> Sequence[Number] | None:
        """The counter's values, or more of them than would be unrolled."""
        bounds = [bound for bound in self.operands(op)[:3] if isinstance(bound, Constant)]
        if op.kind is not ops.FOR or len(bounds) < 3:
            return None
        counter, stop, step = (int(bound.number) for bound in bounds)
        if not is_stepped(op):
            return range(counter, stop, step)
        counters: list[Number] = []
        while len(counters) <= _MAX_OPS_WITH_HINT and op.attribute.test.fold(counter, stop):
            counters.append(counter)
            counter = int(convert(counter + step, bounds[0].type))
        return counters

    def _unrolled_size(self, op: Op) -> int:
        inside = sum(self._unrolled_size(inner) for region in op.regions for inner in region.ops)
        counters = self._range(op) if op.regions else None
        return 1 + inside * (1 if counters is None else len(counters[: _MAX_OPS_WITH_HINT + 1]))

    def _single_iteration(self, loop: Op) -> tuple[Value, ...]:
        (body,) = loop.regions
        self.values.update(zip(body.arguments, self.operands(loop), strict=True))
        leave = exits_by(loop, ops.BREAK)[0]
        self.rewrite_all(body.ops[: -1 if leave is body.ops[-1] else -2])
        return tuple(self.operands(leave))
