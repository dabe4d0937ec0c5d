"""The values that a piece of code uses and defines, and the part of it that some values need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from kbuild.compiler.analysis.sites import Site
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


def all_sources(values: Iterable[Value], sites: Mapping[Op, Site]) -> set[Value]:
    """All that the values may depend on. What a branch or a loop gives may depend on whatever it uses."""
    owners = {argument: op for op in sites for region in op.regions for argument in region.arguments}
    pending, seen = list(values), set[Op]()
    for value in pending:
        if (op := value.op or owners.get(value)) and op not in seen:
            seen.add(op)
            pending += operands_in([op])
    return set(pending)
