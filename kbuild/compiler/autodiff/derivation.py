"""What the two modes share: a prepared function on its way to being one of its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kbuild.compiler.analysis.zero_derivatives import is_finite
from kbuild.compiler.autodiff import partials
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.block_copies import BlockCopies
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Op, OpKind, SharedVariable, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Tensor, Type
from kbuild.compiler.passes.primal import is_present, scalar_at


class Derivation(Rewriter):
    direction: Direction

    def __init__(self, activity: Activity, whole_block: bool) -> None:
        """`whole_block` tells whether all of a block's threads are known to run the function together."""
        super().__init__(activity.prepared, {})
        self.builder = Builder(calculus.blank_derivative(activity.primal, self.direction))
        self.activity = activity
        self.varied = activity.varied
        self.outputs = calculus.outputs(activity.primal)
        parameters = self.builder.function.parameters
        self.values.update(zip(self.original.parameters, parameters, strict=False))
        self.seeds = parameters[len(self.original.parameters) :]
        self.copies = BlockCopies(self.builder, whole_block)
        self.shared_shadows = {
            each: SharedVariable(f"d_{each.name}", calculus.derivative_type(each.type), each.span)
            for each in activity.varied_shared
        }

    def address_of(self, variable: SharedVariable) -> Value:
        return self.builder.value(ops.SHARED, attribute=variable)

    def clear_shared_shadows(self, waits: bool = True) -> None:
        for shadow in self.shared_shadows.values():
            self.copies.clear(self.address_of(shadow))
        if self.shared_shadows and waits:
            self.builder.op(ops.BARRIER)

    def across(self, kind: OpKind, op: Op, derivative: Value) -> Value:
        return partials.across(self.builder, kind, op, derivative, self.get)

    def mirrored(self, pointer: Value, shadow_of: Callable[[Value], Value]) -> Value:
        """The same place in the shadow of the variable that it points into."""
        step = pointer.op
        assert step
        if step.kind is ops.VARIABLE:
            return shadow_of(pointer)
        if step.kind is ops.SHARED:
            return self.address_of(self.shared_shadows[step.attribute])
        return self.builder.value(step.kind, self.mirrored(step.operands[0], shadow_of), self.get(step.operands[1]))

    def scaled(self, derivative: Value, op: Op, formula: str) -> Value:
        """The derivative times a partial of the op.

        A partial that only chooses, as `max`'s does, goes first: where it is zero, even a NaN derivative adds nothing.
        """
        factor = partials.partial(self.builder, op, formula, self.get)
        chooses = factor.op is not None and is_finite(factor)
        return self.builder.value(ops.SCALE, *((factor, derivative) if chooses else (derivative, factor)))

    @contextmanager
    def gradient_element(self, view: Value, subscripts: Sequence[Value]) -> Iterator[Value]:
        """Yields the address of a gradient's element, to a block that runs only if the caller gave a gradient."""
        builder = self.builder
        gradient = builder.extract(builder.extract(view, 1), 0)
        with builder.when(is_present(builder, gradient)):
            yield scalar_at(builder, gradient, subscripts, ops.IF_PRESENT)

    def read_gradient(
        self, view: Value, subscripts: Sequence[Value], read: Callable[[Value], Value], type: Type | None = None
    ) -> Value:
        """What `read` makes of the element's address, or zero if there is no gradient. `type` is the primal's."""
        builder = self.builder
        primal = types.member_type(view.type, 0)
        assert isinstance(primal, Tensor)
        nothing = calculus.no_derivative(type or types.scalar_of(primal.element) or primal.element)
        found = builder.variable(nothing.type, "gradient", nothing)
        with self.gradient_element(view, subscripts) as element:
            builder.store(found, read(element))
        return builder.load(found)


def with_inactive(ports: Sequence[calculus.Port], derivatives: Sequence[Value]) -> list[Value]:
    """A derivative for each port, given one for each active port."""
    remaining = iter(derivatives)
    return [next(remaining) if port.active else calculus.no_derivative(port.type) for port in ports]


def only_active(ports: Sequence[calculus.Port], values: Sequence[Value]) -> list[Value]:
    return [value for value, port in zip(values, ports, strict=True) if port.active]
