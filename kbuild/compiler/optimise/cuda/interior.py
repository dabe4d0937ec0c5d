"""The kernel as it is for threads whose subscripts need no clamping.

    %t[max(%x - 1, 0)]      ->      if %x - 1 >= 0 { %t[%x - 1] }

The result is right only where its one `if` is taken, so it serves as the interior of a tiled variant and no more.
"""

from __future__ import annotations

from functools import reduce

from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.indices.accesses import global_axis
from kbuild.compiler.indices.affine import Affines, subscript_form
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.passes.tidy import tidy


def without_clamps(kernel: Function) -> Function:
    threads, affines = Uniformity(kernel, lambda op: False), Affines()
    subscripts = [each for op in kernel.body.walk() if op.kind is ops.TENSOR_ELEMENT for each in op.operands[1:]]
    pending = [atom for subscript in subscripts for atom, _ in subscript_form(affines, subscript).terms]
    clamps: dict[Op, Value] = {}
    for value in pending:
        op = value.op
        if op is None or op in clamps or op.kind not in (ops.MIN, ops.MAX, ops.CLAMP) or value.type not in (INT, UINT):
            continue
        moving = [operand for operand in op.operands if threads.of(operand)]
        if (
            len(moving) == 1
            and Varies.TIME not in threads.of(value)
            and (op.kind is not ops.CLAMP or moving[0] is op.operands[0])
        ):
            atoms = [atom for atom, _ in affines.of(moving[0]).terms]
            if any(global_axis(atom) is not None or (atom.op and atom.op.kind in (ops.MIN, ops.MAX)) for atom in atoms):
                clamps[op] = moving[0]
                pending += atoms
    return tidy(_Unclamp(kernel, clamps).run()) if clamps else kernel


class _Unclamp(CanonicalSums):
    def __init__(self, kernel: Function, clamps: dict[Op, Value]) -> None:
        super().__init__(kernel, {})
        self.clamps = clamps

    def run(self) -> Function:
        builder, holds = self.builder, []
        for op, moving in self.clamps.items():
            bounds = [self.early(operand) for operand in op.operands if operand is not moving]
            tests = {ops.MAX: [ops.GE], ops.MIN: [ops.LE], ops.CLAMP: [ops.GE, ops.LE]}[op.kind]
            holds += [builder.value(test, self.early(moving), bound) for test, bound in zip(tests, bounds, strict=True)]
        with builder.when(reduce(builder.and_, holds)):
            self.rewrite_all(self.original.body.ops[:-1])
        builder.op(ops.RETURN)
        return builder.function

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return (self.get(self.clamps[op]),) if op in self.clamps else super().rewrite(op)
