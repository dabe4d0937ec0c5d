"""The values that a piece of code uses and defines, and the part of it that some values need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kbuild.compiler.ir.nodes import Op, Value


def operands_in(code: Iterable[Op]) -> set[Value]:
    """The values that these ops use, in their regions too."""
    return {operand for op in code for inner in op.walk() for operand in inner.operands}


def values_within(op: Op) -> set[Value]:
    """The values that its regions define, at any depth."""
    return {value for inner in op.walk() for region in inner.regions for value in region.definitions()}


def backward_slice(values: Iterable[Value], run: Sequence[Op]) -> list[Op]:
    """The ops of a straight run that must be copied to compute the values again, in their order."""
    needed, found = set(values), []
    for op in reversed(run):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed |= operands_in([op])
    return found[::-1]
