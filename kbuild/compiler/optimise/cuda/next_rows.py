"""A persistent thread asks the L2 cache for its next row as it loads this one, since few threads fit beside it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import VOID
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, address, helper
from kbuild.compiler.optimise.scalar_accesses import READ, Scalars, place_of
from kbuild.compiler.passes.tidy import tidy


def with_next_rows(kernel: Function) -> Function:
    return tidy(_Fetcher(kernel).run())


class _Fetcher(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.loop = next(op for op in kernel.body.ops if op.kind is ops.FOR)
        self.row = self.loop.regions[0].arguments[0]

    def _follows_row(self, op: Op) -> bool:
        inputs = inputs_of(op.operands[1:3]) if op.kind is READ else set()
        others = inputs - {self.row, *self.original.parameters}
        return self.row in inputs and all(map(launch_index, others))

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        """The requests follow each run of loads, which they would otherwise hold up."""
        builder = self.builder
        for is_loading, members in groupby(old_ops, lambda op: op.kind.is_pure or op.kind is READ):
            run = list(members)
            super().rewrite_all(run)
            spans: dict[tuple[Scalars, Value], Op] = {}
            for op in filter(self._follows_row, run if is_loading else ()):
                spans.setdefault((op.attribute, place_of(op).enabled), op)
            known = {self.row: builder.add(self.get(self.row), self.get(self.loop.operands[2]))} if spans else {}
            for op in spans.values():
                tensor, offset = (self.recompute(each, known) for each in op.operands[1:3])
                has_next = builder.lt(known[self.row], self.get(self.loop.operands[1]))
                is_wanted = builder.and_(self.get(op.operands[0]), has_next)
                place = address(builder, tensor, offset, 0, op.attribute.type)
                helper(builder, ACTING, "fetch_ahead", (), VOID, place, is_wanted)
