"""The shapes for which a kernel is sure to stay within its tensors, whatever they hold and however it is launched."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.access import tensors_among
from kbuild.compiler.deep_stack import on_deep_stack
from kbuild.compiler.indices.accesses import tensor_uses
from kbuild.compiler.indices.affine import WORDS
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.loops import LoopRange
from kbuild.compiler.indices.terms import ZERO, Product, Term, part_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function
from kbuild.compiler.ir.types import DOUBLE, MAX_RANK, Field, Vector
from kbuild.compiler.optimise.canonical import canonical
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
    facts = canonical(kernel)
    uses = tensor_uses(facts) if facts else None
    if facts is None or uses is None or any(use.escapes or use.is_flat for use in uses.values()):
        raise error(f"`{kernel.name}` is too large to follow, or uses pointers or CUDA text", kernel.span)
    strided = {loop.op for loop in facts.loops.values() if _has_small_step(facts, loop)}
    if loop := next((op for op in facts.sites if op.kind is ops.LOOP and op not in strided), None):
        raise error(f"`{kernel.name}` has a loop that does not simply count", loop.span)
    dimensions = {
        part_of(facts.terms.at(tensor.path), at, ops.TENSOR_SIZE): (tensor.name, at)
        for tensor in tensors_among(
            [Field(each.name or f"_{at}", each.type) for at, each in enumerate(kernel.parameters)]
        )
        for at in range(MAX_RANK)
    }
    needs, depth = [], 0
    for use in uses.values():
        name = use.name.removesuffix(".grad") if use.path[-2:] == (1, 0) else use.name
        for access in use.accesses:
            loops = facts.sites[access.op].loops
            depth = max(depth, sum(op.kind is ops.LOOP or not isinstance(op.operands[1], Constant) for op in loops))
            for at, subscript in enumerate(access.subscripts):
                bounds = (_as_size(limit, dimensions) for limit in facts.limits(subscript, access.op))
                if (bound := next(filter(None, bounds), None)) is None:
                    raise error(f"no size of a tensor is seen to limit this subscript of `{name}`", access.op.span)
                needs.append(((name, at), bound))
    lanes = {use.name: use.type.element.length for use in uses.values() if isinstance(use.type.element, Vector)}
    return Bounds(needs, lanes, len(facts.axes) + depth)


def _has_small_step(facts: Facts, loop: LoopRange) -> bool:
    """Whether it is sure to end, whatever the arguments are: it goes up to a size, by a step that they do not set."""
    stop, step = facts.terms.of(loop.stop), facts.terms.of(loop.step)
    return bool(stop and step and stop.unclamped().kind == ops.TENSOR_SIZE.name and not step.uses_arguments)


def _as_size(limit: Term, dimensions: dict[Term, Dimension]) -> Dimension | int | None:
    """A dimension or a number that the limit does not pass."""
    if limit.kind == ops.CAST.name and limit.type in WORDS:
        return _as_size(limit.operands[0], dimensions)
    if limit.kind == ops.SELECT.name and limit.operands[2].cast(DOUBLE) == ZERO:  # a derivative's count of iterations
        return _as_size(limit.operands[1], dimensions)
    product = Product.of(limit)
    return dimensions.get(limit) if product.factors else max(product.coefficient, 1)
