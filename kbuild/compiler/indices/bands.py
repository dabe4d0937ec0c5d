"""Subscripts that are one pitch apart, as the `j` and `j + half` of a rotation are, and so lie in bands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import Product


class Bands(NamedTuple):
    """Each subscript is `lowest` plus its number times `pitch`."""

    lowest: Affine
    pitch: Product
    numbers: list[int]


def bands_of(facts: Facts, subscripts: Sequence[Affine]) -> Bands | None:
    """None unless they differ, and only by multiples of one size that is fixed for the launch."""
    offsets = [_as_product(facts, facts.affines.sum((each, 1), (subscripts[0], -1))) for each in subscripts]
    factors = {each.factors for each in offsets if each and each.coefficient}
    if None in offsets or len(factors) != 1:
        return None
    coefficients = [each.coefficient for each in offsets if each]
    lowest, following, *_ = sorted(set(coefficients))
    step = following - lowest
    if any((each - lowest) % step for each in coefficients):
        return None
    numbers = [(each - lowest) // step for each in coefficients]
    return Bands(subscripts[numbers.index(0)], Product(step, factors.pop()), numbers)


def _as_product(facts: Facts, form: Affine) -> Product | None:
    if not form.terms:
        return Product(form.constant)
    (atom, coefficient), *others = form.terms
    term = None if others or form.constant else facts.terms.of(atom)
    return Product.of(term).times(Product(coefficient)) if term else None
