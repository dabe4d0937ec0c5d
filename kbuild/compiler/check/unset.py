"""Variables with no initialiser start at zero, except where that would cost time and nothing seems to need it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, zero

_MOST_BYTES_ALWAYS_CLEARED = 64  # a larger one that is first stored to, such as a stack, is left as it is


def clear_unset_variables(functions: Iterable[Function]) -> None:
    """In place."""
    for function in functions:
        first_uses = _first_uses(function)
        for region in _regions(function.body) if first_uses else ():
            own = set(region.ops)
            unset = [op for op in region.ops if op in first_uses and _needs_zeros(op, *first_uses[op], own)]
            stores = {op: _store_of_zeros(function, op) for op in unset}
            region.ops[:] = [each for op in region.ops for each in (op, *stores.get(op, ()))]


def _regions(body: Region) -> Iterator[Region]:
    yield body
    yield from [region for op in body.walk() for region in op.regions]


def _first_uses(function: Function) -> dict[Op, tuple[Op, int]]:
    """For each variable, the first op that takes its address or a member's, and as which operand."""
    variables: dict[Value, Op] = {}
    found: dict[Op, tuple[Op, int]] = {}
    for op in function.body.walk():
        if op.kind is ops.VARIABLE:
            variables[op.result] = op
        for position, operand in enumerate(op.operands):
            if operand in variables and op.kind is ops.MEMBER:
                variables[op.result] = variables[operand]
            elif operand in variables:
                found.setdefault(variables[operand], (op, position))
    return found


def _needs_zeros(variable: Op, use: Op, position: int, beside: set[Op]) -> bool:
    stores = use.kind is ops.STORE and position == 0
    if stores and use.operands[0] is variable.result and use in beside:
        return False
    fills = stores or (use.kind is ops.CALL and calculus.calculus_of(use.attribute).modes[position] == "out")
    return not fills or types.layout(variable.attribute).size <= _MOST_BYTES_ALWAYS_CLEARED


def _store_of_zeros(function: Function, variable: Op) -> list[Op]:
    builder = Builder(function)
    builder.span = variable.span
    with builder.inside(Region()) as region:
        builder.store(variable.result, zero(variable.attribute))
    return region.ops
