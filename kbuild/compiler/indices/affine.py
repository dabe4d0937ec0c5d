"""32-bit integers as sums of multiples of other values. Exact, since such arithmetic wraps."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Op, Value, constant
from kbuild.compiler.ir.types import INT, UINT, Type

_MAX_TERMS = 8
_ZERO, _ONE = constant(UINT, 0), constant(UINT, 1)
_LINEAR = frozenset([ops.ADD, ops.SUB, ops.NEG, ops.MUL, ops.SHL, ops.CAST])


class Affine(NamedTuple):
    terms: tuple[tuple[Value, int], ...]  # in a fixed order, so that equal sums compare equal
    constant: int = 0

    @property
    def atom(self) -> Value | None:
        """The one value that it is, if it is just that."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    def coefficient(self, atom: Value) -> int:
        return dict(self.terms).get(atom, 0)


def _wrapped(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def is_linear(op: Op) -> bool:
    """Whether `Affines` looks through it."""
    if op.kind not in _LINEAR or op.results[0].type not in (INT, UINT):
        return False
    if op.kind is ops.MUL:
        return any(isinstance(operand, Constant) for operand in op.operands)
    if op.kind is ops.SHL:
        return isinstance(op.operands[1], Constant)
    return op.kind is not ops.CAST or op.operands[0].type in (INT, UINT)


class Affines:
    """Any value that is not such a sum is an atom, of whatever type."""

    def __init__(self) -> None:
        self._known: dict[Value, Affine] = {}
        self._order: dict[Value, int] = {}

    def of(self, value: Value) -> Affine:
        if value not in self._known:
            found = self._derive(value)
            if found is None or len(found.terms) > _MAX_TERMS:
                self._order.setdefault(value, len(self._order))
                found = Affine(((value, 1),))
            self._known[value] = found
        return self._known[value]

    def plain(self, value: Value) -> Value:
        """Without casts, or sums that come to just one value."""
        return self.of(value).atom or value

    def _derive(self, value: Value) -> Affine | None:
        op = value.op
        if isinstance(value, Constant):
            return Affine((), _wrapped(int(value.number))) if value.type in (INT, UINT) else None
        if op is None or not is_linear(op):
            return None
        parts = [self.of(operand) for operand in op.operands]
        if op.kind is ops.MUL:
            factor, other = sorted(parts, key=lambda part: bool(part.terms))
            return self.sum((other, factor.constant))
        if op.kind is ops.SHL:
            return self.sum((parts[0], 1 << min(parts[1].constant % (1 << 32), 32)))
        signs = {ops.SUB: (1, -1), ops.NEG: (-1,)}.get(op.kind, (1, 1))
        return self.sum(*zip(parts, signs, strict=False))

    def sum(self, *parts: tuple[Affine, int]) -> Affine:
        totals: dict[Value, int] = {}
        for part, factor in parts:
            for atom, coefficient in part.terms:
                totals[atom] = _wrapped(totals.get(atom, 0) + coefficient * factor)
        terms = sorted(
            ((atom, total) for atom, total in totals.items() if total), key=lambda term: self._order[term[0]]
        )
        return Affine(tuple(terms), _wrapped(sum(part.constant * factor for part, factor in parts)))


def subscript_form(affines: Affines, subscript: Value) -> Affine:
    """Right where it is below 2^31."""
    widened = (
        subscript.op is not None and subscript.op.kind is ops.CAST and subscript.op.operands[0].type in (INT, UINT)
    )
    if isinstance(subscript, Constant):
        return Affine((), int(subscript.number))
    return affines.of(subscript.op.operands[0] if subscript.op and widened else subscript)


def materialise(builder: Builder, form: Affine, type: Type = UINT) -> Value:
    """The constant comes last, so that sums which differ only in it share the rest."""
    total: Value = _ZERO
    for atom, coefficient in (*form.terms, (_ONE, form.constant)) if form.constant else form.terms:
        term = builder.cast(atom, UINT)
        if abs(coefficient) != 1:
            term = builder.value(ops.MUL, term, constant(UINT, abs(coefficient)))
        if coefficient < 0 or total is not _ZERO:
            term = builder.value(ops.SUB if coefficient < 0 else ops.ADD, total, term)
        total = term
    return builder.cast(total, type)
