"""Subscripts that split a flat index, such as `i % w`, `i / w % h` and `i / (w * h)`, as the digits of that number."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiler.indices.affine import WORDS, Affine
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import MAX_INDEX, ONE, Product, Term, all_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Op, OpKind, Value, constant
from kbuild.compiler.ir.types import INT


class Division(NamedTuple):
    kind: OpKind  # DIV or MOD
    dividend: Value
    divisor: Value


class Digit(NamedTuple):
    """`whole / divisor % modulus`."""

    whole: Affine
    divisor: Product = Product()
    modulus: Product | None = None
    earlier_moduli: tuple[Product, ...] = ()  # that were taken on the way, and leave no trace unless they are inexact
    signs: frozenset[bool] = frozenset()  # whether each division reads a number past `MAX_INDEX` as a negative one

    @property
    def is_exact(self) -> Term:
        """The condition under which the kernel computes it, for a `whole` from 0 to `MAX_INDEX`."""
        products = [self.divisor, *self.earlier_moduli, *([self.modulus] if self.modulus else [])]
        return all_of([*(each.is_exact for each in products), *(ONE.at_most(by.term) for by in self.earlier_moduli)])


def division_of(facts: Facts, op: Op | None) -> Division | None:
    """The division of integers that the op is, which may be spelled as a shift or a mask."""
    if op is None or op.kind not in (ops.DIV, ops.MOD, ops.SHR, ops.AND) or op.result.type not in WORDS:
        return None
    left, right = op.operands
    if op.kind is ops.DIV or op.kind is ops.MOD:
        return Division(op.kind, left, right)
    if not isinstance(right, Constant) or not 0 < right.number < (31 if op.kind is ops.SHR else 1 << 30):
        return None
    kind, by = (ops.DIV, 1 << int(right.number)) if op.kind is ops.SHR else (ops.MOD, int(right.number) + 1)
    is_division = by.bit_count() == 1 and facts.ranges.of(left).low >= 0
    return Division(kind, left, constant(left.type, by)) if is_division else None


def digit_of(facts: Facts, form: Affine) -> Digit:
    """A form that splits nothing is its own only digit."""
    division = division_of(facts, form.atom.op) if form.atom else subtracted_remainder(facts, form)
    term = facts.terms.of(division.divisor) if division and facts.is_exact(division.dividend) else None
    if division is None or term is None:
        return Digit(form)
    by, dividend = _as_product(term), facts.affines.of(division.dividend)
    inner = digit_of(facts, dividend)
    rest = inner.modulus.over(by) if inner.modulus else None
    if inner.modulus and not rest:
        inner = Digit(dividend)
    elif inner.modulus:
        inner = inner._replace(earlier_moduli=(*inner.earlier_moduli, inner.modulus))
    if not (values := facts.ranges.of(division.dividend)).fits(INT) or values.low < 0:
        inner = inner._replace(signs=inner.signs | {values.low < 0})
    if division.kind is ops.MOD:
        return inner._replace(modulus=by)
    return inner._replace(divisor=inner.divisor.times(by), modulus=rest)


def _as_product(divisor: Term) -> Product:
    """It equals the divisor where `is_exact` holds, so it leaves out the clamp to an int that narrowing adds."""
    product = Product.of(divisor)
    if (
        product.coefficient == 1
        and len(product.factors) == 1
        and product.factors[0].kind in (ops.MIN.name, ops.MAX.name)
    ):
        inner, bound = product.factors[0].operands
        if bound.attribute == (MAX_INDEX if product.factors[0].kind == ops.MIN.name else -MAX_INDEX - 1):
            return _as_product(inner)
    return product


def subtracted_remainder(facts: Facts, form: Affine) -> Division | None:
    """Matches `a - a / b * b`."""
    for quotient, stride in facts.delinearise(form)[0]:
        division = division_of(facts, quotient.atom.op) if quotient.atom else None
        if division and division.kind is ops.DIV and (by := facts.terms.of(division.divisor)):
            subtracted = facts.affines.sum((form, 1), (facts.affines.of(division.dividend), -1))
            is_alone = len(subtracted.terms) == 1 and facts.delinearise(subtracted)[0] == [(quotient, stride)]
            if is_alone and not subtracted.constant and stride.over(_as_product(by)) == Product(-1):
                return division._replace(kind=ops.MOD)
    return None


def lowest_digits(digits: Iterable[Digit]) -> list[Digit]:
    """Those digits of one number that follow each other with no gap, from its lowest up."""
    left, found = list(digits), list[Digit]()
    reached: Product | None = Product()
    while reached and (following := [each for each in left if each.divisor.equals(reached)]):
        found.append(digit := min(following, key=lambda each: each.modulus is not None))
        left.remove(digit)
        reached = digit.modulus and digit.divisor.times(digit.modulus)
    return found
