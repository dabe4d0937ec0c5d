"""Lowers the ops that only differentiation cares about.

%x = diff_load %view, %i      ->      %x = load (tensor_element (extract %view, 0), %i)
%y = detach %x                        (%y is %x)
%d = scale %a, %p                     %d = mul %a, %p
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kbuild.compiler.analysis.zero_derivatives import is_finite, maybe_zero_derivatives
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT64, Tensor, Vector

_IDENTITIES = (ops.DETACH, ops.UNTRACKED, ops.UNGATED)


def scalar_at(builder: Builder, tensor: Value, subscripts: Sequence[Value], attribute: str | None = None) -> Value:
    """A scalar's address. In a tensor of vectors, the last subscript is the component."""
    assert isinstance(tensor.type, Tensor)
    if not isinstance(tensor.type.element, Vector):
        return builder.value(ops.TENSOR_ELEMENT, tensor, *subscripts, attribute=attribute)
    element = builder.value(ops.TENSOR_ELEMENT, tensor, *subscripts[:-1], attribute=attribute)
    return builder.member(element, subscripts[-1])


def is_present(builder: Builder, gradient: Value) -> Value:
    """Whether the caller gave this tensor, in the form that `presence_tested` recognises."""
    return builder.ne(builder.value(ops.BITCAST, builder.value(ops.TENSOR_DATA, gradient), attribute=UINT64), 0)


def plain_access(builder: Builder, op: Op, operands: Sequence[Value]) -> tuple[Value, ...]:
    """An access to a `DiffTensorView` as a plain one."""
    if op.kind is ops.DIFF_ELEMENT:
        return (scalar_at(builder, builder.extract(operands[0], 0), operands[1:]),)
    stored = operands[1:2] if op.kind in ops.DIFF_WRITES else ()
    element = scalar_at(builder, builder.extract(operands[0], 0), operands[1 + len(stored) :])
    if op.kind is ops.DIFF_ADD:
        return builder.op(ops.ATOMIC, element, *stored, attribute=ops.ADD)
    return builder.op(ops.STORE if stored else ops.LOAD, element, *stored)


class KeepPrimal(Rewriter):
    """Lowers those ops, so that a derivative that is zero stays zero, even times an infinite partial.

    Testing at each product would be slow. So a value that is only multiplied out from one such derivative is left
    unchecked, with that derivative as its gate, until something else uses it.
    """

    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(replace(function, calculus=None, derived_from=None), callees)
        self.gated = maybe_zero_derivatives(function)
        self.gates: dict[Value, Value] = {}  # by old values, the new ones that say whether they are really zero

    def get(self, old: Value) -> Value:
        value = super().get(old)
        return self._through(self.gates[old], value) if old in self.gates else value

    def operands(self, op: Op) -> list[Value]:
        return [self.get(operand) for operand in op.operands] if self.gates else super().operands(op)

    def _through(self, gate: Value, value: Value) -> Value:
        return self.builder.select(self.builder.eq(gate, 0), zero(value.type), value)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, kind = self.builder, op.kind
        if kind in _IDENTITIES:
            return tuple(self.operands(op))
        if kind is ops.RECOMPUTED:
            return (self.get(op.operands[1]),)
        if kind is ops.TRUSTS_ONCE or kind is ops.KEEPS_ORDER:
            return (TRUE if kind is ops.TRUSTS_ONCE else FALSE,)
        if kind is ops.SCALE:
            return (self._scale(op),)
        if kind is ops.SUM:
            return (self._sum(op),)
        if kind is ops.ACCUMULATE:
            address, term = self.operands(op)
            if term is not zero(term.type):
                builder.op(ops.ATOMIC, address, term, attribute=ops.ADD)
            return ()
        if kind in ops.ON_DIFF_VIEWS:
            return plain_access(builder, op, self.operands(op))
        return super().rewrite(op)

    def _scale(self, op: Op) -> Value:
        derivative, partial = op.operands
        if partial in self.gated:  # it may be zero where the derivative is not, so the product has no one gate
            first = self.get(derivative)
            product = self.builder.mul(first, self.get(partial))
            return self._through(first, product) if derivative in self.gated else product
        unchecked = super().get(derivative)
        if derivative in self.gates or (derivative in self.gated and not is_finite(partial)):
            self.gates[op.result] = self.gates.get(derivative, unchecked)
        return self.builder.mul(unchecked, self.get(partial))

    def _sum(self, op: Op) -> Value:
        first, second = map(self.gates.get, op.operands)
        if first is None or first is not second:
            return self.builder.add(*self.operands(op))
        self.gates[op.result] = first
        return self.builder.add(*map(super().get, op.operands))
