"""Follows the bits of floats that have derivatives through integers, to where a float is made of them again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.autodiff import partials
from kbuild.compiler.autodiff.activity import Activity, Graph, carries, spread
from kbuild.compiler.autodiff.gradient_effects import STORES, memory_of
from kbuild.compiler.autodiff.prepare import differentiable
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.control import handovers
from kbuild.compiler.ir.nodes import Op, Value
from kbuild.compiler.ir.types import Pointer, Scalar

# A float's bits are still a float's after these. After a product, they are taken for a hash.
_EDITS = (ops.BITCAST, ops.CAST, ops.AND, ops.OR, ops.XOR, ops.NOT, ops.SHL, ops.SHR, ops.ADD, ops.SUB)
_CHOICES = (ops.MIN, ops.MAX, ops.SELECT, ops.MAKE)


def floats_from_bits(activity: Activity) -> list[Op]:
    """The ops that make such a float, or call a function that does."""
    return _Bits(activity).remakers()


def _takes_apart(op: Op) -> bool:
    return op.kind is ops.BITCAST and carries(op.operands[0]) and not carries(op.result)


def _puts_together(op: Op) -> bool:
    return op.kind is ops.BITCAST and carries(op.result) and not carries(op.operands[0])


def _holder(value: Value) -> Hashable:
    """The node for a value, or for what a pointer leads to."""
    return memory_of(value) or base_of(value) if isinstance(value.type, Pointer) else value


def _is_float(value: Value) -> bool:
    return isinstance(value.type, Scalar) and value.type.is_float


class _Bits:
    def __init__(self, activity: Activity) -> None:
        self._activity, self._body = activity, list(activity.prepared.body.walk())
        self._takes_apart, self._puts_together = OpSearch(_takes_apart), OpSearch(_puts_together)
        self._hashes = OpSearch(lambda op: op.kind is ops.MUL and not carries(op.result))

    def remakers(self) -> list[Op]:
        punning = [op for op in self._body if self._is_punning(op)]
        if not punning:
            return []
        flows: Graph = defaultdict(list)
        for op in self._body:
            for source, target in self._steps(op):
                flows[_holder(source)] += [] if _is_float(target) else [_holder(target)]
        bits = spread(dict.fromkeys(result for op in punning for result in op.results if not _is_float(result)), flows)
        return [
            op
            for op in self._body
            if (_puts_together(op) or (self._is_plain_call(op) and self._puts_together(op)))
            and any(_holder(operand) in bits for operand in op.operands)
        ]

    def _is_plain_call(self, op: Op) -> bool:
        """Whether it calls a function that may pass bits on, and that nobody has given a derivative or denied one."""
        if op.kind is not ops.CALL or self._hashes(op):
            return False
        described = calculus.calculus_of(callee := self._activity.callee_of(op))
        return not described.constant and (described.automatic or not differentiable(callee))

    def _is_punning(self, op: Op) -> bool:
        is_varied = not self._activity.varied.isdisjoint(op.operands)
        return is_varied and (_takes_apart(op) or (self._is_plain_call(op) and self._takes_apart(op)))

    def _steps(self, op: Op) -> Iterator[tuple[Value, Value]]:
        kind, operands = op.kind, op.operands
        if op.regions:
            yield from handovers(op)
        elif kind in STORES:
            yield operands[-1], operands[0]
            yield from ((operands[0], result) for result in op.results)
        elif kind in (ops.LOAD, ops.EXTRACT):
            yield operands[0], op.result
        elif partials.is_collective(op):
            yield operands[partials.combined(op)], op.result
        elif kind in (*_EDITS, *_CHOICES) or self._is_plain_call(op):
            yield from ((operand, result) for operand in operands for result in op.results)
