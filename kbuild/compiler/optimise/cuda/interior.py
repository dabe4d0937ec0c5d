"""The kernel as it is for threads whose subscripts need no clamping.

    %t[max(%x - 1, 0)]      ->      if %x - 1 >= 0 { %t[%x - 1] }

The result is right only where its one `if` is taken, so it serves as the interior of a tiled variant and no more.
"""

from __future__ import annotations

from functools import reduce

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.launch import global_axis, launch_index
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.passes.tidy import tidy


def without_clamps(form: Form) -> Function:
    facts, clamps = form.facts, dict[Op, Value]()
    pending = [atom for use in form.uses.values() for access in use.accesses for atom in access.atoms]
    for value in pending:
        op = value.op
        if op is None or op in clamps or op.kind not in (ops.MIN, ops.MAX, ops.CLAMP) or value.type not in (INT, UINT):
            continue
        moving = [operand for operand in op.operands if not facts.is_fixed(operand)]
        is_early = all(launch_index(each) or facts.is_fixed(each) for each in inputs_of([value]))
        if len(moving) == 1 and is_early and (op.kind is not ops.CLAMP or moving[0] is op.operands[0]):
            atoms = list(facts.affines.of(moving[0]).atoms)
            if any(global_axis(atom) is not None or (atom.op and atom.op.kind in (ops.MIN, ops.MAX)) for atom in atoms):
                clamps[op] = moving[0]
                pending += atoms
    return tidy(_Unclamp(form.kernel, clamps).run()) if clamps else form.kernel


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
