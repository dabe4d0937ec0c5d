"""Adds that a persistent thread makes to the same addresses for each of its rows, as to a weight's gradient.

for each row { add %w[%j], %v }      ->      for each row { %sum += %v };  add %w[%j], %sum
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.sites import sites_in
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, helper
from kbuild.compiler.optimise.scalar_accesses import WRITE
from kbuild.compiler.passes.tidy import tidy

_MOST_TOGETHER = 8


def with_column_sums(kernel: Function, tensors: Collection[TensorPath], has_teams: bool) -> Function:
    """If it `has_teams`, those of a block go over the same columns, and sum them before they add."""
    return tidy(_Summer(kernel, tensors, has_teams).run())


class _Summer(Rewriter):
    def __init__(self, kernel: Function, tensors: Collection[TensorPath], has_teams: bool) -> None:
        super().__init__(kernel, {})
        self.has_teams, self.sites = has_teams, sites_in(kernel)
        own = {(ops.THREAD_INDEX, axis) for axis in range(1 if has_teams else 3)}
        self.sums = {
            op: self.builder.variable(op.attribute.type, "sum", zero(op.attribute.type))
            for op in self.sites
            if op.kind is WRITE and op.attribute.tensor in tensors
            if all(each in kernel.parameters or launch_index(each) in own for each in inputs_of(op.operands[:3]))
        }

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if total := self.sums.get(op):
            builder.store(total, builder.add(builder.load(total), self.get(op.operands[3])))
            return ()
        if op is self.original.body.ops[-1]:
            adds = sorted(self.sums, key=lambda add: add.attribute.tensor)
            for _, run in groupby(adds, lambda add: (add.attribute, self.sites[add].region)):
                together = list(run)
                for start in range(0, len(together), _MOST_TOGETHER):
                    self._flush(together[start : start + _MOST_TOGETHER])
        return super().rewrite(op)

    def _flush(self, adds: list[Op]) -> None:
        """They lie in one region. If a thread never got there, their addresses may be out of range."""
        builder, type = self.builder, types.array(adds[0].attribute.type, len(adds))
        totals = builder.make(type, [builder.load(self.sums[add]) for add in adds])
        if self.has_teams:
            (totals,) = helper(builder, ACTING, "over_teams", (), type, totals)
        with builder.when(builder.not_(*helper(builder, PURE, "all_zero", (), BOOL, totals))):
            known: dict[Value, Value] = {}
            for add, total in zip(adds, builder.members(totals), strict=True):
                place = [self.recompute(each, known) for each in add.operands[:3]]
                builder.op(WRITE, *place, total, attribute=add.attribute)
