"""A kernel that runs one thread at a time, with the lanes of a vector as the team that shares its loops over a row."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.row_loops import RowLoops, ShareRows
from kbuild.compiler.passes.tidy import tidy


def along_rows(form: Form, loops: RowLoops) -> Function:
    """It takes the user's thread along x and the number of lanes after its own parameters. Its own x is the lane."""
    return tidy(_InLanes(form, loops).run())


class _InLanes(ShareRows):
    def __init__(self, form: Form, loops: RowLoops) -> None:
        super().__init__(form, loops)
        self.thread, self.size = Value(UINT, "x"), Value(UINT, "lanes")
        self.builder.function.body.arguments += (self.thread, self.size)
        self.rank = self.builder.value(ops.THREAD_INDEX, attribute=0)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.THREAD_INDEX and op.attribute == 0:
            return (self.thread,)
        if op.kind is ops.GLOBAL_INDEX and op.attribute == 0:
            block, size = (self.builder.value(kind, attribute=0) for kind in (ops.BLOCK_INDEX, ops.BLOCK_SIZE))
            return (self.builder.add(self.builder.mul(block, size), self.thread),)
        return super().rewrite(op)
