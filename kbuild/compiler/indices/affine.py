"""Integers as sums of multiples of other values. Arithmetic wraps, so a form is exact modulo 2^32 at any width."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import permutations
from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Op, Value, constant
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64, Type

WORDS = (INT, UINT, INT64, UINT64)  # the types that keep the low 32 bits
_MAX_TERMS = 8
_ZERO, _ONE = constant(UINT, 0), constant(UINT, 1)
_SIGNS = {ops.ADD: (1, 1), ops.SUB: (1, -1), ops.NEG: (-1,), ops.CAST: (1,), ops.BITCAST: (1,)}


class Affine(NamedTuple):
    terms: tuple[tuple[Value, int], ...]  # in a fixed order, so that equal sums compare equal
    constant: int = 0

    @property
    def atom(self) -> Value | None:
        """The one value that it is, if it is just that."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    @property
    def atoms(self) -> Iterator[Value]:
        return (atom for atom, _ in self.terms)

    def coefficient(self, atom: Value) -> int:
        return dict(self.terms).get(atom, 0)

    def plus(self, number: int) -> Affine:
        return Affine(self.terms, wrapped(self.constant + number))

    def substitute(self, get: Callable[[Value], Value]) -> Affine:
        return Affine(tuple((get(atom), coefficient) for atom, coefficient in self.terms), self.constant)


def wrapped(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def linear_weights(op: Op) -> tuple[int, ...] | None:
    """What each operand is multiplied by, if the op's result is their weighted sum."""
    if not op.operands or op.operands[0].type not in WORDS or not op.results or op.results[0].type not in WORDS:
        return None
    left, right = op.operands[0], op.operands[-1]
    if op.kind is ops.MUL and isinstance(left, Constant):
        return 0, int(left.number)
    if op.kind is ops.MUL and isinstance(right, Constant):
        return int(right.number), 0
    if op.kind is ops.SHL and isinstance(right, Constant):
        return 1 << min(int(right.number), 32), 0
    return _SIGNS.get(op.kind)


class Affines:
    """Finds forms. Any value that is not such a sum is an atom, of whatever type."""

    def __init__(self) -> None:
        self._known: dict[Value, Affine] = {}
        self._order: dict[Value, int] = {}

    def of(self, value: Value) -> Affine:
        if value not in self._known:
            found = self._derive(value)
            if found is None or len(found.terms) > _MAX_TERMS:
                self._rank(value)
                found = Affine(((value, 1),))
            self._known[value] = found
        return self._known[value]

    def _rank(self, atom: Value) -> int:
        return self._order.setdefault(atom, len(self._order))

    def _derive(self, value: Value) -> Affine | None:
        if isinstance(value, Constant) and value.type in WORDS:
            return Affine((), wrapped(int(value.number)))
        if value.op and (weights := linear_weights(value.op)):
            return self._rejoined(self.sum(*zip(map(self.of, value.op.operands), weights, strict=True)))
        return None

    def _rejoined(self, form: Affine) -> Affine:
        """With `a` in place of `a / 32 * 32 + a % 32`."""
        for (quotient, stride), (remainder, step) in permutations(form.terms, 2):
            div, mod = quotient.op, remainder.op
            if div and mod and (div.kind, mod.kind) == (ops.DIV, ops.MOD) and div.operands == mod.operands:
                whole, by = div.operands
                if isinstance(by, Constant) and by.number > 0 and whole.type in WORDS and stride == by.number * step:
                    digits = Affine(((quotient, stride), (remainder, step)))
                    return self.sum((form, 1), (digits, -1), (self.of(whole), step))
        return form

    def sum(self, *parts: tuple[Affine, int]) -> Affine:
        totals: dict[Value, int] = {}
        for part, factor in parts:
            for atom, coefficient in part.terms:
                totals[atom] = wrapped(totals.get(atom, 0) + coefficient * factor)
        terms = tuple((atom, totals[atom]) for atom in sorted(totals, key=self._rank) if totals[atom])
        return Affine(terms, wrapped(sum(part.constant * factor for part, factor in parts)))


def materialise(builder: Builder, form: Affine, type: Type = UINT) -> Value:
    """Computes a form. The constant comes last, so that sums which differ only in it share the rest."""
    total: Value = _ZERO
    for atom, coefficient in (*form.terms, (_ONE, form.constant)) if form.constant else form.terms:
        term = builder.cast(atom, UINT)
        if abs(coefficient) != 1:
            term = builder.value(ops.MUL, term, constant(UINT, abs(coefficient)))
        if coefficient < 0 or total is not _ZERO:
            term = builder.value(ops.SUB if coefficient < 0 else ops.ADD, total, term)
        total = term
    return builder.cast(total, type)
