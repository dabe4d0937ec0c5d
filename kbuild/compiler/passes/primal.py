"""Lowers the ops that only differentiation cares about.

%x = diff_load %view, %i      ->      %x = load (tensor_element (extract %view, 0), %i)
%y = detach %x                        (%y is %x)
%d = scale %a, %p                     %d = mul %a, %p
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Role, Struct


def rewrite_access(builder: Builder, op: Op, operands: Sequence[Value]) -> tuple[Value, ...] | None:
    """A `diff_load` or `diff_store` as a plain one; None for any other op."""
    if op.kind is not ops.DIFF_LOAD and op.kind is not ops.DIFF_STORE:
        return None
    stored = operands[1:2] if op.kind is ops.DIFF_STORE else ()
    element = builder.value(ops.TENSOR_ELEMENT, builder.extract(operands[0], 0), *operands[1 + len(stored) :])
    return builder.op(ops.STORE if stored else ops.LOAD, element, *stored)


class KeepPrimal(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(replace(function, calculus=None, derived_from=None), callees)
        # Derivatives that are exactly zero along some paths. There, an infinite partial must not make them NaN.
        self.gated = set(function.parameters if function.calculus and function.calculus.seeded_with_zeros else ())

    def _may_be_zero(self, value: Value) -> bool:
        return value in self.gated or value is zero(value.type)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, kind = self.builder, op.kind
        if kind is ops.DETACH or kind is ops.UNTRACKED:
            return tuple(self.operands(op))
        if kind is ops.SCALE:
            return (self._scale(op),)
        if kind is ops.SUM:
            self.gated.update(op.results if all(map(self._may_be_zero, op.operands)) else ())
            return (builder.add(*self.operands(op)),)
        if kind is ops.ACCUMULATE:
            address, term = self.operands(op)
            if term is not zero(term.type):
                builder.op(ops.ATOMIC, address, term, attribute=ops.ADD)
            return ()
        results = (
            rewrite_access(builder, op, self.operands(op))
            if kind in (ops.DIFF_LOAD, ops.DIFF_STORE)
            else super().rewrite(op)
        )
        if kind in (ops.CALL, ops.LOOP) or (kind is ops.LOAD and origin_of(op.operands[0]) is ops.VARIABLE):
            self.gated.update(op.results)
        elif kind in (ops.SELECT, ops.CAST, ops.EXTRACT):
            self.gated.update(op.results if any(map(self._may_be_zero, op.operands)) else ())
        elif kind is ops.FOR or (kind is ops.IF and not _reads_gradient(op)):
            ends = [arm.ops[-1].operands for arm in op.regions] if kind is ops.IF else [op.operands[3:]]
            self.gated.update(
                result
                for end in ends
                for result, value in zip(op.results, end, strict=False)
                if self._may_be_zero(value)
            )
        assert results is not None
        return results

    def _scale(self, op: Op) -> Value:
        builder, (derivative, partial) = self.builder, self.operands(op)
        product = builder.mul(derivative, partial)
        self.gated.update(op.results if any(map(self._may_be_zero, op.operands)) else ())
        if op.operands[0] not in self.gated or _is_finite(partial):
            return product
        return builder.select(builder.eq(derivative, 0), zero(product.type), product)


def _reads_gradient(branch: Op) -> bool:
    """An absent gradient is data like any other: zeros."""
    return any(op.kind is ops.TENSOR_ELEMENT and _is_gradient(op.operands[0]) for op in branch.regions[0].ops)


def _is_gradient(tensor: Value) -> bool:
    holder = tensor.op.operands[0].op if tensor.op and tensor.op.kind is ops.EXTRACT else None
    view = holder.operands[0].type if holder and holder.kind is ops.EXTRACT else None
    return isinstance(view, Struct) and view.role is Role.DIFF_TENSOR


def _is_finite(value: Value) -> bool:
    if value.op and value.op.kind is ops.SELECT:
        return all(map(_is_finite, value.op.operands[1:]))
    return isinstance(value, Constant)
