"""Symbolic sizes: expressions that the host evaluates at a launch, from its extents and the kernel's arguments.

What an analysis cannot prove, it states as a condition over these. Its own arithmetic is in doubles, which are exact
for any size that matters and never wrap.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.affine import WORDS
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, OpKind, Region, Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT, INT64, UINT, Scalar, Tensor, Type, layout, member_type

MAX_INDEX = (1 << 31) - 1  # up to here, a number is the same in every type of 32 bits or more
_MAX_TERMS = 48

PARAMETER, CONSTANT = "parameter", "constant"
_WITH_INDEX = (ops.EXTRACT, ops.TENSOR_SIZE, ops.TENSOR_STRIDE)
_KINDS = {
    kind.name: kind
    for kind in (
        *ops.OPERATORS.values(),
        *_WITH_INDEX,
        *(ops.NOT, ops.NEG, ops.MIN, ops.MAX, ops.CLAMP, ops.SELECT, ops.CAST),
        *(ops.TENSOR_RANK, ops.TENSOR_SPAN, ops.BLOCK_SIZE, ops.GRID_SIZE),
        *(ops.TENSOR_DATA, ops.BITCAST),  # the test for an absent gradient
    )
}


class Term:
    """An expression that stands apart from its function, so that it can be pickled. Equal ones are one object."""

    __slots__ = ("attribute", "kind", "operands", "size", "type", "uses_arguments")
    _made: ClassVar[dict[tuple[Any, ...], Term]] = {}
    kind: str
    type: Type
    operands: tuple[Term, ...]
    attribute: Any
    size: int  # as a tree
    uses_arguments: bool

    def __new__(cls, kind: str, type: Type, operands: tuple[Term, ...] = (), attribute: Any = None) -> Term:
        key = kind, type, operands, attribute
        if key not in cls._made:
            term = cls._made[key] = super().__new__(cls)
            term.kind, term.type, term.operands, term.attribute = key
            term.size = 1 + sum(operand.size for operand in operands)
            term.uses_arguments = kind == PARAMETER or any(operand.uses_arguments for operand in operands)
        return cls._made[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Term, (self.kind, self.type, self.operands, self.attribute)

    def __str__(self) -> str:
        if self.kind == CONSTANT or self.kind == PARAMETER:
            return f"{'$' * (self.kind == PARAMETER)}{self.attribute}"
        if self.kind == ops.CAST.name:
            return str(self.operands[0])
        return f"{self.kind}({', '.join(map(str, self.operands or [self.attribute]))})"

    def cast(self, type: Type) -> Term:
        if self.kind == CONSTANT:
            return Term(CONSTANT, type, attribute=self.attribute)
        return self if self.type is type else Term(ops.CAST.name, type, (self,), type)

    def unclamped(self) -> Term:
        """The term under its casts and under its clamps or choices with a constant, which it mostly equals."""
        choices = self.operands[1:] if self.kind == ops.SELECT.name else self.operands
        inner = [each for each in choices if each.kind != CONSTANT] or choices[:1]
        is_clamp = _KINDS.get(self.kind) in (ops.CAST, ops.MIN, ops.MAX, ops.SELECT)
        return inner[0].unclamped() if is_clamp and len(inner) == 1 else self

    def __add__(self, other: Term | int) -> Term:
        if self == ZERO and isinstance(other, Term):
            return other
        return self if other in (0, ZERO) else _apply(ops.ADD, DOUBLE, self, other)

    def __mul__(self, other: Term | int) -> Term:
        return self if other in (1, ONE) else _apply(ops.MUL, DOUBLE, self, other)

    def __and__(self, other: Term) -> Term:
        return all_of([self, other])

    def __invert__(self) -> Term:
        return {TRUE: FALSE, FALSE: TRUE}.get(self) or Term(ops.NOT.name, BOOL, (self,))

    def __floordiv__(self, other: Term) -> Term:
        """The quotient rounded towards zero."""
        if self.kind == other.kind == CONSTANT and other.attribute:
            return number(int(self.attribute / other.attribute))
        return self if other == ONE else _apply(ops.DIV, DOUBLE, self, other).cast(INT64)

    def ceildiv(self, other: Term) -> Term:
        """The quotient rounded up, of numbers that are not negative."""
        return self if other == ONE else (self + other + -1) // other

    def at_most(self, other: Term | int) -> Term:
        return TRUE if self == other else _apply(ops.LE, BOOL, self, other)

    def equals(self, other: Term) -> Term:
        return self.at_most(other) & other.at_most(self)

    def is_multiple_of(self, divisor: int) -> Term:
        return Term(ops.MOD.name, INT64, (self.cast(INT64), number(divisor).cast(INT64))).equals(ZERO)


def number(value: int) -> Term:
    return Term(CONSTANT, DOUBLE, attribute=value)


ZERO, ONE = number(0), number(1)
TRUE, FALSE = Term(CONSTANT, BOOL, attribute=True), Term(CONSTANT, BOOL, attribute=False)


def _apply(kind: OpKind, type: Type, *given: Term | int) -> Term:
    operands = tuple(each.cast(DOUBLE) if isinstance(each, Term) else number(each) for each in given)
    if kind is not ops.DIV and kind.fold and all(each.kind == CONSTANT for each in operands):
        return Term(CONSTANT, type, attribute=kind.fold(*(each.attribute for each in operands)))
    return Term(kind.name, type, operands)


def least(terms: Iterable[Term]) -> Term:
    return reduce(partial(_apply, ops.MIN, DOUBLE), dict.fromkeys(terms))


def greatest(terms: Iterable[Term]) -> Term:
    return reduce(partial(_apply, ops.MAX, DOUBLE), dict.fromkeys(terms))


def choice(condition: Term, if_true: Term, if_false: Term) -> Term:
    if condition in (TRUE, FALSE) or if_true is if_false:
        return if_false if condition == FALSE else if_true
    return Term(ops.SELECT.name, DOUBLE, (condition, if_true.cast(DOUBLE), if_false.cast(DOUBLE)))


def all_of(conditions: Iterable[Term]) -> Term:
    parts = (each.operands if each.kind == ops.AND.name else [each] for each in conditions)
    distinct = [each for each in dict.fromkeys(chain.from_iterable(parts)) if each != TRUE]
    if FALSE in distinct or not distinct:
        return FALSE if distinct else TRUE
    return Term(ops.AND.name, BOOL, tuple(distinct)) if distinct[1:] else distinct[0]


def any_of(conditions: Iterable[Term]) -> Term:
    distinct = [each for each in dict.fromkeys(conditions) if each != FALSE]
    if TRUE in distinct or not distinct:
        return TRUE if distinct else FALSE
    return reduce(lambda one, other: Term(ops.OR.name, BOOL, (one, other)), distinct)


def launch_size(kind: OpKind, axis: int) -> Term:
    return Term(kind.name, UINT, attribute=axis)


def part_of(whole: Term, index: int, kind: OpKind = ops.EXTRACT) -> Term:
    """A member of an aggregate, or a tensor's size or stride."""
    type = member_type(whole.type, index) if kind is ops.EXTRACT else INT64
    return Term(kind.name, type, (whole, Term(CONSTANT, INT, attribute=index)))


def elements_spanned(tensor: Term) -> Term:
    """The number of elements from a tensor's first to its last, with any gaps."""
    assert isinstance(tensor.type, Tensor)
    return Term(ops.TENSOR_SPAN.name, INT64, (tensor,)).ceildiv(number(layout(tensor.type.element).size))


class Product(NamedTuple):
    """A stride or a divisor, as a constant times symbolic factors."""

    coefficient: int = 1
    factors: tuple[Term, ...] = ()

    @staticmethod
    def of(term: Term) -> Product:
        """Equal to the term modulo 2^32."""
        if term.kind == CONSTANT:
            return Product(int(term.attribute))
        if term.kind == ops.CAST.name and term.operands[0].type in WORDS and term.type in (*WORDS, DOUBLE):
            return Product.of(term.operands[0])
        if term.kind == ops.MUL.name and term.type in (*WORDS, DOUBLE):
            return reduce(Product.times, map(Product.of, term.operands))
        return Product(1, (term,))

    def times(self, other: Product) -> Product:
        return Product(self.coefficient * other.coefficient, self.factors + other.factors)

    def over(self, other: Product) -> Product | None:
        """The exact quotient, if there is one."""
        left = list(self.factors)
        for factor in other.factors:
            if factor not in left:
                return None
            left.remove(factor)
        divides = other.coefficient and self.coefficient % other.coefficient == 0
        return Product(self.coefficient // other.coefficient, tuple(left)) if divides else None

    def equals(self, other: Product) -> bool:
        return self.over(other) == Product()

    @property
    def term(self) -> Term:
        return reduce(Term.__mul__, [*self.factors, number(self.coefficient)])

    @property
    def is_exact(self) -> Term:
        """The condition that the kernel, in any of its types, computes this very number."""
        signed = [each for each in self.factors if each.kind not in (ops.TENSOR_SIZE.name, ops.BLOCK_SIZE.name)]
        return all_of([*map(ONE.at_most, signed), ZERO.at_most(self.coefficient), self.term.at_most(MAX_INDEX)])


class HostTerms:
    """Finds the terms for a kernel's values."""

    def __init__(self, kernel: Function, most: int = _MAX_TERMS) -> None:
        self._most = most  # nodes in a term
        self._parameters = [Term(PARAMETER, each.type, attribute=at) for at, each in enumerate(kernel.parameters)]
        self.known: dict[Value, Term | None] = dict(zip(kernel.parameters, self._parameters, strict=True))

    def at(self, path: TensorPath) -> Term:
        """The term for a part of a parameter."""
        return reduce(part_of, path[1:], self._parameters[path[0]])

    def of(self, value: Value, depth: int = 0) -> Term | None:
        """None if it varies; and for a float, which the host may round otherwise."""
        if isinstance(value.type, Scalar) and value.type.is_float:
            return None
        if isinstance(value, Constant):
            return Term(CONSTANT, value.type, attribute=value.number)
        op = value.op
        # The host evaluates a term unguarded, so it takes no index that could be out of range.
        is_safe = op and op.kind.name in _KINDS and (op.kind not in _WITH_INDEX or isinstance(op.operands[1], Constant))
        if value not in self.known and op and is_safe and depth < self._most // 4:
            operands = [self.of(operand, depth + 1) for operand in op.operands]
            if op.kind in _WITH_INDEX and operands[1]:  # one type, so that equal terms compare equal
                operands[1] = operands[1].cast(INT)
            term = Term(op.kind.name, value.type, tuple(filter(None, operands)), op.attribute)
            self.known[value] = term if all(operands) and term.size <= self._most else None
        return self.known.get(value)


def in_order(terms: Iterable[Term]) -> list[Term]:
    """The terms and all their parts, each once and after its operands."""
    found: dict[Term, None] = {}

    def add(term: Term) -> None:
        if term not in found:
            for operand in term.operands:
                add(operand)
            found[term] = None

    for term in terms:
        add(term)
    return list(found)


class Launch(NamedTuple):
    """A dispatch in host code."""

    grid: Sequence[Value]
    block: Sequence[Value]
    arguments: Sequence[Value]

    def compute(self, builder: Builder, term: Term) -> Value:
        known: dict[Term, Value] = {}
        for each in in_order([term]):
            known[each] = self._computed(builder, each, [known[operand] for operand in each.operands])
        return known[term]

    def _computed(self, builder: Builder, term: Term, operands: list[Value]) -> Value:
        if term.kind == CONSTANT:
            return constant(term.type, term.attribute)
        if term.kind == PARAMETER:
            return self.arguments[int(term.attribute)]
        kind = _KINDS[term.kind]
        if kind is ops.BLOCK_SIZE or kind is ops.GRID_SIZE:
            return builder.cast((self.block if kind is ops.BLOCK_SIZE else self.grid)[term.attribute], term.type)
        if kind is ops.AND and term.type is BOOL:
            return reduce(builder.and_, operands)
        return builder.value(kind, *operands, attribute=term.attribute)


def as_function(term: Term, parameters: Sequence[Type]) -> Function:
    """A function of the grid's three extents, the block's three and a kernel's parameters, which gives an int64."""
    extents = [Value(INT64, f"{extent}_{axis}") for extent in ("grid", "block") for axis in "xyz"]
    arguments = list(map(Value, parameters))
    builder = Builder(Function("at_launch", Region(*extents, *arguments), INT64))
    builder.op(ops.RETURN, builder.cast(Launch(extents[:3], extents[3:], arguments).compute(builder, term), INT64))
    return builder.function
