"""The shapes for which a kernel is sure to stay within its tensors, whatever they hold and however it is launched."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.paths import name_at, tensor_path
from kbuild.compiler.deep_stack import on_deep_stack
from kbuild.compiler.indices.accesses import launch_axes, tensor_uses
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.coverage import countdown
from kbuild.compiler.indices.dependence import Nesting
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, zero
from kbuild.compiler.ir.types import INT, UINT, Vector
from kbuild.compiler.optimise.canonical import flatten
from kbuild.diagnostics import error

Dimension = tuple[str, int]  # of the tensor of that name


class Bounds(NamedTuple):
    """It holds for sizes below 2^31."""

    needs: list[tuple[Dimension, Dimension | int]]  # the first must be as large as the second
    lanes: dict[str, int]  # of each tensor of vectors
    depth: int  # its work grows as this power of the sizes


@on_deep_stack
def find_bounds(kernel: Function) -> Bounds:
    """Raises UserError at what keeps it from knowing."""
    flat, affines = flatten(kernel, small=True), Affines()
    uses = tensor_uses(flat, affines) if flat else None
    if flat is None or uses is None or any(use.escapes for use in uses.values()):
        raise error(f"`{kernel.name}` is too large to follow, or uses pointers or CUDA text", kernel.span)
    if loop := next((op for op in flat.body.walk() if op.kind is ops.LOOP), None):
        raise error(f"`{kernel.name}` has a loop that does not simply count", loop.span)
    finder, needs, loops = _Finder(Nesting(flat, affines)), [], 0
    for use in uses.values():
        name = use.name.removesuffix(".grad") if use.path[-2:] == (1, 0) else use.name
        for access in use.accesses:
            around = finder.nesting.chain(access.op)
            loops = max(loops, sum(op.kind is ops.FOR and not isinstance(op.operands[1], Constant) for op in around))
            for dimension, subscript in enumerate(access.subscripts):
                if (bound := finder.bound(subscript, access.op)) is None:
                    raise error(f"no size of a tensor is seen to limit this subscript of `{name}`", access.op.span)
                needs.append(((name, dimension), bound))
    lanes = {use.name: use.type.element.length for use in uses.values() if isinstance(use.type.element, Vector)}
    return Bounds(needs, lanes, len(launch_axes(flat)) + loops)


class _Finder:
    def __init__(self, nesting: Nesting) -> None:
        self.nesting, self.affines = nesting, nesting.affines

    def bound(self, subscript: Affine, access: Op) -> Dimension | int | None:
        """What it is below, and it is not negative."""
        if not subscript.terms:
            return subscript.constant + 1 if subscript.constant >= 0 else None
        below: list[tuple[Value, Value]] = []
        natural = {self.affines.of(op.result) for op in self.nesting.kernel.body.walk() if op.kind is ops.GLOBAL_INDEX}
        for loop in (op for op in self.nesting.chain(access) if op.kind is ops.FOR):
            if isinstance(start := loop.operands[0], Constant) and start.number >= 0:
                counters = list(filter(None, [loop.regions[0].arguments[0], countdown(loop)]))
                below += [(counter, loop.operands[1]) for counter in counters]
                natural.update(map(self.affines.of, counters))
        for test, truth in self.nesting.facts(access):
            if test.kind in (ops.LT, ops.GT) if truth else test.kind in (ops.GE, ops.LE):
                left, right = test.operands
                below.append((left, right) if test.kind in (ops.LT, ops.GE) else (right, left))
            elif test.kind is (ops.GE if truth else ops.LT) and test.operands[1] is zero(INT):
                natural.add(self.affines.of(test.operands[0]))
        limits = (
            self._size(limit)
            for value, limit in below
            if self.affines.of(value) == subscript and (value.type is UINT or subscript in natural)
        )
        return next(filter(None, limits), None)

    def _size(self, limit: Value) -> Dimension | int | None:
        op = limit.op
        if op is None:
            return max(int(limit.number), 1) if isinstance(limit, Constant) else None
        if op.kind is ops.CAST and limit.type in (INT, UINT):
            return self._size(op.operands[0])
        if op.kind is ops.SELECT and op.operands[2] is zero(limit.type):  # a derivative's count of turns
            return self._size(op.operands[1])
        if op.kind is not ops.TENSOR_SIZE or not isinstance(dimension := op.operands[1], Constant):
            return None
        path = tensor_path(kernel := self.nesting.kernel, op.operands[0])
        return (name_at(kernel, path), int(dimension.number)) if path else None
