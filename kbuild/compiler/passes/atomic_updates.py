"""Makes a load, one operation and a store of a tensor's element into an atomic operation.

    %old = load %y[%k];  store %y[%k], %old + %v      ->      %old = atomic add %y[%k], %v

It works on the checker's IR, where a statement's ops follow each other, so that derivatives see the atomic.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.analysis.provenance import holds_tensor
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.ranges import is_integer
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Function, Op, OpKind, Region, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, Pointer
from kbuild.diagnostics import Span

_WRAPPING = (ops.ADD, ops.SUB, ops.AND, ops.OR, ops.XOR)  # which give the same low bits in a wider integer
_COMBINERS = (*_WRAPPING, ops.MIN, ops.MAX)

_Place = list[Value]  # a pointer and perhaps a component; or a DiffTensorView and its subscripts


class Change(NamedTuple):
    """What a store does to one scalar."""

    old: Value
    combiner: OpKind
    term: Value


Updates = dict[Op, list[Change]]  # by their stores, with a change for each component


def updates_in(function: Function) -> Updates:
    found: Updates = {}
    for region in function.body.walk_regions():
        for store in filter(_stores_to_tensor, region.ops):
            place, value = _place(store), store.operands[1]
            scalars = [(place, value)]
            if vector := value.made_by(ops.MAKE):
                scalars = [([*place, constant(INT, at)], each) for at, each in enumerate(vector.operands)]
            changes = [change for each in scalars if (change := _change(region, store, *each))]
            found |= {store: changes} if len(changes) == len(scalars) else {}
    return found


def lone_updates(function: Function) -> Updates:
    """The updates of a DiffTensorView that no other statement of the function accesses."""
    views = [op.operands[0] for op in function.body.walk() if op.kind in ops.DIFF_ACCESSES]
    return {
        store: changes
        for store, changes in updates_in(function).items()
        if store.kind is ops.DIFF_STORE and sum(_are_alike([each], [store.operands[0]], []) for each in views) == 2
    }


def make_atomic_at(functions: list[Function], scatters: Mapping[Span | None, set[Span | None]]) -> None:
    """A DiffTensorView that is also read elsewhere stays as it is, since no derivative could recover that value."""
    found = {
        function: {store: changes for store, changes in updates_in(function).items() if store.span in scatters}
        for function in functions
    }
    olds = [change.old for updates in found.values() for changes in updates.values() for change in changes]
    reads = {old.op.span for old in olds if old.op}
    for function, updates in found.items():
        wanted = [store for store in updates if store.kind is ops.STORE or scatters[store.span] <= reads]
        make_atomic(function, {store: updates[store] for store in wanted})


def make_atomic(function: Function, updates: Updates) -> None:
    """Changes the function's own body."""
    if updates:
        function.body = _Atomic(function, updates).run().body


def _stores_to_tensor(op: Op) -> bool:
    return (op.kind is ops.DIFF_STORE and not op.attribute) or (
        op.kind is ops.STORE and bool(tensor_of(op.operands[0]))
    )


def _place(access: Op) -> _Place:
    first = access.operands[0]
    if access.kind in ops.DIFF_ACCESSES:
        return [first, *access.operands[1 + (access.kind is ops.DIFF_STORE) :]]
    return [*member.operands] if (member := first.made_by(ops.MEMBER)) else [first]


def _change(region: Region, store: Op, place: _Place, value: Value) -> Change | None:
    narrowing = value.made_by(ops.CAST) if is_integer(value.type) else None
    combiners = (ops.ADD, ops.SUB) if store.kind is ops.DIFF_STORE else _WRAPPING if narrowing else _COMBINERS
    step = (narrowing.operands[0] if narrowing else value).made_by(*combiners)
    if not step or value.type not in rules.NUMBERS or (narrowing and not is_integer(step.result.type)):
        return None
    for old, term in [step.operands] if step.kind is ops.SUB else [step.operands, step.operands[::-1]]:
        if narrowing and (widening := old.made_by(ops.CAST)):
            old = widening.operands[0]
        reads: list[Op] = []
        if _is_loaded_from(place, old, reads) and old.type is value.type and _stay_alike(region, reads, store):
            needs_old = any(_is_loaded_from(place[: len(_place(reads[0]))], each, []) for each in inputs_of([term]))
            return None if needs_old else Change(old, step.kind, term)
    return None


def _is_loaded_from(place: _Place, value: Value, reads: list[Op]) -> bool:
    """The loads that this relies on join `reads`, the value's own first."""
    part = value.made_by(ops.EXTRACT)
    load = (part.operands[0] if part else value).made_by(ops.LOAD, ops.DIFF_LOAD)
    if not load or load.attribute:
        return False
    reads.append(load)
    return _are_alike([*_place(load), *(part.operands[1:] if part else ())], place, reads)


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
        if op.kind is ops.STORE and op.span == store.span and tensor_of(op.operands[0]):  # another part of a swizzle
            return False
        return not (op.regions or op.kind is ops.YIELD) and (op.kind.is_observable or op.kind.terminates)

    if not all(each in region.ops for each in reads):
        return False
    between = region.ops[min(map(region.ops.index, reads)) : region.ops.index(store)]
    return not any(may_write(inner) for op in between for inner in op.walk())


class _Atomic(Rewriter):
    def __init__(self, function: Function, updates: Updates) -> None:
        super().__init__(function, {})
        self.updates = updates

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.updates:
            return super().rewrite(op)
        builder, (target, _, *subscripts), stored = self.builder, self.operands(op), op.operands[1]
        known: dict[Value, Value] = {}
        for at, (old, combiner, term) in enumerate(self.updates[op]):
            term = builder.cast(self.get(term), old.type)
            if combiner is ops.SUB:
                term, combiner = builder.value(ops.NEG, term), ops.ADD
            if op.kind is ops.DIFF_STORE:
                known[old] = builder.value(ops.DIFF_ADD, target, term, *subscripts)
            else:
                scalar = builder.member(target, at) if stored.made_by(ops.MAKE) else target
                known[old] = builder.value(ops.ATOMIC, scalar, term, attribute=combiner)
        # The expression's own value, as in `slot = counts[k]++`, comes from what the atomic found.
        self.recompute(stored, known)
        self.values |= known
        return ()
