"""Moves a kernel's shared variables into dynamic shared memory, which alone may pass 48 KiB.

    %tile = shared [tile]      ->      %tile = dynamic_shared<float[16384], 1024>

The helpers that use them are copied, since another kernel may keep the same variables elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import Rewriter, reachable
from kbuild.compiler.ir.types import Array
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, helper

MAX_STATIC_BYTES = 48 << 10
MAX_DYNAMIC_BYTES = 227 << 10  # on the GPUs that have the most


def shared_alignment(variable: SharedVariable) -> int:
    """Arrays get enough for wide loads, and for the matrix fragments that CUDA text may load from them."""
    size, natural, _ = types.layout(variable.type)
    return max(natural, min(size & -size, 32)) if isinstance(variable.type, Array) else natural


def size_of(variable: SharedVariable) -> int:
    return types.layout(variable.type).size


def static_bytes(variables: Sequence[SharedVariable]) -> int:
    """ptxas picks their order, so this allows for padding after each."""
    alignment = max(map(shared_alignment, variables), default=1)
    return sum(size + -size % alignment for size in map(size_of, variables))


def dynamic_bytes(variables: Sequence[SharedVariable]) -> int:
    return sum(map(size_of, variables))


def in_dynamic_memory(kernel: Function, shared: SharedVariables) -> Function:
    # Each size is a multiple of its alignment, so this order needs no padding.
    variables = sorted(shared.of(kernel), key=shared_alignment, reverse=True)
    offsets = dict(zip(variables, accumulate(map(size_of, variables), initial=0), strict=False))
    done: dict[Function, Function] = {}
    for function in filter(shared.of, reachable([kernel])):
        done[function] = _Move(function, done, offsets).run()
    return done[kernel]


class _Move(Rewriter):
    def __init__(
        self, function: Function, callees: dict[Function, Function], offsets: dict[SharedVariable, int]
    ) -> None:
        super().__init__(function, callees)
        self.offsets = offsets

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is not ops.SHARED:
            return super().rewrite(op)
        arguments = op.attribute.type, self.offsets[op.attribute]
        (place,) = helper(self.builder, PURE, "dynamic_shared", arguments, op.result.type)
        return (self.builder.named(place, op.attribute.name),)
