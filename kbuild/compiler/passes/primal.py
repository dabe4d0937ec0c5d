"""Lowers the ops that only differentiation cares about.

%x = diff_load %view, %i      ->      %x = load (tensor_element (extract %view, 0), %i)
%y = detach %x                        (%y is %x)
%d = scale %a, %p                     %d = mul %a, %p
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kbuild.compiler.analysis.gates import gated_values, is_finite
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter


def plain_access(builder: Builder, op: Op, operands: Sequence[Value]) -> tuple[Value, ...]:
    """A `diff_load` or `diff_store` as a plain one."""
    stored = operands[1:2] if op.kind is ops.DIFF_STORE else ()
    element = builder.value(ops.TENSOR_ELEMENT, builder.extract(operands[0], 0), *operands[1 + len(stored) :])
    return builder.op(ops.STORE if stored else ops.LOAD, element, *stored)


class KeepPrimal(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(replace(function, calculus=None, derived_from=None), callees)
        self.gated = gated_values(function)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, kind = self.builder, op.kind
        if kind is ops.DETACH or kind is ops.UNTRACKED:
            return tuple(self.operands(op))
        if kind is ops.SCALE:
            return (self._scale(op),)
        if kind is ops.SUM:
            return (builder.add(*self.operands(op)),)
        if kind is ops.ACCUMULATE:
            address, term = self.operands(op)
            if term is not zero(term.type):
                builder.op(ops.ATOMIC, address, term, attribute=ops.ADD)
            return ()
        if kind is ops.DIFF_LOAD or kind is ops.DIFF_STORE:
            return plain_access(builder, op, self.operands(op))
        return super().rewrite(op)

    def _scale(self, op: Op) -> Value:
        builder, (derivative, partial) = self.builder, self.operands(op)
        product = builder.mul(derivative, partial)
        if op.operands[0] not in self.gated or is_finite(partial):
            return product
        return builder.select(builder.eq(derivative, 0), zero(product.type), product)
