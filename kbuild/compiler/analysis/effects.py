"""What an op does, counting its regions and its callee."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Effect, Function, Op, Region

_CONTROL = Effect.NESTED | Effect.TERMINATES


class Effects:
    """Remembers its answers, so use one only while the IR stays as it is."""

    def __init__(self) -> None:
        self._regions: dict[Region, Effect] = {}

    def of(self, op: Op) -> Effect:
        effects = op.kind.effects
        if Effect.NESTED not in effects:
            return effects & ~Effect.TERMINATES
        for region in (op.attribute.body,) if op.kind is ops.CALL else op.regions:
            effects |= self.of_region(region)
        return effects & ~_CONTROL

    def of_function(self, function: Function) -> Effect:
        return self.of_region(function.body)

    def of_region(self, region: Region) -> Effect:
        if region not in self._regions:
            effects = Effect.NONE
            for op in region.ops:
                effects |= self.of(op)
            self._regions[region] = effects
        return self._regions[region]
