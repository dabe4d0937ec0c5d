"""Lets the runtime give each thread of a backward kernel a replica of a gradient, so that sums get a fixed order.

    atomic add (tensor_element %t, ...)      ->      atomic add (in_thread_replica (tensor_element %t, ...), %t)

The runtime then runs a window of the grid at a time, with no more threads than replicas.
"""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import source_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter, reachable
from kbuild.compiler.ir.types import DOUBLE, FLOAT, Tensor, Vector
from kbuild.compiler.optimise.cuda.gpu_ops import READING, helper


def _adds_floats(op: Op) -> bool:
    is_add = op.kind is ops.ATOMIC and op.attribute is ops.ADD and op.result.type in (FLOAT, DOUBLE)
    return is_add and not ((source := source_of(op.operands[0])) and source.kind is ops.SHARED)


def _tensor_with_room(op: Op) -> Value | None:
    source = source_of(op.operands[0])
    if not source or source.kind is not ops.TENSOR_ELEMENT or not isinstance(type := source.operands[0].type, Tensor):
        return None
    return source.operands[0] if len(source.operands) + isinstance(type.element, Vector) <= types.MAX_RANK else None


def with_thread_replicas(kernel: Function) -> Function | None:
    """None unless it adds floats to tensors, and each such add can be moved."""
    functions, adds = reachable([kernel]), OpSearch(_adds_floats)
    found = [op for function in functions for op in function.body.walk() if _adds_floats(op)]
    if not found or not all(map(_tensor_with_room, found)):
        return None
    done: dict[Function, Function] = {}
    for function in filter(adds, functions):
        done[function] = _Mover(function, done).run()
    return done[kernel]


class _Mover(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if not (_adds_floats(op) and (tensor := _tensor_with_room(op))):
            return super().rewrite(op)
        place, term = self.operands(op)
        (own,) = helper(self.builder, READING, "in_thread_replica", (), place.type, place, self.get(tensor))
        return self.builder.op(ops.ATOMIC, own, term, attribute=ops.ADD)
