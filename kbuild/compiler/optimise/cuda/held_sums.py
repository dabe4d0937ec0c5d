"""Terms for a broadcast input's gradient, which a persistent thread holds for as long as their address stays the same.

Only the strides tell, at run time, which way the input is broadcast. Along the rows, a thread comes back to its own
columns, since the host makes the grid's stride a whole number of rows. Across them, a warp sums its terms first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import is_fixed_in
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, UINT, VOID
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, address, helper
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.cuda.sums import Span, Sums


class _Held(NamedTuple):
    path: TensorPath
    components: int  # in one position's slice
    offset: Value  # a variable, like the next two
    totals: Value
    steps: Value
    fixed_steps: Value | None  # what that always holds, if it follows from the parameters


class HeldSums:
    def __init__(self, rewriter: Rewriter, sums: Sums, layouts: dict[TensorPath, Layout]) -> None:
        self.rewriter, self.builder, self.sums, self.layouts = rewriter, rewriter.builder, sums, layouts
        self.held: list[_Held] = []

    def add(self, group: Span, enabled: Value, offset: Value, steps: Value, terms: Sequence[Value]) -> None:
        builder, path, type = self.builder, group.access.tensor, types.array(group.access.type, len(terms))
        size, row = types.layout(group.access.type).size, self.layouts[path].row
        constants = sorted(set(group.members.values()))
        is_whole = constants == list(range(constants[0], constants[-1] + 1, size)) and len(terms) * size % row == 0
        are_fixed = is_fixed_in(builder.function, steps)
        with builder.inside(builder.function.body):
            place, totals, kept = (builder.variable(each, "held", zero(each)) for each in (UINT, type, steps.type))
        components = row // size if is_whole else len(terms)
        self.held.append(held := _Held(path, components, place, totals, kept, steps if are_fixed else None))
        with builder.when(enabled):
            builder.store(held.steps, steps)
            with builder.when(builder.ne(builder.load(held.offset), offset)):
                self._send(held)
                builder.store(held.offset, offset)
                builder.store(held.totals, zero(type))
            pairs = zip(builder.members(builder.load(held.totals)), terms, strict=True)
            builder.store(held.totals, builder.make(type, [builder.add(*pair) for pair in pairs]))

    def release(self) -> None:
        """At the kernel's end."""
        for held in self.held:
            self._send(held)

    def _send(self, held: _Held) -> None:
        builder, layout = self.builder, self.layouts[held.path]
        tensor = self.sums.parameter(held.path)
        is_across = builder.eq(builder.value(ops.TENSOR_STRIDE, tensor, constant(INT, min(layout.strides))), 0)
        first = address(builder, self.sums.target(held.path, tensor), builder.load(held.offset), 0, layout.use.scalar)
        steps = self.rewriter.recompute(held.fixed_steps, {}) if held.fixed_steps else builder.load(held.steps)
        operands = first, steps, builder.load(held.totals), is_across
        helper(builder, ACTING, "add_held", (held.components,), VOID, *operands)
