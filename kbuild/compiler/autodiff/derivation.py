"""What the two modes share: a prepared function on its way to being one of its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.prepare import differentiable
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import FLOAT, UINT64


class Derivation(Rewriter):
    direction: Direction

    def __init__(self, primal: Function, prepared: Function, activity: Activity) -> None:
        super().__init__(prepared, {})
        self.builder = Builder(calculus.blank_derivative(primal, self.direction))
        self.primal = primal
        self.activity = activity
        self.varied = activity.varied
        parameters = self.builder.function.parameters
        self.values.update(zip(prepared.parameters, parameters, strict=False))
        self.seeds = parameters[len(prepared.parameters) :]
        ports = zip(prepared.parameters, calculus.inputs(primal), strict=True)
        self.active_inputs = [parameter for parameter, port in ports if port.active]

    def is_differentiated(self, op: Op) -> bool:
        """Whether it is a call whose derivative has something to do."""
        if op.kind is not ops.CALL or not differentiable(callee := self.activity.callee_of(op)):
            return False
        return self.activity.conduct_of(callee).has_effects or not self.varied.isdisjoint(op.results)

    def active_operands(self, call: Op) -> list[Value]:
        ports = zip(call.operands, calculus.inputs(self.activity.callee_of(call)), strict=True)
        return [operand for operand, port in ports if port.active]

    def in_varied_memory(self, pointer: Value) -> bool:
        return base_of(pointer) in self.varied

    def mirrored(self, pointer: Value, shadow_of: Callable[[Value], Value]) -> Value:
        """The same place in the shadow of the variable that it points into."""
        step = pointer.op
        assert step
        if step.kind is ops.VARIABLE:
            return shadow_of(pointer)
        return self.builder.value(step.kind, self.mirrored(step.operands[0], shadow_of), self.get(step.operands[1]))

    @contextmanager
    def gradient_element(self, view: Value, subscripts: Sequence[Value]) -> Iterator[Value]:
        """Its address, for a `with` block that runs only if the caller gave a gradient."""
        builder = self.builder
        gradient = builder.extract(builder.extract(view, 1), 0)
        data = builder.value(ops.BITCAST, builder.value(ops.TENSOR_DATA, gradient), attribute=UINT64)
        with builder.when(builder.ne(data, 0)):
            yield builder.value(ops.TENSOR_ELEMENT, gradient, *subscripts)

    def read_gradient(self, view: Value, subscripts: Sequence[Value], clear: bool) -> Value:
        """Zero if there is none. Of several threads that clear one element, only one gets its value."""
        builder = self.builder
        found = builder.variable(FLOAT, "gradient", zero(FLOAT))
        with self.gradient_element(view, subscripts) as element:
            builder.store(found, builder.value(ops.ATOMIC, element, zero(FLOAT)) if clear else builder.load(element))
        return builder.load(found)


def spread(ports: Sequence[calculus.Port], derivatives: Sequence[Value]) -> list[Value]:
    """One for each port, from one for each active port."""
    remaining = iter(derivatives)
    return [next(remaining) if port.active else zero(port.type) for port in ports]


def only_active(ports: Sequence[calculus.Port], values: Sequence[Value]) -> list[Value]:
    return [value for value, port in zip(values, ports, strict=True) if port.active]
