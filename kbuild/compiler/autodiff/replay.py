"""Running primal code again, inside a backward pass, without changing any tensor a second time."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from kbuild.compiler.analysis.pointers import origin_of, tensor_of
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Value, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Pointer, Tensor, Type
from kbuild.compiler.passes.primal import plain_access
from kbuild.diagnostics import Diagnostic

_LEFT_OUT = (ops.DIFF_STORE, ops.ACCUMULATE, ops.ADD_TO_LAYER, ops.ADD_TO_BIAS, ops.PRINT)
_UPDATE = re.compile(r"\A[(*\s]*\$\d[^;=]*([-+*/|&^]=|\+\+|--)")  # of an argument, as in `*$0 += 1`


def replay(
    builder: Builder, op: Op, operands: Sequence[Value], without_writes: Callable[[Function], Function]
) -> tuple[Value, ...] | None:
    """Adds what stands for `op` in a replay, and returns its results; None if it runs again as it is."""
    kind = op.kind
    pointers = [each for each in operands if isinstance(each.type, Pointer)]
    if kind in (ops.STORE, ops.CALL) and any(origin_of(pointer) is ops.STATIC for pointer in pointers):
        message = "reverse mode cannot undo this change to a `static` variable"
        builder.op(ops.UNDERIVABLE, attribute=Diagnostic(message, op.span, "pass it as `inout`"))
    if kind in _LEFT_OUT or (kind is ops.STORE and tensor_of(operands[0])):
        return ()
    if kind is ops.RECOMPUTED:
        return (operands[1],)
    if kind is ops.DETACH and op.attribute == ops.RECOMPUTED_LATER:
        return (operands[0],)
    if kind in (*ops.ATOMICS, ops.DIFF_ADD):
        if origin_of(operands[0]) is ops.SHARED:
            builder.op(kind, *operands, attribute=op.attribute)
        return (unrepeatable_atomic(builder, op, op.result.type),)
    outs = [pointer for pointer in pointers if not tensor_of(pointer)]
    if kind is ops.TEXT and _updates_a_tensor(op, operands, outs):
        for pointer in outs:
            builder.store(pointer, unrepeatable_atomic(builder, op, pointee(pointer)))
        return tuple(unrepeatable_atomic(builder, op, result.type) for result in op.results)
    if kind is ops.CALL:
        modes = calculus.calculus_of(op.attribute).modes
        passed = [
            builder.variable(each.type.pointee, None, builder.load(each))
            if mode != "in" and isinstance(each.type, Pointer) and tensor_of(each)
            else each
            for each, mode in zip(operands, modes, strict=True)
        ]
        return builder.call(without_writes(op.attribute), *passed)
    return plain_access(builder, op, operands) if kind in (ops.DIFF_LOAD, ops.DIFF_ELEMENT) else None


def unrepeatable_atomic(builder: Builder, op: Op, type: Type) -> Value:
    message = "the gradient needs the result of this atomic operation, which cannot be repeated"
    help = "store that result in a tensor, and write a `[BackwardDerivative]` that reads it"
    return builder.value(ops.UNREPEATABLE, zero(type), attribute=Diagnostic(message, op.span, help))


def _updates_a_tensor(text: Op, operands: Sequence[Value], outs: Sequence[Value]) -> bool:
    """Whether `__intrinsic_asm` writes to a tensor in a way that would show if it ran twice.

    It must take a tensor, and have atomics or be an update that returns nothing.
    """
    held = [type for each in operands for type in types.contained_types(each.type)]
    takes_one = any(isinstance(type, Tensor) for type in held) or any(map(tensor_of, operands))
    is_update = not text.results and not outs and _UPDATE.search(text.attribute.template) is not None
    return takes_one and (text.attribute.has_atomics or is_update)


class WithoutTensorWrites(Rewriter):
    """The function with its effects on tensors left out."""

    def __init__(self, function: Function, without_writes: Callable[[Function], Function]) -> None:
        super().__init__(replace(function, calculus=None, derived_from=None), {})
        self.without_writes = without_writes

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        results = replay(self.builder, op, self.operands(op), self.without_writes)
        return super().rewrite(op) if results is None else results
