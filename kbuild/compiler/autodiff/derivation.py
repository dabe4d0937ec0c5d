"""What the two modes share: a prepared function on its way to being one of its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import FLOAT, UINT64


class Derivation(Rewriter):
    direction: Direction

    def __init__(self, activity: Activity) -> None:
        super().__init__(activity.prepared, {})
        self.builder = Builder(calculus.blank_derivative(activity.primal, self.direction))
        self.activity = activity
        self.varied = activity.varied
        self.outputs = calculus.outputs(activity.primal)
        parameters = self.builder.function.parameters
        self.values.update(zip(self.original.parameters, parameters, strict=False))
        self.seeds = parameters[len(self.original.parameters) :]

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


def with_inactive(ports: Sequence[calculus.Port], derivatives: Sequence[Value]) -> list[Value]:
    """One for each port, from one for each active port."""
    remaining = iter(derivatives)
    return [next(remaining) if port.active else zero(port.type) for port in ports]


def only_active(ports: Sequence[calculus.Port], values: Sequence[Value]) -> list[Value]:
    return [value for value, port in zip(values, ports, strict=True) if port.active]
