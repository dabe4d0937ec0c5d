"""Turns the ops on a warp's matrices into calls to cuda/matrices.h.

%c = multiply %lane, %a, %b, %c      ->      %c = multiply<M, N, K> %a, %b, %c
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.analysis.uniformity import Varies, among_threads
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import is_active_mask
from kbuild.compiler.ir.nodes import Function, Op, Value, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.tiles import corner_of, moved_by, sheet_of, tile_of
from kbuild.compiler.ir.types import INT64, UINT, Use
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, Arguments, helper, instance
from kbuild.compiler.passes.tidy import tidy


def with_matrix_helpers(kernel: Function) -> Function:
    has_matrices = any(op.kind in ops.MATRIX_OPS for op in kernel.body.walk())
    return tidy(_Lowerer(kernel).run()) if has_matrices else kernel


def matrix_of(builder: Builder, corner: Op, operands: Sequence[Value], rank: int = 2) -> Value:
    """The `kb::Matrix` in a tensor's last dimensions that a corner is of, given what stands for its operands."""
    tensor, *subscripts = operands
    first = builder.value(corner.kind, tensor, *subscripts[:-rank], *[zero(UINT)] * rank, attribute=corner.attribute)
    dimensions = len(subscripts) - rank, len(subscripts) - 1
    return helper(builder, PURE, "matrix_at", dimensions, instance("Matrix", pointee(first)), first, tensor)[0]


def is_second(read: Op) -> bool:
    return sheet_of(read.result.type).use is Use.MatrixB


class _Lowerer(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        threads = among_threads(kernel)
        by_all = [op for op in kernel.body.walk() if not threads.reached(op) & Varies.THREAD]
        # If every thread uses a matrix, all warps are whole, and so a shuffle that every thread makes needs no mask.
        self.unmasked = set(by_all if any(op.kind in ops.MATRIX_OPS for op in by_all) else ())

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.WAVE_READ and is_active_mask(op.operands[0]) and op in self.unmasked:
            return helper(self.builder, ACTING, "in_lane", (), op.result.type, *self.operands(op)[1:])
        if op.kind not in ops.MATRIX_OPS:
            return super().rewrite(op)
        builder, (first, *rest) = self.builder, self.operands(op)

        def call(name: str, arguments: Arguments, *operands: Value) -> tuple[Value, ...]:
            return helper(builder, ACTING, name, arguments, op.attribute.result, *operands)

        if op.kind is ops.MULTIPLY:
            a, b, c = rest
            sizes = *sheet_of(c.type).stored, sheet_of(a.type).columns
            return call("multiply", (*sizes, tile_of(a).element, tile_of(c).element), a, b, c)
        if op.kind is ops.FLIP:
            return call("flip", (*sheet_of(rest[0].type).stored, tile_of(rest[0]).element), *rest)
        corner, (_, row, column, *stored) = corner_of(op), rest
        arguments = *sheet_of(moved_by(op)).stored, op.attribute.is_transposed
        if corner.kind is ops.MEMBER:
            (matrix,) = helper(builder, PURE, "matrix_in", (), instance("Matrix", pointee(first)), first, row)
            if op.results:
                return call("read_array", (*arguments, is_second(op)), matrix)
            row = column = zero(INT64)
        else:
            matrix = matrix_of(builder, corner, self.operands(corner))
        return call(op.kind.name, arguments, matrix, row, column, *stored)
