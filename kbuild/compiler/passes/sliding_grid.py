"""Lets an entry point's kernel run a grid that is past CUDA's limits in y or z, one window of it at a time.

block_index y;  grid_size y      ->      block_index y + %window[0];  %window[2]
"""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.options import Options
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.tidy import tidy


def may_slide(kernel: Function, options: Options) -> bool:
    """CUDA text that names the grid would see only the window."""

    def names_grid(op: Op) -> bool:
        texts = (op.attribute.template, *op.attribute.preludes) if op.kind is ops.TEXT else ()
        return any(name in text for text in texts for name in ("blockIdx", "gridDim", "ctaid"))

    return options.is_entry_kernel(kernel.name) and not OpSearch(names_grid)(kernel)


def _asks_about_grid(op: Op) -> bool:
    return op.kind in (ops.BLOCK_INDEX, ops.GRID_SIZE) and op.attribute > 0


def with_window(kernel: Function) -> Function | None:
    """The kernel with a `kb::host::Window` after its parameters, unless it has no need of one."""
    asks = OpSearch(_asks_about_grid)
    if not asks(kernel):
        return None
    flat = tidy(Inliner(lambda callee, arguments: asks(callee)).inline(kernel))
    return _InWindow(flat).run() if asks(flat) else None


class _InWindow(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.window = Value(types.vector(UINT, 4), "window")
        self.builder.function.body.arguments += (self.window,)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if not _asks_about_grid(op):
            return super().rewrite(op)
        if op.kind is ops.GRID_SIZE:
            return (self.builder.extract(self.window, op.attribute + 1),)
        return (self.builder.add(super().rewrite(op)[0], self.builder.extract(self.window, op.attribute - 1)),)
