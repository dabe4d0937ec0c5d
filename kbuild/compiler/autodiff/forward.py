"""Forward mode: each value gets a tangent beside it.

    %y = sin %x      ->      %y = sin %x;  %dy = scale %dx, (cos %x)

Tangents cross branches and loops in variables, which are promoted afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from kbuild.compiler.autodiff import partials, tiles
from kbuild.compiler.autodiff.derivation import Derivation, only_active, with_inactive
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.ir import calculus, control, ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.tiles import corner_of
from kbuild.compiler.passes.primal import plain_access


class Forward(Derivation):
    direction = "fwd"

    def run(self) -> Function:
        self.tangents: dict[Value, Value] = dict(zip(self.activity.active_inputs, self.seeds, strict=True))
        self.channels: dict[Value, Value] = {}  # for a region's argument or an op's result, its tangent's variable
        self.receivers: dict[Op, Sequence[Value]] = {}
        if not self.copies.whole_block:  # its caller may have stored what it loads
            self.clear_shared_shadows()
        return super().run()

    def tangent(self, value: Value) -> Value:
        return self.tangents.get(value) or calculus.no_derivative(value.type)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.RETURN:
            ports = self.outputs
            values = calculus.unpack(builder, self.operands(op), len(ports))
            tangents = calculus.unpack(builder, [self.tangent(each) for each in op.operands], len(ports))
            return builder.op(ops.RETURN, *calculus.pack(builder, values + only_active(ports, tangents)))
        if op.regions:
            return self._compound(op)
        if op.kind is ops.CALL and self.activity.is_active(op):
            return self._call(op)
        if op in self.receivers:
            self._send(op.operands, self.receivers[op])
        results = self.access(op) if op.kind in ops.ON_DIFF_VIEWS else super().rewrite(op)
        if op.kind in STORES and self.activity.is_active(op):
            shadow = self.mirrored(op.operands[0], self.tangents.__getitem__)
            builder.op(op.kind, shadow, self.tangent(op.operands[1]), attribute=op.attribute)
        elif op.kind in ops.DIFF_WRITES:
            self.write_tangent(op, self.tangent(op.operands[1]))
        elif results and op.result in self.varied:
            self.values[op.result] = results[0]
            self.tangents[op.result] = builder.named(self._derive(op), op.result.name and f"d_{op.result.name}")
        return results

    def forward_of(self, call: Op) -> Function:
        return calculus.derivative(self.activity.callee_of(call), "fwd")

    def access(self, op: Op) -> tuple[Value, ...]:
        """The primal of an access to a `DiffTensorView`."""
        return plain_access(self.builder, op, self.operands(op))

    def write_tangent(self, op: Op, tangent: Value) -> None:
        view, _, *subscripts = self.operands(op)
        with self.gradient_element(view, subscripts) as element:
            self.builder.op(ops.STORE if op.kind is ops.DIFF_STORE else ops.ACCUMULATE, element, tangent)

    def read_tangent(self, load: Op) -> Value:
        view, *subscripts = self.operands(load)
        return self.read_gradient(view, subscripts, self.builder.load)

    def read_tangents(self, read: Op, at_corner: Callable[[Value], Value]) -> Value:
        """The same for an op that reads many elements."""
        view, *subscripts = self.operands(corner_of(read))
        return self.read_gradient(view, subscripts, at_corner, read.result.type)

    def _derive(self, op: Op) -> Value:
        builder, kind = self.builder, op.kind
        if kind is ops.VARIABLE:
            return builder.variable(calculus.derivative_type(op.attribute), None, calculus.no_derivative(op.attribute))
        if kind is ops.LOAD:
            return builder.load(self.mirrored(op.operands[0], self.tangents.__getitem__))
        if kind is ops.DIFF_LOAD:
            return self.read_tangent(op)
        if kind in tiles.DERIVED:
            return tiles.tangent_of(self, op, self.tangent, self.read_tangents)
        if kind is ops.RECOMPUTED:
            return self.tangent(op.operands[0])
        if kind.partials or partials.is_collective(op):
            terms = [
                self.scaled(self.tangent(operand), op, formula)
                for operand, formula in partials.dependencies(op)
                if operand in self.varied
            ]
            return reduce(partial(builder.value, ops.SUM), terms) if kind.partials else self.across(kind, op, *terms)
        # The rest only move values about, and move tangents the same way.
        selector = {ops.SELECT: 0, ops.EXTRACT: 1}.get(kind)
        operands = [self.get(each) if at == selector else self.tangent(each) for at, each in enumerate(op.operands)]
        return builder.value(kind, *operands, attribute=op.attribute and calculus.derivative_type(op.attribute))

    def _call(self, op: Op) -> tuple[Value, ...]:
        builder, callee = self.builder, self.activity.callee_of(op)
        ports = calculus.outputs(callee)
        tangents = [self.tangent(each) for each in self.activity.active_operands(op)]
        returned = builder.call(self.forward_of(op), *self.operands(op), *tangents)
        results = calculus.unpack(builder, returned, len(ports) + len(calculus.active(ports)))
        derivatives = calculus.pack(builder, with_inactive(ports, results[len(ports) :]))
        self.tangents.update(zip(op.results, derivatives, strict=True))
        return tuple(calculus.pack(builder, results[: len(ports)]))

    def _compound(self, op: Op) -> tuple[Value, ...]:
        carried = control.carried(op)
        for value in (*carried, *op.results):
            if value in self.varied:
                type = calculus.derivative_type(value.type)
                self.channels[value] = self.builder.variable(type, value.name and f"d_{value.name}")
        self.receivers |= control.destinations(op)
        if control.is_loop(op):
            self._send(control.initial(op), carried)
        results = super().rewrite(op)
        for result, source in zip(op.results, carried if op.kind is ops.FOR else op.results, strict=True):
            if source in self.channels:
                self.tangents[result] = self.builder.load(self.channels[source])
        return results

    def _send(self, values: Sequence[Value], receivers: Sequence[Value]) -> None:
        for value, receiver in zip(values, receivers, strict=True):
            if receiver in self.channels:
                self.builder.store(self.channels[receiver], self.tangent(value))

    def enter_region(self, old: Region) -> None:
        for argument in old.arguments:
            if argument in self.channels:
                self.tangents[argument] = self.builder.load(self.channels[argument])
