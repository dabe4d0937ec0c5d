"""Where a prepared function loads and stores each `groupshared` variable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.autodiff.gradient_effects import STORES, memory_of
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import Pointer, has_floats


class SharedAccess(NamedTuple):
    site: Site
    variable: SharedVariable
    pointer: Value | None  # None where a call, text or a kept pointer hides the place
    loads: bool
    stores: bool


def variable_of(pointer: Value) -> SharedVariable | None:
    """The variable that a pointer plainly leads into."""
    maker = base_of(pointer).made_by(ops.SHARED)
    return maker.attribute if maker else None


def _pointers(operands: Sequence[Value]) -> list[Value]:
    return [each for each in operands if isinstance(each.type, Pointer)]


def _is_followed(op: Op) -> bool:
    """Whether derivatives can follow what the op does through its first operand."""
    if op.kind in ops.ATOMICS:
        return op.attribute is ops.ADD or not has_floats(op.result.type)
    return op.kind in (ops.LOAD, ops.STORE, *ops.ADDRESS_STEPS)


def unfollowed_variables(function: Function) -> set[SharedVariable]:
    """Those that can have no derivative: their address is passed on, or a hand-derived function uses them."""
    functions = reachable([function])
    used = [
        pointer
        for each in functions
        for op in each.body.walk()
        for pointer in _pointers(op.operands[_is_followed(op) :])
    ]
    by_hand = [each for each in functions[:-1] if calculus.calculus_of(each).custom]
    used += [op.result for each in reachable(by_hand) for op in each.body.walk() if op.kind is ops.SHARED]
    return set(filter(None, map(variable_of, used)))


def shared_accesses(function: Function) -> dict[SharedVariable, list[SharedAccess]]:
    """Each variable's accesses, in order."""
    found = defaultdict(list)
    finder = _Finder(function)
    for site in sites_in(function).values():
        for access in finder.at(site):
            found[access.variable].append(access)
    return found


class _Finder:
    def __init__(self, function: Function) -> None:
        # A pointer that cannot be followed may be into any variable whose address was kept.
        kept = [
            memory_of(pointer)
            for each in reachable([function])
            for op in each.body.walk()
            if op.kind not in (*ops.ADDRESS_STEPS, ops.BITCAST, ops.CALL, ops.TEXT)
            for pointer in _pointers(op.operands[op.kind is ops.LOAD or op.kind in STORES :])
        ]
        self.escaped = [memory for memory in dict.fromkeys(kept) if isinstance(memory, SharedVariable)]

    def at(self, site: Site) -> Iterator[SharedAccess]:
        op = site.op
        yield from self._through_operands(site, op, ())
        if op.kind is ops.CALL:
            by_hand = [each for one in reachable([op.attribute]) for each in calculus.calculus_of(one).custom.values()]
            inner = [
                access._replace(pointer=None)
                for callee in reachable([op.attribute, *by_hand])
                for each in callee.body.walk()
                for access in self._through_operands(site, each, callee.parameters)
            ]
            # A callee that fills a variable is taken not to load what was there before.
            filled = {access.variable for access in inner if access.stores}
            yield from dict.fromkeys(each._replace(loads=each.variable not in filled) for each in inner)

    def _through_operands(self, site: Site, op: Op, parameters: tuple[Value, ...]) -> Iterator[SharedAccess]:
        """The accesses through the op's operands, except `parameters`, which the caller accounts for."""
        is_plain = op.kind is ops.LOAD or op.kind in STORES
        if not (is_plain or op.kind is ops.TEXT or op.kind is ops.CALL):
            return
        for pointer in _pointers(op.operands[:1] if is_plain else op.operands):
            memory = None if base_of(pointer) in parameters else memory_of(pointer)
            place = pointer if is_plain and origin_of(pointer) is ops.SHARED else None
            for variable in self.escaped if memory == "unknown" else [memory]:
                if isinstance(variable, SharedVariable):
                    yield SharedAccess(site, variable, place, op.kind is not ops.STORE, op.kind is not ops.LOAD)
