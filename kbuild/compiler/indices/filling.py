"""Host code that tells whether a launch writes all of a tensor, which then need not be filled with zeros."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from kbuild.compiler.indices.coverage import MAX_EXTENT, Cover
from kbuild.compiler.indices.terms import Launch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import FALSE, Value, constant
from kbuild.compiler.ir.types import INT64, MAX_RANK, Tensor, Vector

_MAX_COVERS = 4  # that a call tries


def is_written(
    builder: Builder, launch: Launch, covers: Sequence[Cover], path: tuple[int, ...], tensor: Value
) -> Value:
    tried = [cover for cover in covers if cover.path == path][:_MAX_COVERS]
    return reduce(builder.or_, [FALSE, *(_fits(builder, launch, cover, tensor) for cover in tried)])


def _fits(builder: Builder, launch: Launch, cover: Cover, tensor: Value) -> Value:
    assert isinstance(tensor.type, Tensor)
    sizes = [builder.value(ops.TENSOR_SIZE, tensor, constant(INT64, dimension)) for dimension in range(MAX_RANK)]
    lanes = tensor.type.element.length if isinstance(tensor.type.element, Vector) else 1
    tests = [builder.lt(0, blocks) for blocks in launch.grid]
    tests += [launch.compute(builder, condition) for condition in cover.conditions]
    tests.append(builder.eq(reduce(builder.mul, [constant(INT64, 1), *sizes[len(cover.limits) :]]), lanes))
    for size, limits in zip(sizes, cover.limits, strict=False):
        bounds = [constant(INT64, MAX_EXTENT), *(launch.compute(builder, limit) for limit in limits)]
        tests += [builder.arithmetic(ops.LE, size, bound) for bound in bounds]
    return reduce(builder.and_, tests)
