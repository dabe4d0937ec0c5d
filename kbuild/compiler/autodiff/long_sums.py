"""Keeps the digits of an adjoint that a loop adds to once for each output that it stores.

    let gain = w[0];  for (...) y[r] = gain * x[r];      ->      d_gain += dy[r] * x[r], as Kahan's compensated sum

The kernel itself has no long sum there, so nothing warns its author of one. Such a loop waits for memory, which hides
the extra arithmetic. A value that a loop or a wave has made, such as a row's mean, was a sum itself, and is left alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from kbuild.compiler.analysis.slices import values_within
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import is_loop, max_trip_count
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, zero
from kbuild.compiler.ir.numbers import SHORT_SUM
from kbuild.compiler.ir.types import Pointer, Type

_MAX_COMPENSATED = 16  # for one loop, since each takes a register


class LongSums:
    """Adds to adjoints, with compensation in long loops. `declare` is as in `Adjoints`."""

    def __init__(self, primal: Function, builder: Builder, declare: Callable[[Value, Type], Value]) -> None:
        self.builder = builder
        self.declare = declare
        self.primal = primal
        self.inside: set[Value] | None = None  # the values of the innermost such loop that is being reversed
        self.remainders: dict[tuple[Value, ...], Value] = {}  # what each sum has lost so far, by its place

    @cached_property
    def made_by_loops(self) -> set[Value]:
        found: set[Value] = set()
        for op in self.primal.body.walk():
            parts = list(op.walk()) if op.results else []
            if any(is_loop(part) or part.kind.cooperates or not found.isdisjoint(part.operands) for part in parts):
                found.update(op.results)
        return found

    @contextmanager
    def reversing(self, loop: Op) -> Iterator[None]:
        outer = self.inside, self.remainders
        if max_trip_count(loop) > SHORT_SUM and any(op.kind in ops.DIFF_WRITES for op in loop.walk()):
            self.inside, self.remainders = values_within(loop), {}
        yield
        self.inside, self.remainders = outer

    def add(self, owner: Value, address: Value, term: Value) -> None:
        """Adds a scalar to a part of the adjoint of `owner`."""
        builder, remainder = self.builder, self._remainder(owner, address, term.type)
        before = builder.load(address)
        if remainder:
            term = builder.value(ops.SUM, term, builder.load(remainder))
        total = builder.value(ops.SUM, before, term)
        builder.store(address, total)
        if remainder:
            lost = builder.add(builder.sub(before, total), term)
            is_finite = builder.eq(builder.sub(lost, lost), 0)
            builder.store(remainder, builder.select(is_finite, lost, zero(term.type)))

    def _remainder(self, owner: Value, address: Value, type: Type) -> Value | None:
        if self.inside is None or isinstance(owner.type, Pointer):
            return None
        if owner in self.inside or owner in self.made_by_loops:
            return None
        indices = []
        while member := address.made_by(ops.MEMBER):
            address, index = member.operands
            indices.append(index)
        place = owner, *indices
        is_fixed = all(isinstance(index, Constant) for index in indices)
        if place not in self.remainders and is_fixed and len(self.remainders) < _MAX_COMPENSATED:
            self.remainders[place] = self.builder.named(self.declare(owner, type), "lost")
        return self.remainders.get(place)
