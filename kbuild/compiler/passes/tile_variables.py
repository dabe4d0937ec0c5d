"""Passes tiles across branches and loops in variables, so that a later pass need only see to loads and stores.

%t = if %c { yield %a } else { yield %b }      ->      if %c { store %v, %a } else { store %v, %b };  %t = load %v
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, destinations, initial, is_loop, steering_operands
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Tile


class TilesInVariables(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function, {})
        self.variables: dict[Value, Value] = {}
        self.targets: dict[Op, Sequence[Value]] = {}  # where each terminator's operands go

    def _declare(self, op: Op) -> None:
        passed = carried(op) if op.kind is ops.FOR else (*carried(op), *op.results)
        for value in passed:
            if isinstance(value.type, Tile):
                self.variables[value] = self.builder.variable(value.type, value.name)
        if op.kind is ops.FOR:
            for result, value in zip(op.results, passed, strict=True):
                if value in self.variables:
                    self.variables[result] = self.variables[value]
        self.targets |= destinations(op)

    def _sent(self, values: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        """Stores the tiles among them, and gives the others."""
        for value, target in zip(values, targets, strict=True):
            if target in self.variables and value is not target:
                self.builder.store(self.variables[target], self.get(value))
        return [self.get(value) for value, target in zip(values, targets, strict=True) if target not in self.variables]

    def _region(self, old: Region) -> Region:
        kept = {each: Value(each.type, each.name) for each in old.arguments if each not in self.variables}
        with self.builder.inside(Region(*kept.values())) as new:
            self.values |= {each: kept.get(each) or self.builder.load(self.variables[each]) for each in old.arguments}
            self.rewrite_all(old.ops)
        return new

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind.terminates and op in self.targets:
            return builder.op(op.kind, *self._sent(op.operands, self.targets[op]))
        if not (op.kind is ops.IF or is_loop(op)):
            return super().rewrite(op)
        self._declare(op)
        if op.kind is ops.IF:
            found = builder.if_(self.get(op.operands[0]), *map(self._region, op.regions))
        else:
            operands = *map(self.get, steering_operands(op)), *self._sent(initial(op), carried(op))
            add = builder.for_ if op.kind is ops.FOR else builder.loop
            found = add(self._region(op.regions[0]), *operands, hints=op.attribute)
        others = iter(found)
        if builder.terminated:
            return ()
        return tuple(
            builder.load(self.variables[each]) if each in self.variables else next(others) for each in op.results
        )
