"""What an op does, counting its regions and its callee."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import NamedTuple

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import OBSERVABLE, Constant, Effect, Function, Op, Region
from kbuild.compiler.ir.types import Pointer, member_count


def may_run_early(op: Op) -> bool:
    """Whether it is safe where it was not asked for, as a subscript that may be out of range is not."""
    if op.kind is not ops.EXTRACT:
        return op.kind.is_pure
    whole, index = op.operands
    return isinstance(index, Constant) and 0 <= index.number < member_count(whole.type)


class _Summary(NamedTuple):
    """A function's effects, less those on its own variables."""

    through_parameters: Effect
    elsewhere: Effect


class Effects:
    """Remembers its answers, so use one only while the IR stays as it is."""

    def __init__(self) -> None:
        self._regions: dict[Region, Effect] = {}
        self._functions: dict[Function, _Summary] = {}

    def of(self, op: Op) -> Effect:
        if op.kind is ops.CALL:
            return self.of_function(op.attribute)
        if not op.regions:
            return Effect.NONE if op.kind.terminates else op.kind.effects
        return _union(set(map(self.of_region, op.regions)))

    def is_observable(self, op: Op) -> bool:
        return bool(self.of(op) & OBSERVABLE) if op.regions or op.kind is ops.CALL else op.kind.is_observable

    def of_function(self, function: Function) -> Effect:
        summary = self._summary(function)
        return summary.through_parameters | summary.elsewhere

    def of_region(self, region: Region) -> Effect:
        if region not in self._regions:
            self._regions[region] = _union({self.of(op) for op in region.ops if not op.kind.is_pure})
        return self._regions[region]

    def _summary(self, function: Function) -> _Summary:
        if function in self._functions:
            return self._functions[function]
        assert function.body.terminator, f"{function} has no body yet"
        through_parameters: set[Effect] = set()
        # A hand-written derivative must run even where its primal does nothing.
        elsewhere = {Effect.WRITES} if function.calculus and function.calculus.custom else set()
        for op in function.body.walk():
            if op.kind is ops.CALL:
                effects, others = self._summary(op.attribute)
                elsewhere.add(others)
                pointers = [operand for operand in op.operands if isinstance(operand.type, Pointer)]
            elif op.kind is ops.LOAD or op.kind is ops.STORE:
                effects, pointers = op.kind.effects, [op.operands[0]]
            else:
                if not op.kind.is_pure and not op.regions and op.kind is not ops.VARIABLE:
                    elsewhere.add(self.of(op))
                continue
            for base in map(base_of, pointers):
                if base in function.parameters:
                    through_parameters.add(effects)
                elif base.op is None or base.op.kind is not ops.VARIABLE:
                    elsewhere.add(effects)
        self._functions[function] = _Summary(_union(through_parameters), _union(elsewhere))
        return self._functions[function]


def _union(effects: set[Effect]) -> Effect:
    return reduce(or_, effects) if effects else Effect.NONE
