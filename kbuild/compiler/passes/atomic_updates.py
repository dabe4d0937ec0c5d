"""Makes an update of a tensor's element atomic, a scalar at a time.

    %old = load %p;  store %p, %old + %v      ->      %old = atomic add %p, %v
    %old = load %p;  store %p, f(%old)        ->      loop { compare_exchange %p, %old, f(%old), until that finds %old }

The first form takes any update that only combines the old value with other terms, also under branches and in loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.element_updates import ElementUpdate, is_whole
from kbuild.compiler.analysis.old_values import OldValue, may_leave
from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.ir import calculus, numbers, ops, types
from kbuild.compiler.ir.nodes import Effect, Function, Op, OpKind, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Derivative, Scalar
from kbuild.compiler.passes.element_copies import Copied, CopyElements
from kbuild.compiler.passes.primal import scalar_at
from kbuild.compiler.passes.promote import Promote
from kbuild.diagnostics import Span

ONE_INSTRUCTION = (ops.ADD, ops.AND, ops.OR, ops.XOR, ops.MIN, ops.MAX)  # the combiners of `atomic`

# Given an update, and the operation with which it combines one scalar's old value and other terms, if there is one.
Allows = Callable[[ElementUpdate, OpKind | None], bool]


class _Change(NamedTuple):
    """What a store does to one scalar."""

    old: Value
    steps: list[Op]  # the ops before the store that depend on the old value
    combiner: OpKind | None


class AtomicUpdates:
    """Those of a function's updates that can be atomic. `awaits_derivatives` tells that they are yet to be made."""

    def __init__(
        self, function: Function, updates: Sequence[ElementUpdate], allows: Allows, awaits_derivatives: bool
    ) -> None:
        self._function, self._allows, self._awaits_derivatives = function, allows, awaits_derivatives
        self._effects = Effects()
        self.updates = list(updates)
        while self.updates:
            self._copied = Promote(CopyElements(function, {}, self.updates, self._inlines).run(), {}).run()
            self._changes: dict[Op, _Change] = {}
            if not (failed := self._find_changes()):
                break
            self.updates = [each for each in self.updates if each.span not in failed]

    def apply(self) -> None:
        """Changes the function's own body."""
        if self.updates:
            self._function.body = _Atomic(self._copied, self._changes, self._awaits_derivatives).run().body

    def _inlines(self, callee: Function) -> bool:
        """Inlining must not change which derivative a call has."""
        if not (self._awaits_derivatives and calculus.calculus_of(self._function).differentiable):
            return is_whole(callee)
        described = calculus.calculus_of(callee)
        fates = [fate for fate, mode in zip(described.parameters, described.modes, strict=True) if mode != "in"]
        is_special = described.custom or described.substitute or described.constant or Derivative.DROPPED in fates
        return described.automatic and not is_special and is_whole(callee)

    def _find_changes(self) -> set[Span | None]:
        """Returns the spans of the updates that must stay as they are."""
        failed, copied, changed = (set[Span | None]() for _ in range(3))
        for region, load, store in _pairs(self._copied):
            update, new = store.attribute.update, store.operands[1]
            copied.add(update.span)
            start, end = region.ops.index(load), region.ops.index(store)
            # The other stores of the statement are watched too, since no atomic could change two scalars together.
            rest = takewhile(lambda op: op.kind.is_pure or _is_copy(op), region.ops[end + 1 :])
            between = region.ops[start + 1 : end]
            flow = OldValue(load.result, [*between, *(op for op in rest if op.kind.is_pure or op.span == store.span)])
            if new is load.result or new not in flow.reached:
                continue
            change = _Change(load.result, [op for op in between if op in flow.users], flow.combiner_of(new))
            self._changes[store] = change
            changed.add(update.span)
            # No derivative can use what an atomic found, so a call that passes that on waits until they are made.
            must_wait = self._awaits_derivatives and update.is_through_parameter and _is_used_later(flow, region, end)
            if must_wait or not (self._can_repeat(flow.users, between) and self._allows(update, change.combiner)):
                failed.add(update.span)
        return failed | (copied - changed)

    def _can_repeat(self, steps: list[Op], between: list[Op]) -> bool:
        """Whether the steps can run at the store instead, any number of times."""
        if not all(is_whole(op.attribute) for each in between for op in each.walk() if op.kind is ops.CALL):
            return False
        if any(self._effects.is_observable(op) or may_leave(op) for op in steps):
            return False
        others = [self._effects.of(op) for op in between if not _is_copy(op)]
        reads = any(Effect.READS in self._effects.of(op) for op in steps)
        return not any(Effect.COOPERATES in each or (reads and Effect.WRITES in each) for each in others)


def _is_copy(op: Op) -> bool:
    return isinstance(op.attribute, Copied)


def _is_used_later(flow: OldValue, region: Region, store_position: int) -> bool:
    return not flow.reached.isdisjoint(operands_in(op for op in region.ops[store_position + 1 :] if not _is_copy(op)))


def _pairs(function: Function) -> Iterator[tuple[Region, Op, Op]]:
    """The load and the store of each copied scalar."""
    for region in function.body.walk_regions():
        loads: dict[Copied, Op] = {}
        for op in filter(_is_copy, region.ops):
            if op.results:
                loads[op.attribute] = op
            else:
                yield region, loads[op.attribute], op


def _identity(combiner: OpKind, type: Scalar) -> Value:
    if type.is_float:  # `min` and `max` ignore a NaN
        return constant(type, -0.0 if combiner is ops.ADD else math.nan)
    if combiner is ops.MIN or combiner is ops.MAX:
        every = numbers.integer_range(type)
        return constant(type, every[-1] if combiner is ops.MIN else every[0])
    return constant(type, -1 if combiner is ops.AND else 0)


class _Atomic(Rewriter):
    def __init__(self, function: Function, changes: dict[Op, _Change], awaits_derivatives: bool) -> None:
        super().__init__(function, {})
        self.changes = changes
        self.awaits_derivatives = awaits_derivatives
        self.left_out: Value | None = None  # the old value, while the terms are worked out without it

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op in self.changes:
            # What else the update gives, as in `slot = counts[k]++`, comes from what the atomic found.
            self._new_value(op, self._update(op))
            return ()
        if _is_copy(op):
            load = None if op.results else op.operands[1].op
            if load and load.attribute == op.attribute:  # another thread may be changing this part of the element
                return ()
            return builder.op(op.kind, *self.operands(op), attribute=False if op.kind in ops.DIFF_ACCESSES else None)
        if self.left_out in op.operands and op.kind in (*ONE_INSTRUCTION, ops.SUB):
            (term,) = (self.get(each) for each in op.operands if each is not self.left_out)
            return (builder.value(ops.NEG, term) if op.kind is ops.SUB else term,)
        return super().rewrite(op)

    def _new_value(self, store: Op, old: Value) -> Value:
        """What the store would write if the element held `old`."""
        change = self.changes[store]
        self.values[change.old] = old
        self.rewrite_all(change.steps)
        self.builder.span = store.span
        return self.get(store.operands[1])

    def _update(self, store: Op) -> Value:
        """Adds the atomic update, and returns what it found."""
        builder, (old, _, combiner), (target, _, *subscripts) = self.builder, self.changes[store], self.operands(store)
        assert isinstance(old.type, Scalar)
        is_differentiable = store.kind is ops.DIFF_STORE and self.awaits_derivatives
        if store.kind is ops.DIFF_STORE and not is_differentiable:
            target = scalar_at(builder, builder.extract(target, 0), subscripts)
        if combiner not in ONE_INSTRUCTION:
            return self._retry(store, target, old.type)
        self.left_out = old
        term = self._new_value(store, _identity(combiner, old.type))
        self.left_out = None
        if is_differentiable:
            assert combiner is ops.ADD
            return builder.value(ops.DIFF_ADD, target, term, *subscripts)
        return builder.value(ops.ATOMIC, target, term, attribute=combiner)

    def _retry(self, store: Op, address: Value, type: Scalar) -> Value:
        builder = self.builder

        def exchange(expected: Value, new: Value) -> Value:
            return builder.value(ops.COMPARE_EXCHANGE, address, expected, new, attribute=ops.RETRIED)

        def bits(value: Value) -> Value:  # since a NaN equals nothing, and the two zeros each other
            if not type.is_float:
                return value
            word = next(each for each in types.SCALARS if each.kind == "uint" and each.bits == type.bits)
            return builder.value(ops.BITCAST, value, attribute=word)

        first = exchange(zero(type), zero(type))  # an atomic load
        with builder.inside(Region(assumed := Value(type, "assumed"))) as body:
            found = exchange(assumed, self._new_value(store, assumed))
            with builder.when(builder.eq(bits(found), bits(assumed))):
                builder.op(ops.BREAK, found)
            builder.op(ops.CONTINUE, found)
        return builder.loop(body, first)[0]
