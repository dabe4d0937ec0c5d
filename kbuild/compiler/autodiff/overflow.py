"""Keeps a derivative finite where an exponential overflows in a divisor, as a sigmoid's does far below zero.

The quotient is then zero, and so is its derivative. The chain rule alone would multiply that zero by infinity, so
such an `exp` is marked, and its partial is zero where its result is infinite.
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter

IN_DIVISOR = "in a divisor"  # the attribute that marks it
PARTIAL_IN_DIVISOR = "0 if r == 1e999 else r"
_KEEPING_INFINITY = (ops.ADD, ops.SUB, ops.MUL, ops.CAST)


def with_guarded_overflow(function: Function) -> Function:
    divisors = [op.operands[1] for op in function.body.walk() if op.kind is ops.DIV]
    seen = set(divisors)
    for value in divisors:
        if op := value.made_by(*_KEEPING_INFINITY):
            divisors += [each for each in op.operands if each not in seen]
            seen.update(op.operands)
    guarded = {op for each in divisors if (op := each.made_by(ops.EXP)) and not op.attribute}
    return _Guard(function, guarded).run() if guarded else function


class _Guard(Rewriter):
    def __init__(self, function: Function, guarded: set[Op]) -> None:
        super().__init__(function, {})
        self.guarded = guarded

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.guarded:
            return self.builder.op(ops.EXP, *self.operands(op), attribute=IN_DIVISOR)
        return super().rewrite(op)
