"""Makes variables with no initialiser, and `out` arguments, start at zero. A later pass drops the needless zeros."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, pointee, zero


def clear_unset_variables(functions: Iterable[Function]) -> None:
    """Adds the zeroing stores to the functions, in place."""
    cooperates = OpSearch(lambda op: op.kind.cooperates or op.kind is ops.TEXT)
    for function in functions:
        builder, first_uses = Builder(function), _first_uses(function)
        for region in [function.body, *(region for op in function.body.walk() for region in op.regions)]:
            own = set(region.ops)
            with builder.inside(Region()) as cleared:
                for op in region.ops:
                    builder.span = op.span
                    if op.kind is ops.CALL:
                        _add_call(builder, op, cooperates)
                        continue
                    cleared.ops.append(op)
                    if op in first_uses and not (first_uses[op] in own and _sets(first_uses[op], op.result)):
                        builder.store(op.result, zero(op.attribute))
            region.ops = cleared.ops


def _first_uses(function: Function) -> dict[Op, Op]:
    """For each variable that is used, the first op that takes its address."""
    found: dict[Op, Op] = {}
    for op in function.body.walk():
        for operand in op.operands:
            if operand.op and operand.op.kind is ops.VARIABLE:
                found.setdefault(operand.op, op)
    return found


def _sets(op: Op, variable: Value) -> bool:
    if op.kind is ops.CALL:
        return op.operands.count(variable) == 1 and _modes(op)[op.operands.index(variable)] == "out"
    return op.kind is ops.STORE and op.operands[0] is variable


def _modes(call: Op) -> tuple[str, ...]:
    return calculus.calculus_of(call.attribute).modes


def _add_call(builder: Builder, call: Op, cooperates: OpSearch) -> None:
    """Adds a call with its `out` arguments zeroed, except for memory that threads may be filling together."""
    operands, modes = list(call.operands), _modes(call)
    read = {base_of(operand) for operand, mode in zip(operands, modes, strict=True) if mode != "out"}
    copies = []
    for position, pointer in enumerate(call.operands):
        if modes[position] != "out":
            continue
        origin, nothing = origin_of(pointer), zero(pointee(pointer))
        if origin is ops.VARIABLE and base_of(pointer) not in read:
            builder.store(pointer, nothing)
        elif origin in (ops.VARIABLE, ops.STATIC) or (origin is ops.TENSOR_ELEMENT and not cooperates(call)):
            operands[position] = builder.variable(nothing.type, None, nothing)  # the callee may still read the original
            copies.append((pointer, operands[position]))
    call.operands = tuple(operands)
    builder.region.ops.append(call)
    for pointer, copy in copies:
        builder.store(pointer, builder.load(copy))
