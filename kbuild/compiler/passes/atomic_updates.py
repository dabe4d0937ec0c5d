"""Makes a load, one operation and a store of a tensor's element into an atomic operation.

    %old = load %y[%k];  store %y[%k], %old + %v      ->      %old = atomic add %y[%k], %v

It works on the checker's IR, where a statement's ops follow each other, so that derivatives see the atomic.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.analysis.provenance import holds_tensor
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Pointer, Vector
from kbuild.diagnostics import Span

_COMBINERS = (ops.ADD, ops.SUB, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)


class _Update(NamedTuple):
    load: Op
    change: Op
    store: Op


def updates_in(function: Function) -> list[_Update]:
    regions = [function.body, *(region for op in function.body.walk() for region in op.regions)]
    stores = [(region, op) for region in regions for op in region.ops if op.kind in (ops.STORE, ops.DIFF_STORE)]
    return [update for region, store in stores if (update := _update(region, store))]


def make_atomic(function: Function, places: Collection[Span | None]) -> None:
    """Changes the function's own body, for the updates whose stores are at those places in the source."""
    if updates := [each for each in updates_in(function) if each.store.span in places]:
        function.body = _Atomic(function, updates).run().body


def _place(access: Op) -> list[Value]:
    is_store = access.kind in (ops.STORE, ops.DIFF_STORE)
    return [access.operands[0], *access.operands[1 + is_store :]]


def _update(region: Region, store: Op) -> _Update | None:
    is_plain, change = store.kind is ops.STORE, store.operands[1].op
    if not change or change.kind not in (_COMBINERS if is_plain else (ops.ADD, ops.SUB)) or store.attribute:
        return None
    type = change.result.type
    is_number = (type.element if isinstance(type, Vector) else type) in rules.NUMBERS
    if not is_number or (is_plain and not tensor_of(store.operands[0])):
        return None

    def loads_element(value: Value, reads: list[Op]) -> bool:
        load = value.op
        if not load or load.kind is not (ops.LOAD if is_plain else ops.DIFF_LOAD) or load.attribute:
            return False
        reads.append(load)
        return _are_alike(_place(load), _place(store), reads)

    for old, term in [change.operands] if change.kind is ops.SUB else [change.operands, change.operands[::-1]]:
        reads: list[Op] = []
        if loads_element(old, reads) and _stay_alike(region, reads, store):
            needs_old = any(loads_element(each, []) for each in inputs_of([term]))
            return None if needs_old else _Update(reads[0], change, store)
    return None


def _are_alike(some: list[Value], others: list[Value], reads: list[Op]) -> bool:
    """Whether they are worked out in the same way. The loads that this relies on join `reads`."""

    def is_alike(one: Op | None, other: Op | None) -> bool:
        if not (one and other) or (one.kind, one.attribute) != (other.kind, other.attribute):
            return False
        if one.kind is ops.LOAD:
            reads.extend((one, other))
        return (one.kind.is_pure or one.kind is ops.LOAD) and _are_alike([*one.operands], [*other.operands], reads)

    pairs = zip(some, others, strict=False)
    return len(some) == len(others) and all(one is other or is_alike(one.op, other.op) for one, other in pairs)


def _stay_alike(region: Region, reads: list[Op], store: Op) -> bool:
    """Whether nothing from the first of the reads to the store may change what they read."""

    def may_write(op: Op) -> bool:
        if op.kind is ops.CALL:
            return any(isinstance(each.type, Pointer) or holds_tensor(each.type) for each in op.operands)
        return not (op.regions or op.kind is ops.YIELD) and (op.kind.is_observable or op.kind.terminates)

    if not all(each in region.ops for each in reads):
        return False
    between = region.ops[min(map(region.ops.index, reads)) : region.ops.index(store)]
    return not any(may_write(inner) for op in between for inner in op.walk())


class _Atomic(Rewriter):
    def __init__(self, function: Function, updates: list[_Update]) -> None:
        super().__init__(function, {})
        self.changes = {each.change: each for each in updates}
        self.stores = {each.store for each in updates}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.stores:
            return ()
        if update := self.changes.get(op):
            builder, (target, *subscripts) = self.builder, map(self.get, _place(update.load))
            term, combiner = self.get(op.operands[op.operands[0] is update.load.result]), op.kind
            if combiner is ops.SUB:
                term, combiner = builder.value(ops.NEG, term), ops.ADD
            if update.store.kind is ops.DIFF_STORE:
                old = builder.value(ops.DIFF_ADD, target, term, *subscripts)
            elif isinstance(term.type, Vector):
                parts = [(builder.member(target, at), part) for at, part in enumerate(builder.members(term))]
                old = builder.make(term.type, [builder.value(ops.ATOMIC, *each, attribute=combiner) for each in parts])
            else:
                old = builder.value(ops.ATOMIC, target, term, attribute=combiner)
            self.values[update.load.result] = old
        return super().rewrite(op)
