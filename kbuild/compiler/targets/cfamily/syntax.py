"""C++ expressions as text that knows how tightly it binds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

CONDITIONAL, OR, AND, BITWISE, COMPARISON, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(10)

BINARY_PRECEDENCE = {
    "||": OR,
    "&&": AND,
    **dict.fromkeys(["&", "|", "^"], BITWISE),
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], COMPARISON),
    **dict.fromkeys(["<<", ">>"], SHIFT),
    **dict.fromkeys(["+", "-"], SUM),
    **dict.fromkeys(["*", "/", "%"], PRODUCT),
}


class Expression(NamedTuple):
    text: str
    precedence: int = ATOM
    # What `!` or `*` would give, where that is simpler than applying it.
    undone: Expression | None = None

    def __str__(self) -> str:
        return self.text

    def within(self, precedence: int) -> str:
        """The text as an operand that must bind at least this tightly, in parentheses if need be."""
        return self.text if self.precedence >= precedence else f"({self.text})"


def binary(left: Expression, symbol: str, right: Expression) -> Expression:
    precedence = BINARY_PRECEDENCE[symbol]
    if precedence in (BITWISE, SHIFT):  # few readers know how these bind, and compilers warn
        return Expression(f"{left.within(UNARY)} {symbol} {right.within(UNARY)}", precedence)
    if precedence == COMPARISON:
        sides = [f"({side})" if side.text[0] == "!" else side.within(SHIFT) for side in (left, right)]
        return Expression(f"{sides[0]} {symbol} {sides[1]}", precedence)
    if precedence == OR:
        return Expression(f"{left if left.precedence == OR else left.within(BITWISE)} || {right.within(BITWISE)}", OR)
    return Expression(f"{left.within(precedence)} {symbol} {right.within(precedence + 1)}", precedence)


def unary(symbol: str, operand: Expression) -> Expression:
    return Expression(symbol + operand.within(ATOM), UNARY)


def negation(condition: Expression) -> Expression:
    return condition.undone or Expression("!" + condition.within(ATOM), UNARY, condition)


def address_of(place: Expression) -> Expression:
    return Expression("&" + place.within(ATOM), UNARY, place)


def dereference(pointer: Expression) -> Expression:
    return pointer.undone or unary("*", pointer)


def field_of(whole: Expression, field: str) -> Expression:
    is_pointee = whole.precedence == UNARY and whole.text[0] == "*"
    return Expression(f"{whole.text[1:]}->{field}" if is_pointee else f"{whole.within(ATOM)}.{field}")


def conditional(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    return Expression(f"{condition.within(OR)} ? {if_true.within(OR)} : {if_false}", CONDITIONAL)


def call(function: str, arguments: Iterable[Expression | str]) -> Expression:
    return Expression(f"{function}({', '.join(map(str, arguments))})")


def literal(field: object) -> str:
    """A Python value as C++. A tuple is an initialiser list, and a string is taken to be C++ already."""
    if isinstance(field, tuple):
        return initialiser(field)
    return str(field).lower() if isinstance(field, bool) else str(field)


def initialiser(fields: Iterable[object]) -> str:
    return f"{{{', '.join(map(literal, fields))}}}"
