"""Adds the checks of subscripts to a function.

%v = load %t[%i]      =>      check_index %i, (tensor_size %t, 0);  %v = load %t[%i]

A tolerant build's check only reports, so there a bad load is also made to give zero, and a bad store is skipped.
"""

from __future__ import annotations

from functools import cached_property, reduce

from kbuild.compiler.analysis.pointers import presence_tested
from kbuild.compiler.bounds.names import FaultSites
from kbuild.compiler.bounds.placement import Check, place_checks
from kbuild.compiler.bounds.subscripts import Subscript, form_of
from kbuild.compiler.indices.affine import materialise
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64, Pointer
from kbuild.compiler.passes.device_ops import CHECK_INDEX, NEEDS_WARP, Reported

_MAX_REMEMBERED = 256


class _Checker(Rewriter):
    """`is_small` promises that the sizes which the host can tell are below 2^31, and not zero in a tolerant build."""

    stops: bool

    def __init__(
        self,
        facts: Facts,
        wanted: dict[Op, list[Subscript]],
        sites: FaultSites,
        is_small: bool,
        callees: dict[Function, Function],
    ) -> None:
        super().__init__(facts.function, callees)
        self.facts, self.wanted, self.sites, self.is_small = facts, wanted, sites, is_small
        self._checked: set[tuple[Value, Value]] = set()  # on the way here

    def rewrite_region(self, old: Region) -> Region:
        outer = set(self._checked) if len(self._checked) < _MAX_REMEMBERED else set()
        new = super().rewrite_region(old)
        self._checked = outer
        return new

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return () if op.kind in (NEEDS_WARP, ops.REQUIRE) else super().rewrite(op)

    def made(self, value: Value) -> Value:
        """What stands here for one of a subscript's values."""
        if value.op is None or value.op in self.facts.sites:
            return self.values.get(value) or self.recompute(value, {})
        return self.builder.value(value.op.kind, *map(self.made, value.op.operands), attribute=value.op.attribute)

    def compared(self, subscript: Subscript, index: Value) -> tuple[Value, Value]:
        """The index and the size, in one type."""
        builder, size = self.builder, self.made(subscript.size)
        is_small = isinstance(size, Constant) or (self.is_small and self.facts.terms.of(subscript.size))
        type = INT if is_small and index.type is not INT64 else INT64
        return builder.cast(index, type), builder.cast(size, type)

    def check(self, subscript: Subscript, index: Value) -> None:
        if (operands := self.compared(subscript, index)) not in self._checked:
            self._checked.add(operands)
            reported = Reported(self.sites.number(subscript.site), self.stops)
            self.builder.op(CHECK_INDEX, *operands, attribute=reported)


class Stopping(_Checker):
    stops = True

    @cached_property
    def _placed(self) -> dict[Op, list[Check]]:
        return place_checks(self.facts, self.wanted)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        for check in self._placed.get(op, ()):
            if not check.for_loop:
                self._check_ends(check, {})
                continue
            (start, stop), counter = self.operands(op)[:2], op.regions[0].arguments[0]
            with builder.when(builder.lt(start, stop)):
                self._check_ends(check, {counter: start})
                if form_of(self.facts, check.last).coefficient(counter):
                    self._check_ends(check, {counter: (last := builder.sub(stop, 1))})
                    distance = builder.sub(last, start)  # lest it wrap in between
                    self.check(check.last, builder.cast(distance, UINT if distance.type in (INT, UINT) else INT64))
        return super().rewrite(op)

    def _check_ends(self, check: Check, counters: dict[Value, Value]) -> None:
        for subscript in dict.fromkeys([check.first, check.last]):
            form, type = form_of(self.facts, subscript), subscript.index.type
            if type is INT64:
                self.check(subscript, counters.get(subscript.index) or self.made(subscript.index))
            elif form.terms or form.constant < 0 or subscript is check.last:
                form = form.substitute(lambda atom: counters.get(atom) or self.made(atom))
                self.check(subscript, materialise(self.builder, form, type))


class Tolerating(_Checker):
    stops = False

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        acting = [each for each in op.regions[0].ops[:-1] if not each.kind.is_pure] if presence_tested(op) else []
        # A gradient has its primal's shape, so one report before the branch serves all its neighbours too.
        if len(acting) == 1 and acting[0] in self.wanted:
            self._report(acting[0])
        if op not in self.wanted:
            return super().rewrite(op)
        builder, tests = self.builder, []
        for subscript in self.wanted[op]:
            index, size = self.compared(subscript, self.made(subscript.index))
            unsigned = UINT if index.type is INT else UINT64
            tests.append(builder.lt(builder.cast(index, unsigned), builder.cast(size, unsigned)))
        in_range, operands = reduce(builder.and_, tests), self.operands(op)
        if op.kind is ops.CALL or op.kind is ops.TEXT:  # it gets zeros to work on
            self._report(op)
            operands = [
                self._or_spare(in_range, new) if isinstance(new.type, Pointer) and self._is_subscripted(old) else new
                for old, new in zip(op.operands, operands, strict=True)
            ]
            return builder.op(op.kind, *operands, attribute=self.callees.get(op.attribute, op.attribute))
        if element := self._first_if_bad(op, tests):
            self._report(op)
            if op.kind is ops.LOAD:
                return (builder.select(in_range, builder.load(element), zero(op.result.type)),)
            term = builder.select(in_range, operands[1], zero(op.result.type))
            return (
                builder.select(in_range, builder.value(op.kind, element, term, attribute=ops.ADD), zero(term.type)),
            )
        with builder.inside(Region()) as done:
            builder.op(ops.YIELD, *super().rewrite(op))
        with builder.inside(Region()) as skipped:
            self._report(op)
            builder.op(ops.YIELD, *(zero(result.type) for result in op.results))
        return builder.if_(in_range, done, skipped)

    def _report(self, op: Op) -> None:
        for subscript in self.wanted[op]:
            self.check(subscript, self.made(subscript.index))

    def _is_subscripted(self, pointer: Value) -> bool:
        return pointer.op is not None and pointer.op.kind in (ops.MEMBER, ops.TENSOR_ELEMENT)

    def _or_spare(self, in_range: Value, pointer: Value) -> Value:
        spare = self.builder.variable(pointee(pointer), "spare", zero(pointee(pointer)))
        return self.builder.select(in_range, pointer, spare)

    def _first_if_bad(self, op: Op, tests: list[Value]) -> Value | None:
        """The element of a load or an add, with 0 for each bad subscript, since a branch would hinder grouping."""
        element, builder = op.operands[0].op, self.builder
        is_harmless = op.kind is ops.LOAD or (op.kind is ops.ATOMIC and op.attribute is ops.ADD)
        if not (self.is_small and is_harmless and element and element.kind is ops.TENSOR_ELEMENT):
            return None
        if not all(self.facts.terms.of(subscript.size) for subscript in self.wanted[op]):
            return None
        tensor, *indices = self.operands(element)
        for subscript, test in zip(self.wanted[op], tests, strict=True):
            index = indices[subscript.site.dimension]
            indices[subscript.site.dimension] = builder.select(test, index, zero(index.type))
        return builder.value(element.kind, tensor, *indices, attribute=element.attribute)
