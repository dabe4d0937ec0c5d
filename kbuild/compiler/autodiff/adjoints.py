"""Where reverse mode keeps the adjoint of each value while it is being summed."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.autodiff.long_sums import LongSums
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import is_long_array
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.calculus import derivative_type, no_derivative
from kbuild.compiler.ir.nodes import Region, Value, constant, is_aggregate, zero
from kbuild.compiler.ir.types import INT, Pointer, Type


class Adjoints:
    """The adjoints of a function's values.

    A scalar's terms are summed as SSA values within its own region. All else goes into a shadow variable. `declare`
    makes a variable that is zero each time the value's region runs, and `primal` returns a value's primal.
    """

    def __init__(
        self,
        builder: Builder,
        long_sums: LongSums,
        varied: set[Value],
        homes: dict[Value, Region],
        declare: Callable[[Value, Type], Value],
        primal: Callable[[Value], Value],
    ) -> None:
        self.builder = builder
        self.long_sums = long_sums
        self.varied = varied
        self.homes = homes
        self.declare = declare
        self.primal = primal
        self.region: Region | None = None  # of the primal, being reversed
        self._sums: dict[Value, Value] = {}
        self._shadows: dict[Value, Value] = {}
        self._owners: dict[Value, Value] = {}  # by their shadows

    def shadow(self, value: Value) -> Value:
        """The address of a value's adjoint. A part of an aggregate shares the whole's; a variable's is its
        contents'.
        """
        if value.op and value.op.kind is ops.EXTRACT and is_aggregate(value.type):
            return self.member(*value.op.operands)
        if value not in self._shadows:
            type = value.type.pointee if isinstance(value.type, Pointer) else value.type
            self._shadows[value] = self.declare(value, derivative_type(type))
            self._owners[self._shadows[value]] = value
        return self._shadows[value]

    def member(self, aggregate: Value, index: Value) -> Value:
        return self.builder.member(self.shadow(aggregate), self.primal(index))

    def add(self, value: Value, term: Value) -> None:
        if value not in self.varied or term is zero(term.type):
            return
        if self.homes[value] is self.region and not is_aggregate(value.type):
            self._sums[value] = self.builder.value(ops.SUM, self._sums.get(value, zero(term.type)), term)
        else:
            self.add_at(self.shadow(value), term)

    def add_at(self, address: Value, term: Value) -> None:
        builder, type = self.builder, term.type
        if term is zero(type) or not types.has_floats(type):
            return
        if not is_aggregate(type):
            self.long_sums.add(self._owners[base_of(address)], address, term)
        elif is_long_array(type):
            with builder.counting(constant(INT, types.member_count(type)), "index") as index:
                self.add_at(builder.member(address, index), builder.extract(term, index))
        else:
            for position, member in enumerate(builder.members(term)):
                self.add_at(builder.member(address, position), member)

    def total(self, value: Value) -> Value:
        """A value's whole adjoint, once all of its uses have been reversed."""
        summed = self._sums.pop(value, no_derivative(value.type))
        if value not in self._shadows:
            return summed
        held = self.builder.load(self._shadows[value])
        total = held if is_aggregate(value.type) else self.builder.value(ops.SUM, summed, held)
        return self.builder.named(total, value.name and f"d_{value.name}")
