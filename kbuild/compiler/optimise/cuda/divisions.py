"""Divides by the sizes of a plain function's launch with the multipliers that the host has worked out for them.

    %i / %positions.sizes[d]      ->      (high word of %i * %positions.multipliers[d] + %i) >> %positions.shifts[d]

That is exact below 2^31, where every position of a launch is.
"""

from __future__ import annotations

from kbuild.compiler.analysis.paths import path_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value, constant
from kbuild.compiler.ir.positions import MULTIPLIERS, SHIFTS, SIZES, Positions
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, UINT64
from kbuild.compiler.passes.tidy import tidy


def with_multipliers(kernel: Function) -> Function:
    return tidy(_Multiplier(kernel, {}).run())


class _Multiplier(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        match path_of(op.operands[1]) if op.kind in (ops.DIV, ops.MOD) else ():
            case (Value(type=Positions()) as launch, field, int(dimension)) if field == SIZES:
                return self._multiplied(op, self.get(launch), dimension)
        return super().rewrite(op)

    def _multiplied(self, op: Op, launch: Value, dimension: int) -> tuple[Value, ...]:
        builder, (index, divisor) = self.builder, self.operands(op)
        multiplier, shift = (builder.extract(builder.extract(launch, at), dimension) for at in (MULTIPLIERS, SHIFTS))
        product = builder.mul(builder.cast(index, UINT64), builder.cast(multiplier, UINT64))
        high = builder.cast(builder.value(ops.SHR, product, constant(UINT, 32)), UINT)
        quotient = builder.value(ops.SHR, builder.add(high, index), shift)
        return (quotient if op.kind is ops.DIV else builder.sub(index, builder.mul(quotient, divisor)),)
