"""A kernel's values that the host can work out for itself, from the arguments and the launch's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, constant
from kbuild.compiler.ir.types import INT64, Scalar, Type

_MAX_DEPTH = 12
_MAX_TERMS = 48

_PARAMETER, _CONSTANT = "parameter", "constant"
_KINDS = {
    kind.name: kind
    for kind in (
        *ops.OPERATORS.values(),
        *(ops.NOT, ops.NEG, ops.MIN, ops.MAX, ops.SELECT, ops.CAST, ops.EXTRACT),
        *(ops.TENSOR_SIZE, ops.TENSOR_RANK, ops.BLOCK_SIZE, ops.GRID_SIZE),
        *(ops.TENSOR_DATA, ops.BITCAST),  # the test for an absent gradient
    )
}


class Term(NamedTuple):
    """One such value, apart from its function, so that it can be pickled."""

    kind: str
    type: Type
    operands: tuple[Term, ...] = ()
    attribute: Any = None

    def size(self) -> int:
        return 1 + sum(operand.size() for operand in self.operands)


def number(value: int) -> Term:
    return Term(_CONSTANT, INT64, attribute=value)


def _is_safe(op: Op) -> bool:
    """The host computes it unguarded, so it takes no index that could be out of range."""
    is_indexed = op.kind is ops.EXTRACT or op.kind is ops.TENSOR_SIZE
    return op.kind.name in _KINDS and (not is_indexed or isinstance(op.operands[1], Constant))


class Uniforms:
    def __init__(self, kernel: Function) -> None:
        self._terms: dict[Value, Term | None] = {
            parameter: Term(_PARAMETER, parameter.type, attribute=index)
            for index, parameter in enumerate(kernel.parameters)
        }

    def of(self, value: Value, depth: int = 0) -> Term | None:
        """None for a float too, which the host may round otherwise."""
        if isinstance(value.type, Scalar) and value.type.is_float:
            return None
        if isinstance(value, Constant):
            return Term(_CONSTANT, value.type, attribute=value.number)
        if value not in self._terms and value.op and _is_safe(value.op) and depth < _MAX_DEPTH:
            operands = [self.of(operand, depth + 1) for operand in value.op.operands]
            term = Term(value.op.kind.name, value.type, tuple(filter(None, operands)), value.op.attribute)
            self._terms[value] = term if all(operands) and term.size() <= _MAX_TERMS else None
        return self._terms.get(value)


class Launch(NamedTuple):
    """A dispatch in host code."""

    grid: Sequence[Value]
    block: Sequence[Value]
    arguments: Sequence[Value]

    def compute(self, builder: Builder, term: Term) -> Value:
        if term.kind == _CONSTANT:
            return constant(term.type, term.attribute)
        if term.kind == _PARAMETER:
            return self.arguments[int(term.attribute)]
        kind = _KINDS[term.kind]
        if kind is ops.BLOCK_SIZE or kind is ops.GRID_SIZE:
            return builder.cast((self.block if kind is ops.BLOCK_SIZE else self.grid)[term.attribute], term.type)
        operands = [self.compute(builder, operand) for operand in term.operands]
        return builder.value(kind, *operands, attribute=term.attribute)
