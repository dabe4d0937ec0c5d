"""A module's defines as numbers, for the manifest's expressions and for Python."""

from __future__ import annotations

import re
from contextlib import suppress

from kbuild.compiler.ir import numbers
from kbuild.compiler.ir.nodes import Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, UINT64
from kbuild.diagnostics import Span, error

_C_INTEGER = re.compile(r"([-+]?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|\d+))[uUlL]*")
_C_FLOAT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[fFhHlL]*")


def define_number(text: str) -> bool | int | float | None:
    """A define's value if its text is a plain number, or else None."""
    literal = text.strip().removeprefix("(").removesuffix(")").strip()
    if literal in ("true", "false"):
        return literal == "true"
    with suppress(ValueError):
        whole = _C_INTEGER.fullmatch(literal)
        if whole:
            return int(whole[1], 8 if re.fullmatch(r"[-+]?0\d+", whole[1]) else 0)
        real = _C_FLOAT.fullmatch(literal)
        if real:
            return float(real[1])
    return None


def define_value(name: str, text: str, span: Span) -> Value:
    number = define_number(text)
    if isinstance(number, bool | float):
        return constant(BOOL if isinstance(number, bool) else DOUBLE, number)
    for type in (INT64, UINT64):
        if number is not None and number in numbers.integer_range(type):
            return constant(type, number)
    raise error(f"the define `{name}` is `{text}`, but an expression can use only a plain number", span)
