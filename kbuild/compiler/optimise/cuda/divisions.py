"""Divides by the sizes of a plain function's launch with the multipliers that the host has worked out for them.

    %i / %positions.sizes[d]      ->      (high word of %i * %positions.multipliers[d] + %i) >> %positions.shifts[d]

That is exact below 2^31, where every position of a launch is.
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, constant
from kbuild.compiler.ir.positions import MULTIPLIERS, SHIFTS, SIZES, Positions
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, UINT64
from kbuild.compiler.passes.tidy import tidy


def with_multipliers(kernel: Function) -> Function:
    return tidy(_Multiplier(kernel, {}).run())


def _member(value: Value) -> tuple[Value, int] | None:
    if value.op and value.op.kind is ops.EXTRACT and isinstance(index := value.op.operands[1], Constant):
        return value.op.operands[0], int(index.number)
    return None


class _Multiplier(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        size = _member(op.operands[1]) if op.kind in (ops.DIV, ops.MOD) else None
        sizes = size and _member(size[0])
        if not (size and sizes and isinstance(sizes[0].type, Positions) and sizes[1] == SIZES):
            return super().rewrite(op)
        builder, launch, (index, divisor) = self.builder, self.get(sizes[0]), self.operands(op)
        multiplier, shift = (builder.extract(builder.extract(launch, each), size[1]) for each in (MULTIPLIERS, SHIFTS))
        product = builder.mul(builder.cast(index, UINT64), builder.cast(multiplier, UINT64))
        high = builder.cast(builder.value(ops.SHR, product, constant(UINT, 32)), UINT)
        quotient = builder.value(ops.SHR, builder.add(high, index), shift)
        return (quotient if op.kind is ops.DIV else builder.sub(index, builder.mul(quotient, divisor)),)
