"""Whether an output must be filled with zeros before its kernel runs."""

from __future__ import annotations

from functools import reduce

from kbuild.compiler.analysis.access import TensorAccess
from kbuild.compiler.analysis.coverage import MAX_EXTENT, Cover
from kbuild.compiler.analysis.uniforms import Launch
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Value, constant
from kbuild.compiler.ir.types import BOOL, INT64, MAX_RANK, Vector

_MAX_COVERS = 4  # that a call tries


def fill_unless_written(builder: Builder, launch: Launch, kernel: Routine, access: TensorAccess, tensor: Value) -> None:
    covers = [] if access.usage.loaded else [cover for cover in kernel.covers if cover.path == access.path]
    proofs = [_fits(builder, launch, cover, access, tensor) for cover in covers[:_MAX_COVERS]]
    with builder.when(builder.not_(reduce(builder.or_, [constant(BOOL, False), *proofs]))):
        builder.op(ops.ZERO_FILL, tensor)


def _fits(builder: Builder, launch: Launch, cover: Cover, access: TensorAccess, tensor: Value) -> Value:
    sizes = [builder.value(ops.TENSOR_SIZE, tensor, constant(INT64, dimension)) for dimension in range(MAX_RANK)]
    lanes = access.element.length if isinstance(access.element, Vector) else 1
    tests = [builder.lt(0, blocks) for blocks in launch.grid]
    tests += [launch.compute(builder, condition) for condition in cover.conditions]
    tests.append(builder.eq(reduce(builder.mul, [constant(INT64, 1), *sizes[len(cover.limits) :]]), lanes))
    for size, limits in zip(sizes, cover.limits, strict=False):
        bounds = [constant(INT64, MAX_EXTENT), *(launch.compute(builder, limit) for limit in limits)]
        tests += [builder.arithmetic(ops.LE, size, bound) for bound in bounds]
    return reduce(builder.and_, tests)
