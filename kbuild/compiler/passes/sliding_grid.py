"""Lets an entry point's kernel run a grid that is past CUDA's limits in y or z, one window of it at a time.

block_index y;  grid_size y      ->      block_index y + %window[0][y];  %window[1][y]
"""

from __future__ import annotations

from collections.abc import Callable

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


def with_window(kernel: Function, along_x: bool) -> Function | None:
    """The kernel with a `kb::host::Window` after its parameters, unless it has no need of one."""

    def asks_about_grid(op: Op) -> bool:
        return op.kind in (ops.BLOCK_INDEX, ops.GRID_SIZE) and (along_x or op.attribute > 0)

    asks = OpSearch(asks_about_grid)
    if not asks(kernel):
        return None
    flat = tidy(Inliner(lambda callee, arguments: asks(callee)).inline(kernel))
    return _InWindow(flat, asks_about_grid).run() if asks(flat) else None


class _InWindow(Rewriter):
    def __init__(self, kernel: Function, asks_about_grid: Callable[[Op], bool]) -> None:
        super().__init__(kernel, {})
        self.asks_about_grid = asks_about_grid
        self.window = Value(types.array(types.vector(UINT, 3), 2), "window")
        self.builder.function.body.arguments += (self.window,)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if not self.asks_about_grid(op):
            return super().rewrite(op)
        first, grid = (self.builder.extract(each, op.attribute) for each in self.builder.members(self.window))
        return (grid if op.kind is ops.GRID_SIZE else self.builder.add(super().rewrite(op)[0], first),)
