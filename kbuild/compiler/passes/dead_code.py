"""Removes what nothing observable depends on: ops, results, carried values, and variables that are never read.

%a, %b = if %c { yield 1, 2 } else { store %unread, 0; yield 3, 4 }     ->     %b = if %c { yield 2 } else { yield 4 }
return %b                                                                      return %b
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.ir import control, ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value

_T = TypeVar("_T")


def remove_dead_code(function: Function, effects: Effects) -> Function:
    """Removes the dead code in place, and returns the function. `effects` is asked only about callees."""
    liveness = _Liveness(effects)
    liveness.survey(function.body, None, None)
    liveness.propagate()
    liveness.sweep(function.body)
    return function


def live_variables(region: Region, variables: list[Value], wanted: list[Value], effects: Effects) -> list[Value]:
    """Which of these variables from outside `region` it reads to any purpose, if only `wanted` are read afterwards."""
    liveness = _Liveness(effects)
    liveness.variables = {variable: variable for variable in variables}
    for address in {operand for op in region.walk() for operand in op.operands}:
        base = base_of(address)
        if base is not address and base in liveness.variables:  # perhaps worked out earlier
            liveness.variables[address] = base
            liveness.needs[address].append(base)
    liveness.roots += wanted
    liveness.survey(region, None, None)
    liveness.propagate()
    return [variable for variable in variables if variable in liveness.live]


class _Liveness:
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.needs: defaultdict[Op | Value, list[Op | Value]] = defaultdict(list)
        self.parents: dict[Op, Op | None] = {}  # of pure ops
        self.roots: list[Op | Value] = []
        self.live: set[Op | Value] = set()
        self.variables: dict[Value, Value] = {}  # the variable that each address lies in
        self.receivers: dict[Op, tuple[Value, ...]] = {}  # where each terminator's operands go

    def survey(self, region: Region, parent: Op | None, loop: Op | None) -> None:
        needs = self.needs
        for op in region.ops:
            kind = op.kind
            if kind.is_pure and kind is not ops.MEMBER:  # most are, and `propagate` knows what they need
                self.parents[op] = parent
                continue
            if parent:
                needs[op].append(parent)
            if kind is ops.YIELD or kind is ops.BREAK or kind is ops.CONTINUE:
                owner = parent if kind is ops.YIELD else loop
                assert owner
                needs[owner].append(op)
                self.receivers[op] = control.carried(owner) if kind is ops.CONTINUE else owner.results
                self._flow(op.operands, self.receivers[op])
            elif kind is ops.LOOP or kind is ops.FOR:
                self._survey_loop(op)
            elif kind is ops.VARIABLE:
                self.variables[op.result] = op.result
            elif kind in ops.BLOCK_COLLECTIVES:  # if its result is unused, it is only a barrier
                needs[op.result] += op.operands
                self.roots.append(op)
            elif op.operands and op.operands[0] in self.variables and (kind is ops.MEMBER or kind is ops.STORE):
                needs[op] += op.operands
                if kind is ops.MEMBER:
                    self.variables[op.result] = self.variables[op.operands[0]]
                else:
                    needs[self.variables[op.operands[0]]].append(op)
            else:
                needs[op] += op.operands
                for inner in op.regions:
                    self.survey(inner, op, loop)
                if not kind.is_pure and not op.regions and self._is_root(op):
                    self.roots.append(op)

    def _is_root(self, op: Op) -> bool:
        return op.kind is ops.RETURN or self.effects.is_observable(op)

    def _survey_loop(self, op: Op) -> None:
        carried = control.carried(op)
        self.needs[op] += control.steering_operands(op)
        self._flow(control.initial(op), carried)
        if op.kind is ops.FOR:  # its results are its carried values, so they stay or go together
            self._flow(carried, op.results)
            self._flow(op.results, carried)
        self.survey(op.regions[0], op, op)
        if op.kind is ops.LOOP and not any(isinstance(end, Op) and end.kind is ops.BREAK for end in self.needs[op]):
            self.roots.append(op)  # `unreachable` follows it

    def _flow(self, sources: Sequence[Value], receivers: Sequence[Value]) -> None:
        for source, receiver in zip(sources, receivers, strict=True):
            self.needs[receiver].append(source)

    def propagate(self) -> None:
        pending, live, needs, parents = self.roots, self.live, self.needs, self.parents
        while pending:
            item = pending.pop()
            if item in live:
                continue
            live.add(item)
            if item in needs:
                pending += needs[item]
            if isinstance(item, Value) and item.op:
                op = item.op
                if op not in parents:
                    pending.append(op)
                    continue
                live.add(op)
                pending += op.operands
                parent = parents[op]
                if parent and parent not in live:
                    pending.append(parent)

    def _kept(self, items: Sequence[_T], receivers: Sequence[Value]) -> tuple[_T, ...]:
        """The items whose receivers are live. Those before the last `len(receivers)` all stay."""
        fixed = len(items) - len(receivers)
        return (*items[:fixed], *(item for item, to in zip(items[fixed:], receivers, strict=True) if to in self.live))

    def sweep(self, region: Region) -> None:
        region.ops = [op for op in region.ops if op in self.live or op.kind is ops.UNREACHABLE]
        for op in region.ops:
            if op in self.receivers:
                op.operands = self._kept(op.operands, self.receivers[op])
            if op.kind in ops.BLOCK_COLLECTIVES and op.result not in self.live:
                op.kind, op.operands, op.results, op.attribute = ops.BARRIER, (), (), None
            if not op.regions:
                continue
            op.results = self._kept(op.results, op.results)
            result_types = tuple(result.type for result in op.results)
            if op.kind is ops.IF:
                op.attribute = result_types
            elif control.is_loop(op):
                carried, body = control.carried(op), op.regions[0]
                op.operands, body.arguments = self._kept(op.operands, carried), self._kept(body.arguments, carried)
                op.attribute = op.attribute._replace(results=result_types if op.kind is ops.LOOP else ())
            for inner in op.regions:
                self.sweep(inner)
