"""Running primal code again, inside a backward pass, without changing any tensor a second time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kbuild.compiler.analysis.pointers import origin_of, tensor_of
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Pointer
from kbuild.compiler.passes.primal import plain_access
from kbuild.diagnostics import Diagnostic


def replay(
    builder: Builder, op: Op, operands: Sequence[Value], quiet: Callable[[Function], Function]
) -> tuple[Value, ...] | None:
    """What stands for `op`; None if it runs again as it is."""
    kind = op.kind
    pointers = [each for each in operands if isinstance(each.type, Pointer)]
    if kind in (ops.STORE, ops.CALL) and any(origin_of(pointer) is ops.STATIC for pointer in pointers):
        reason = Diagnostic(
            "reverse mode cannot undo this change to a `static` variable", op.span, "pass it as `inout`"
        )
        builder.op(ops.UNDERIVABLE, attribute=reason)
    if kind in (ops.DIFF_STORE, ops.ACCUMULATE, ops.PRINT) or (kind is ops.STORE and tensor_of(operands[0])):
        return ()
    if kind in (ops.ATOMIC, ops.COMPARE_EXCHANGE):
        if origin_of(operands[0]) is ops.SHARED:
            builder.op(kind, *operands, attribute=op.attribute)
        help = "store that result in a tensor, and write a `[BackwardDerivative]` that reads it"
        reason = Diagnostic(
            "the gradient needs the result of this atomic operation, which cannot be repeated", op.span, help
        )
        return (builder.value(ops.UNREPEATABLE, zero(op.result.type), attribute=reason),)
    if kind is ops.CALL:
        modes = calculus.calculus_of(op.attribute).modes
        passed = [
            builder.variable(each.type.pointee, None, builder.load(each))
            if mode != "in" and isinstance(each.type, Pointer) and tensor_of(each)
            else each
            for each, mode in zip(operands, modes, strict=True)
        ]
        return builder.call(quiet(op.attribute), *passed)
    return plain_access(builder, op, operands) if kind is ops.DIFF_LOAD else None


class Quiet(Rewriter):
    """The function with its effects on tensors left out."""

    def __init__(self, function: Function, quiet: Callable[[Function], Function]) -> None:
        super().__init__(replace(function, calculus=None, derived_from=None), {})
        self.quiet = quiet

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        results = replay(self.builder, op, self.operands(op), self.quiet)
        return super().rewrite(op) if results is None else results
