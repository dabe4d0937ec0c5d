"""Finds the statements that may work out a tensor's element from its old value.

    y[k] *= v;      if (v > y[k]) y[k] = v;      bump(y[k], v);

It reads the checker's IR, in which a value leaves its statement only through a variable.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.pointers import base_of, origin_of, subscripts_of, tensor_of
from kbuild.compiler.analysis.provenance import holds_tensor
from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import Pointer
from kbuild.diagnostics import Span

Place = tuple[Value, ...]  # a pointer, or a DiffTensorView and its subscripts


class ElementUpdate(NamedTuple):
    place: Place  # which is known before `run`
    run: tuple[Op, ...]  # the neighbouring ops that make the update
    accesses: tuple[Op, ...]  # the loads and stores of the element within those, or the call that gets its address
    span: Span | None  # of the store, or of the call

    @property
    def is_in_diff_view(self) -> bool:
        return len(self.place) > 1

    @property
    def is_call(self) -> bool:
        """Whether a callee gets the element's own address."""
        return self.accesses[0].kind is ops.CALL

    @property
    def is_through_parameter(self) -> bool:
        """Whether a callee gets the address of the element, or of a copy."""
        return any(op.kind is ops.CALL and op.span == self.span for op in self.run)


def updates_in(function: Function) -> list[ElementUpdate]:
    return _Finder(function).find()


def is_whole(function: Function) -> bool:
    """Whether it calls no derivative that is yet to be made."""
    return all(each.body.terminator for each in reachable([function]))


def are_alike(some: Sequence[Value], others: Sequence[Value], reads: list[Op]) -> bool:
    """Whether they are worked out in the same way. The loads that this relies on join `reads`."""
    if len(some) != len(others):
        return False
    pending = list(zip(some, others, strict=True))
    seen = set(pending)
    for value, twin in pending:
        if value is twin:
            continue
        one, other = value.op, twin.op
        if not (one and other and (one.kind.is_pure or one.kind is ops.LOAD)):
            return False
        if (one.kind, one.attribute, len(one.operands)) != (other.kind, other.attribute, len(other.operands)):
            return False
        reads += (one, other) if one.kind is ops.LOAD else ()
        pairs = [pair for pair in zip(one.operands, other.operands, strict=True) if pair not in seen]
        pending += pairs
        seen.update(pairs)
    return True


def split_members(pointer: Value) -> tuple[Value, list[Value]]:
    """The pointer that it is a fixed part of, and the indices from there."""
    member = pointer.made_by(ops.MEMBER)
    if not member or not isinstance(member.operands[1], Constant):
        return pointer, []
    whole, indices = split_members(member.operands[0])
    return whole, [*indices, member.operands[1]]


def _place_of(op: Op) -> Place:
    """Empty unless the op loads or stores in a tensor. `loadOnce` and `storeOnce` promise that threads stay apart."""
    if op.kind is ops.DIFF_LOAD or op.kind is ops.DIFF_STORE:
        return () if op.attribute else (op.operands[0], *subscripts_of(op))
    if (op.kind is ops.LOAD or op.kind is ops.STORE) and tensor_of(op.operands[0]):
        return split_members(op.operands[0])[:1]
    return ()


def _is_store(op: Op) -> bool:
    return op.kind is ops.STORE or op.kind is ops.DIFF_STORE


def _makers(values: Iterable[Value]) -> list[Op]:
    """The ops that the values come from, short of the stores to the variables that those load."""
    pending, found = list(values), dict[Op, None]()
    for value in pending:
        if value.op and value.op not in found:
            found[value.op] = None
            pending += operands_in([value.op])
    return list(found)


class _Finder:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.effects = Effects()
        self.loads: dict[Span | None, list[Op]] = {}  # from tensors, so far

    @cached_property
    def sites(self) -> dict[Op, Site]:
        return sites_in(self.function)

    def find(self) -> list[ElementUpdate]:
        found = []
        for op in self.function.body.walk():
            if op.kind is ops.CALL:
                pairs = zip(op.operands, calculus.calculus_of(op.attribute).modes, strict=False)
                elements = dict.fromkeys(each for each, mode in pairs if mode == "inout" and tensor_of(each))
                found += [ElementUpdate((each,), (op,), (op,), op.span) for each in elements]
            elif place := _place_of(op):
                if not _is_store(op):
                    self.loads.setdefault(op.span, []).append(op)
                elif self.loads and (update := self._update_by(op, place)):
                    found.append(update)
        return found

    def _update_by(self, store: Op, place: Place) -> ElementUpdate | None:
        """The update that ends with the nearest branch around the store that tests the element, or else with it."""

        def loads_among(candidates: Iterable[Op]) -> list[Op]:
            return [each for each in candidates if not _is_store(each) and are_alike(_place_of(each), place, [])]

        for holder in takewhile(lambda op: op.kind is ops.IF, reversed(self.sites[store].around)):
            if loads := loads_among(_makers(holder.operands)):
                if update := self._update_from(loads, store, holder):
                    return update
                break
        # An element that is copied to an `inout` parameter and back is loaded and stored under the span of that call.
        loads = loads_among([*_makers(store.operands[1:2]), *self.loads.get(store.span, ())])
        return self._update_from(loads, store, store) if loads else None

    def _update_from(self, loads: list[Op], store: Op, last: Op) -> ElementUpdate | None:
        first = min(loads, key=lambda each: self.sites[each].position)
        run, place = self._run([first], last), _place_of(store)
        if not run:
            return None
        inside, reads = [inner for op in run for inner in op.walk()], list[Op]()
        accesses = [op for op in inside if are_alike(_place_of(op), place, [])]
        for access in accesses:
            are_alike(_place_of(access), place, reads)
        watched = self._run([first, *reads], last)
        if not watched or any(self._disturbs(op, store, accesses, reads) for each in watched for op in each.walk()):
            return None
        # The store will move to the end of the run, so nothing on the way there may read what it wrote.
        after_store = inside[min(inside.index(each) for each in accesses if _is_store(each)) :]
        if any(_may_read_same_tensor(op, store) for op in after_store if op not in accesses):
            return None
        start = self.sites[run[0]].position
        if first is run[0]:
            place = _place_of(first)
        elif last is not store or any(each.op and self.sites[each.op].position >= start for each in place):
            return None  # a branch may be all that keeps the subscripts in range
        return ElementUpdate(place, tuple(run), tuple(accesses), store.span)

    def _run(self, earlier: list[Op], last: Op) -> list[Op]:
        """The neighbours of `last` from the first that holds one of `earlier`. Empty if one lies outside them all."""
        region, depth = self.sites[last].region, len(self.sites[last].around)
        if any(region not in self.sites[each].regions for each in earlier):
            return []
        start = min(region.ops.index(self.sites[each].chain[depth]) for each in earlier)
        return region.ops[start : region.ops.index(last) + 1]

    def _disturbs(self, op: Op, store: Op, accesses: list[Op], reads: list[Op]) -> bool:
        """Whether it may leave early, or change the element or what its subscripts were read from."""
        if op.kind.terminates:
            return op.kind is not ops.YIELD
        if op.regions or op in accesses or op.span == store.span:  # as the other parts of a vector do
            return False
        if op.kind is not ops.CALL and op.kind is not ops.STORE:
            return op.kind.is_observable
        if op.kind is ops.CALL and is_whole(op.attribute) and not self.effects.is_observable(op):
            return False
        subscripts = {base_of(each.operands[0]) for each in reads}
        pointers = [each for each in op.operands if isinstance(each.type, Pointer)]
        if op.kind is ops.CALL and any(holds_tensor(each.type) for each in op.operands):
            return True
        return any(origin_of(each) is not ops.VARIABLE or base_of(each) in subscripts for each in pointers)


def _may_read_same_tensor(op: Op, store: Op) -> bool:
    if op.kind is ops.CALL:
        return any(holds_tensor(each.type) or isinstance(each.type, Pointer) for each in op.operands)
    if _is_store(op) or not _place_of(op):
        return False
    own, stored = (tensor_of(each.operands[0]) or each.operands[0] for each in (op, store))
    return are_alike([own], [stored], [])
