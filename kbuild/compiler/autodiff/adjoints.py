"""Where reverse mode keeps the adjoint of each value while it is being summed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.autodiff.long_sums import LongSums
from kbuild.compiler.autodiff.tiles import added
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import is_long_array
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.calculus import derivative_type, no_derivative
from kbuild.compiler.ir.nodes import Region, Value, constant, is_aggregate, pointee, zero
from kbuild.compiler.ir.types import INT, Pointer, Tile, Type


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
        """The address of the adjoint of a value, or of a variable's contents. A part shares its aggregate's."""
        if (extract := value.made_by(ops.EXTRACT)) and is_aggregate(value.type):
            return self.member(*extract.operands)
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
        if self.homes[value] is self.region and _is_summed_whole(value):
            self._sums[value] = added(self.builder, self._sums.get(value, zero(term.type)), term)
        else:
            self.add_at(self.shadow(value), term)

    def add_at(self, address: Value, term: Value) -> None:
        def add(place: Value, part: Value) -> None:
            if isinstance(part.type, Tile):
                self.builder.store(place, added(self.builder, self.builder.load(place), part))
            else:
                self.long_sums.add(self._owners[base_of(address)], place, part)

        add_by_scalars(self.builder, address, term, add, keeps_tiles=True)

    def total(self, value: Value) -> Value:
        """A value's whole adjoint, once all of its uses have been reversed."""
        summed = self._sums.pop(value, no_derivative(value.type))
        if value not in self._shadows:
            return summed
        held = self.builder.load(self._shadows[value])
        total = added(self.builder, summed, held) if _is_summed_whole(value) else held
        return self.builder.named(total, value.name and f"d_{value.name}")


def _is_summed_whole(value: Value) -> bool:
    return not is_aggregate(value.type) or (isinstance(value.type, Tile) and not value.made_by(ops.EXTRACT))


def _float_indices(builder: Builder, type: Type) -> Iterator[Value | int]:
    """Those of an aggregate's members that hold floats; for a long array, the counter of a loop around the caller."""
    if is_long_array(type):
        with builder.counting(constant(INT, types.member_count(type)), "index") as index:
            yield index
    else:
        yield from (at for at, member in enumerate(types.member_types(type)) if types.has_floats(member))


def add_by_scalars(
    builder: Builder, address: Value, term: Value, add: Callable[[Value, Value], None], keeps_tiles: bool = False
) -> None:
    """Calls `add` with each float of the term that may not be zero, and its place."""
    if term is zero(term.type) or not types.has_floats(term.type):
        return
    if not is_aggregate(term.type) or (keeps_tiles and isinstance(term.type, Tile)):
        add(address, term)
        return
    for index in _float_indices(builder, term.type):
        add_by_scalars(builder, builder.member(address, index), builder.extract(term, index), add, keeps_tiles)


def take_shared(builder: Builder, address: Value) -> Value:
    """Reads and clears an adjoint in shared memory. Of several threads that stored one value, one gets it."""
    type = pointee(address)
    if not is_aggregate(type):
        return builder.value(ops.ATOMIC, address, zero(type))
    taken = builder.variable(type, None, zero(type))
    for index in _float_indices(builder, type):
        builder.store(builder.member(taken, index), take_shared(builder, builder.member(address, index)))
    return builder.load(taken)
