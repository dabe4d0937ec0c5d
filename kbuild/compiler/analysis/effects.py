"""What an op does, counting its regions and its callee."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Effect, Function, Op, Region, Value
from kbuild.compiler.ir.types import Pointer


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
        effects = Effect.NONE
        for region in op.regions:
            effects |= self.of_region(region)
        return effects

    def of_function(self, function: Function) -> Effect:
        summary = self._summary(function)
        return summary.through_parameters | summary.elsewhere

    def of_region(self, region: Region) -> Effect:
        if region not in self._regions:
            effects = Effect.NONE
            for op in region.ops:
                if op.kind.effects is not Effect.NONE:
                    effects |= self.of(op)
            self._regions[region] = effects
        return self._regions[region]

    def _summary(self, function: Function) -> _Summary:
        if function in self._functions:
            return self._functions[function]
        through_parameters = Effect.NONE
        # A hand-written derivative must run even where its primal does nothing.
        elsewhere = Effect.WRITES if function.calculus and function.calculus.custom else Effect.NONE
        for op in function.body.walk():
            pointers: list[Value] = []
            if op.kind is ops.CALL:
                effects, others = self._summary(op.attribute)
                elsewhere |= others
                pointers = [operand for operand in op.operands if isinstance(operand.type, Pointer)]
            elif op.kind is ops.LOAD or op.kind is ops.STORE:
                effects, pointers = op.kind.effects, [op.operands[0]]
            elif op.kind.effects is not Effect.NONE and not op.regions and op.kind is not ops.VARIABLE:
                elsewhere |= self.of(op)
            for base in map(base_of, pointers):
                if base in function.parameters:
                    through_parameters |= effects
                elif base.op is None or base.op.kind is not ops.VARIABLE:
                    elsewhere |= effects
        self._functions[function] = _Summary(through_parameters, elsewhere)
        return self._functions[function]
