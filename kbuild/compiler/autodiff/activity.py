"""Which values of a prepared function carry a derivative, and which ops have one to work out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, cached_property
from typing import TypeVar

from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.autodiff import partials
from kbuild.compiler.autodiff.gradient_effects import STORES, GradientEffects
from kbuild.compiler.autodiff.prepare import differentiable
from kbuild.compiler.autodiff.shared_accesses import unfollowed_variables, variable_of
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.control import handovers
from kbuild.compiler.ir.nodes import Constant, Function, Op, SharedVariable, Value
from kbuild.compiler.ir.tiles import corner_of
from kbuild.compiler.ir.types import Pointer, has_floats

_CARRIERS = (ops.MAKE, ops.EXTRACT, ops.SELECT, ops.CAST, ops.RECOMPUTED, ops.MAP, ops.MULTIPLY, ops.FLIP)
_ALWAYS_ACTIVE = (*ops.DIFF_WRITES, ops.SAVE_SHARED, ops.RESTORE_SHARED)

Graph = defaultdict[Hashable, list[Hashable]]
_Mark = TypeVar("_Mark")


def spread(marked: dict[Hashable, _Mark], *graphs: Mapping[Hashable, list[Hashable]]) -> dict[Hashable, _Mark]:
    """Gives each node the mark of the nearest one that leads to it."""
    pending = list(marked)
    for node in pending:
        for graph in graphs:
            for reached in graph.get(node, ()):
                if reached not in marked:
                    marked[reached] = marked[node]
                    pending.append(reached)
    return marked


def carries(value: Value) -> bool:
    return has_floats(value.type.pointee if isinstance(value.type, Pointer) else value.type)


class Activity:
    """The activity analysis of one function. A local variable in memory is represented by its address."""

    def __init__(
        self,
        primal: Function,
        prepared: Function,
        callee_of: Callable[[Op], Function],
        gradient_effects_of: Callable[[Function], GradientEffects],
    ) -> None:
        self.primal = primal
        self.prepared = prepared
        self.callee_of = callee_of
        self.gradient_effects_of = gradient_effects_of
        self.flows: Graph = defaultdict(list)  # where each value's derivative goes
        ports = zip(prepared.parameters, calculus.inputs(primal), strict=True)
        self.active_inputs = [parameter for parameter, port in ports if port.active]
        self._sources = list(self.active_inputs)
        for op in prepared.body.walk():
            self._connect(op)
        reached = spread(dict.fromkeys(self._sources), self.flows)
        self.varied = {node for node in reached if isinstance(node, Value)}
        self.varied_shared = [node for node in reached if isinstance(node, SharedVariable)]
        self.is_active = cache(self._is_active)

    @cached_property
    def _unfollowed(self) -> set[SharedVariable]:
        return unfollowed_variables(self.prepared)

    def followed(self, pointer: Value) -> SharedVariable | None:
        """The shared variable that it leads into, if that can hold derivatives."""
        variable = variable_of(pointer)
        return variable if variable and variable not in self._unfollowed else None

    def _flow(self, sources: Iterable[Hashable], target: Value) -> None:
        if carries(target):
            for source in sources:
                self.flows[source].append(target)

    def _connect(self, op: Op) -> None:
        kind = op.kind
        if kind.partials or (partials.is_collective(op) and carries(op.result)):
            self._flow([operand for operand, _ in partials.dependencies(op)], op.result)
        elif kind in _CARRIERS and not self._is_inactive_output(op):
            self._flow(op.operands, op.result)
        elif kind is ops.LOAD and (variable := self.followed(op.operands[0])):
            self._flow([variable], op.result)
        elif kind is ops.LOAD and origin_of(op.operands[0]) is ops.VARIABLE:
            self._flow([base_of(op.operands[0])], op.result)
        elif kind in STORES and (variable := self.followed(op.operands[0])):
            self.flows[op.operands[1]].append(variable)
        elif kind is ops.STORE and origin_of(op.operands[0]) is ops.VARIABLE:
            self._flow(op.operands[1:], base_of(op.operands[0]))
        elif kind is ops.DIFF_LOAD:
            self._sources.append(op.result)
        elif kind is ops.LAYER or kind is ops.BIAS:
            self._flow(op.operands[1:], op.result)
            self._sources += op.results if corner_of(op).kind is ops.DIFF_ELEMENT else ()
        elif op.regions:
            for source, target in handovers(op):
                self._flow([source], target)
        elif kind is ops.CALL and differentiable(self.callee_of(op)):
            callee = self.callee_of(op)
            if calculus.active(calculus.outputs(callee)) and carries(op.result):
                self._flow(self.active_operands(op), op.result)
                self._sources += op.results if self.gradient_effects_of(callee).has_effects else ()

    def _is_inactive_output(self, op: Op) -> bool:
        call = op.operands[0].made_by(ops.CALL) if op.kind is ops.EXTRACT else None
        if call is None or not differentiable(self.callee_of(call)):
            return False
        ports, index = calculus.outputs(self.callee_of(call)), op.operands[1]
        return len(ports) > 1 and isinstance(index, Constant) and not ports[int(index.number)].active

    def active_operands(self, call: Op) -> list[Value]:
        ports = zip(call.operands, calculus.inputs(self.callee_of(call)), strict=True)
        return [operand for operand, port in ports if port.active]

    def _is_active(self, op: Op) -> bool:
        """Whether its derivative has something to do."""
        if op.kind in _ALWAYS_ACTIVE or not self.varied.isdisjoint(op.results):
            return True
        if op.kind in STORES and variable_of(op.operands[0]) in self.varied_shared:
            return carries(op.operands[0])
        if op.kind is ops.STORE:
            return base_of(op.operands[0]) in self.varied
        if op.kind is ops.CALL:
            callee = self.callee_of(op)
            return differentiable(callee) and self.gradient_effects_of(callee).has_effects
        return any(self.is_active(inner) for region in op.regions for inner in region.ops)
