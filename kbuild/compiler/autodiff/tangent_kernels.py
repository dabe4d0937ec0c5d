"""Forward mode of a kernel, as a kernel that can be differentiated like any other.

    kernel f(x, y) { y[i] = sin(x[i]) }   ->   kernel f__tangent(x, y, x__tangent, y__tangent) {
                                                   y[i] = sin(x[i]);  y__tangent[i] = x__tangent[i] * cos(x[i]) }

It gives J v. With `y__tangent`'s gradient u, its `.bwd` gives `x` the product of v and the Hessian of u . f. Those two
are the derivatives of `f.bwd`, since the Hessian is symmetric.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.forward import Forward
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.nodes import Calculus, Function, Op, Value
from kbuild.compiler.ir.positions import Positions, positions_of
from kbuild.compiler.ir.tiles import corner_of
from kbuild.compiler.ir.types import Derivative, Role, Type, has_role
from kbuild.compiler.options import tangent_name
from kbuild.diagnostics import error


def holds_view(type: Type) -> bool:
    return any(has_role(part, Role.DIFF_TENSOR) for part in types.contained_types(type))


class TangentKernel(Forward):
    """Each parameter that holds a `DiffTensorView` gets a twin of its type, whose views hold the tangents.

    All the accesses to views must be in the kernel's own body. `forward_of` gives the forward derivative for a call.
    """

    def __init__(self, activity: Activity, forward_of: Callable[[Op], Function]) -> None:
        super().__init__(activity, whole_block=True)
        self._forward_of = forward_of
        named = zip(self.original.parameters, activity.primal.parameters, strict=True)
        self.twins = {old: Value(old.type, tangent_name(own.name or "_")) for old, own in named if holds_view(old.type)}

    def run(self) -> Function:
        primal, made = self.activity.primal, super().run()
        parameters, last = list(made.parameters), []
        if positions := positions_of(primal):
            mirrored = {at: at for at in range(len(parameters) - 1)}
            twinned = [at for at, each in enumerate(self.original.parameters) if each in self.twins]
            mirrored |= dict(enumerate(twinned, len(parameters) - 1))
            last = [parameters.pop()]
            last[0].type = positions.mirrored(mirrored, [*positions.results, *self._twin_names(positions)])
        made.body.arguments = (*parameters, *self.twins.values(), *last)
        count = len(made.parameters)
        described = Calculus(("in",) * count, (Derivative.DROPPED,) * count, Derivative.LOST, automatic=True)
        return replace(made, name=tangent_name(primal.name), calculus=described, derived_from=None, exported=True)

    def _twin_names(self, positions: Positions) -> list[str]:
        names = {twin.name for twin in self.twins.values()}
        return [name for name in map(tangent_name, positions.results) if name in names]

    def forward_of(self, call: Op) -> Function:
        return self._forward_of(call)

    def access(self, op: Op) -> tuple[Value, ...]:
        return self.builder.op(op.kind, *self.operands(op), attribute=op.attribute and False)

    def read_tangent(self, load: Op) -> Value:
        tangent = self.builder.value(ops.DIFF_LOAD, self._twin(load), *self.operands(load)[1:], attribute=False)
        return calculus.widened(self.builder, tangent)

    def read_tangents(self, read: Op, at_corner: Callable[[Value], Value]) -> Value:
        corner = corner_of(read)
        return at_corner(self.builder.value(corner.kind, self._twin(corner), *self.operands(corner)[1:]))

    def write_tangent(self, op: Op, tangent: Value) -> None:
        _, value, *subscripts = self.operands(op)
        stored = self.builder.cast(tangent, value.type)
        self.builder.op(op.kind, self._twin(op), stored, *subscripts, attribute=op.attribute and False)

    def _twin(self, access: Op) -> Value:
        """The same part of the twin as the access's view is of its parameter."""
        view = access.operands[0]
        if any(holds_view(each.type) and each not in self.twins for each in inputs_of([view])):
            message = "kbuild cannot tell which parameter this view is a part of, as a second derivative needs"
            raise error(message, access.span, "choose between the values that you load or store, not between views")
        return self._mirrored(view)

    def _mirrored(self, part: Value) -> Value:
        if part.op is None or not holds_view(part.type):
            return self.twins.get(part) or self.get(part)
        return self.builder.value(part.op.kind, *map(self._mirrored, part.op.operands), attribute=part.op.attribute)
