"""Follows tensors and pointers through values, memory and calls, to find how a function uses its parameters.

Every value gets the set of tensors and pointers that it may hold. That ignores the order of ops, so it may report a
use that never happens, but misses none. Each function is analysed once, in terms of its own parameters.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

from kbuild.compiler.analysis.pointers import subscripts_of
from kbuild.compiler.analysis.usage import Usage, Use
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop, receivers
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, pointee
from kbuild.compiler.ir.types import INT64, MAX_RANK, UINT64, Pointer, Scalar, Struct, Tensor, Type

_EVERY_DIMENSION = (1 << MAX_RANK) - 1
_MAX_INDIRECTION = 3  # past this many pointers, as in a linked list, anything may happen
_ANYTHING = Usage(Use.LOAD | Use.STORE | Use.ESCAPE | Use.OPAQUE)
_VIEW_USES = {ops.DIFF_LOAD: Use.LOAD, ops.DIFF_STORE: Use.STORE, ops.DIFF_ADD: Use.ATOMIC}
_TENSOR_QUERIES = {ops.TENSOR_SIZE: Use.SIZE, ops.TENSOR_STRIDE: Use.STRIDE, ops.TENSOR_RANK: Use.RANK}

# A member's index; any member; or what a pointer or tensor points to.
_Step = int | Literal["any", "pointee"]
_Path = tuple[_Step, ...]


class _Source(NamedTuple):
    """The value at `path` in a parameter; or a variable's address. A pointer may have moved since."""

    root: Value
    path: _Path = ()
    member: _Path = ()  # of its pointee, to which it now points
    adrift: bool = False  # moved by an unknown distance


# Pairs of a place within a value and what may be there.
_Holdings = set[tuple[_Path, _Source]]


@cache
def _leaves(type: Type) -> frozenset[Type]:
    """The scalars, tensors and pointers that it holds by value."""
    if isinstance(type, types.Sequence):
        return _leaves(type.element)
    if isinstance(type, Struct):
        return frozenset().union(*(_leaves(field.type) for field in type.fields))
    return frozenset([type])


@cache
def holds_tensor(type: Type) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _leaves(type))


@cache
def _may_hold_address(type: Type) -> bool:
    return any(isinstance(leaf, Tensor | Pointer) or leaf is INT64 or leaf is UINT64 for leaf in _leaves(type))


def _beyond(prefix: _Path, path: _Path) -> _Path | None:
    """What is left of `path` after `prefix`; None if it cannot start so."""
    if len(prefix) > len(path):
        return None
    for one, other in zip(prefix, path, strict=False):
        if one != other and ("any" not in (one, other) or "pointee" in (one, other)):
            return None
    return path[len(prefix) :]


def _part(whole: _Holdings, path: _Path) -> _Holdings:
    part: _Holdings = set()
    for place, source in whole:
        if (rest := _beyond(path, place)) is not None:
            part.add((rest, source))
        elif (rest := _beyond(place, path)) is not None and "pointee" not in rest:
            part.add(((), source._replace(path=source.path + rest)))
    return part


def _step(aggregate: Type, index: Value | int) -> _Step:
    """Only arrays of tensors are worth telling member by member."""
    if not isinstance(aggregate, Struct) and not holds_tensor(aggregate):
        return "any"
    return index if isinstance(index, int) else int(index.number) if isinstance(index, Constant) else "any"


def _adrift(holdings: _Holdings) -> _Holdings:
    return {((), _moved(source, adrift=True)) for _, source in holdings}


class Summary:
    """`uses`, `memory` and `result` tell callers what the function does with its parameters."""

    def __init__(self, function: Function, callees: dict[Function, Summary]) -> None:
        assert function.body.terminator, f"{function} has no body yet"
        self.callees = callees
        self.uses: dict[Value, dict[_Path, Usage]] = {}  # by the root and path of a tensor or pointer
        self.memory: dict[Value, _Holdings] = {}  # what was stored through each root
        self.result: _Holdings = set()
        self.values: dict[Value, _Holdings] = {
            parameter: {((), _Source(parameter))}
            for parameter in function.parameters
            if _may_hold_address(parameter.type)
        }
        body = list(function.body.walk())
        self.dispatches = [op for op in body if op.kind is ops.DISPATCH]
        self.loops: bool = any(is_loop(op) or (op.kind is ops.CALL and callees[op.attribute].loops) for op in body)
        self.destinations = {sender: targets for op in body if op.regions for sender, targets in receivers(op)}
        self.unsettled = True
        while self.unsettled:
            self.unsettled = False
            for op in body:
                self.visit(op)
        # Callers need only what concerns the parameters.
        self.parameters = {parameter: index for index, parameter in enumerate(function.parameters)}
        self.uses = {root: uses for root, uses in self.uses.items() if root in self.parameters}
        self.memory = {root: held for root, held in self.memory.items() if root in self.parameters}
        self.values.clear()

    def usage(self, parameter: Value, path: _Path) -> Usage:
        total = Usage()
        for prefix, usage in self.uses.get(parameter, {}).items():
            if _beyond(prefix, path) is not None:
                total |= usage
        return total

    def held(self, value: Value) -> _Holdings:
        return self.values.get(value) or set()

    def give(self, value: Value, holdings: _Holdings, backwards: bool = False) -> None:
        if holdings and not holdings <= self.held(value):
            self.values[value] = self.held(value) | holdings
            self.unsettled |= backwards

    def visit(self, op: Op) -> None:
        kind = op.kind
        if kind in (ops.VARIABLE, ops.SHARED, ops.STATIC):
            if _may_hold_address(pointee(op.result)):
                # Other functions reach shared and static variables too, so what is stored there is lost from sight.
                self.give(op.result, {((), _Source(op.result, adrift=kind is not ops.VARIABLE))})
            return
        if kind is ops.CAST:
            self.note_narrowing(op)
        if not any(operand in self.values for operand in op.operands):
            return
        first = self.held(op.operands[0])
        if op in self.destinations:
            for targets in self.destinations[op]:
                for target, operand in zip(reversed(targets), reversed(op.operands), strict=False):
                    self.give(target, self.held(operand), backwards=kind is ops.CONTINUE)
        elif kind is ops.RETURN:
            self.result |= first
        elif kind is ops.CALL:
            self.call(op)
        elif kind in _TENSOR_QUERIES:
            self.use(first, Usage(_TENSOR_QUERIES[kind]))
        elif kind is ops.TENSOR_ELEMENT:
            use = Use.NONE if op.attribute == ops.IF_PRESENT else Use.UNTESTED
            self.use(first, Usage(use, subscripts=1 << len(op.operands) - 1))
            self.give(op.result, first)
        elif kind is ops.DIFF_ELEMENT:
            self.use(_part(first, (0,)), Usage(subscripts=1 << len(op.operands) - 1))
            self.give(op.result, _part(first, (0,)))
        elif kind in ops.TILE_ACCESSES:
            self.use(first, Usage(Use.LOAD if op.results else Use.STORE if kind is ops.WRITE_TILE else Use.ATOMIC))
        elif kind in _VIEW_USES:
            primal = types.member_type(op.operands[0].type, 0)
            has_component = isinstance(primal, Tensor) and isinstance(primal.element, types.Vector)
            self.use(
                _part(first, (0,)), Usage(_VIEW_USES[kind], subscripts=1 << len(subscripts_of(op)) - has_component)
            )
        elif kind is ops.LOAD:
            self.use(first, Usage(Use.LOAD))
            if _may_hold_address(op.result.type):
                self.give(op.result, self.load(first))
        elif kind is ops.STORE:
            self.use(first, Usage(Use.STORE))
            self.store(first, self.held(op.operands[1]))
        elif kind in (*ops.ATOMICS, ops.ACCUMULATE):
            self.use(first, Usage(Use.ATOMIC))
            self.lose(self.held(op.operands[-1]))
        elif kind is ops.TEXT or kind is ops.DISPATCH:
            self.hand_over(op)
        elif kind not in ops.ALLOCATIONS and op.results:
            self.give(op.result, self.derive(op, first))

    def derive(self, op: Op, first: _Holdings) -> _Holdings:
        kind, result = op.kind, op.result.type
        if kind is ops.MAKE:
            return {
                ((_step(result, index), *place), source)
                for index, member in enumerate(op.operands)
                for place, source in self.held(member)
            }
        if kind is ops.EXTRACT:
            return _part(first, (_step(op.operands[0].type, op.operands[1]),)) if _may_hold_address(result) else set()
        if kind is ops.SELECT:
            return self.held(op.operands[1]) | self.held(op.operands[2])
        if kind is ops.MEMBER:
            step = _step(pointee(op.operands[0]), op.operands[1])
            return {((), _moved(source, (step,))) for _, source in first}
        if kind is ops.TENSOR_DATA or kind is ops.OFFSET:
            return _adrift(first)
        is_pun = kind is ops.BITCAST and _is_scalar_pun(op.operands[0].type, result)
        if is_pun or kind in (ops.DETACH, ops.UNTRACKED, ops.UNREPEATABLE):
            return first
        # Arithmetic on what may be an address.
        held = set().union(*map(self.held, op.operands))
        if _may_hold_address(result):
            return _adrift(held)
        if result is not types.BOOL:
            self.lose(held)
        return set()

    def note_narrowing(self, cast: Op) -> None:
        query = cast.operands[0].made_by(ops.TENSOR_SIZE, ops.TENSOR_STRIDE)
        if query and cast.attribute.is_integer and cast.attribute.bits < 64:
            tensor, dimension = query.operands
            mask = _EVERY_DIMENSION
            if isinstance(dimension, Constant):
                mask = 1 << int(dimension.number) if 0 <= dimension.number < MAX_RANK else 0
            is_size = query.kind is ops.TENSOR_SIZE
            self.use(self.held(tensor), Usage(narrowed_sizes=mask) if is_size else Usage(narrowed_strides=mask))

    def hand_over(self, op: Op) -> None:
        for operand in op.operands:
            if op.kind is ops.TEXT:
                if holds_tensor(operand.type) and "stride" in op.attribute.template:
                    self.use(self.held(operand), Usage(Use.STRIDE))
                self.lose(self.held(operand))
            else:
                self.lose({(place, source) for place, source in self.held(operand) if source.adrift})

    def use(self, holdings: _Holdings, usage: Usage) -> None:
        for _, source in holdings:
            uses = self.uses.setdefault(source.root, {})
            escaped = source.adrift and (usage.loaded or usage.stored)
            uses[source.path] = uses.get(source.path, Usage()) | usage | Usage(Use.ESCAPE if escaped else Use.NONE)

    def lose(self, holdings: _Holdings) -> None:
        """Assume the worst of these, and of all that was stored where they point."""
        pending, seen = list(holdings), set(holdings)
        while pending:
            holding = pending.pop()
            self.use({holding}, _ANYTHING)
            source = holding[1]
            stored = _part(self.memory.get(source.root, set()), (*source.path, "pointee", *source.member)) - seen
            seen |= stored
            pending += stored

    def load(self, pointers: _Holdings) -> _Holdings:
        loaded: _Holdings = set()
        for _, pointer in pointers:
            place: _Path = (*pointer.path, "pointee", *pointer.member)
            found = _part(self.memory.get(pointer.root, set()), place)
            if pointer.root.op is None:  # what the caller left there
                found.add(((), _Source(pointer.root, place)))
            if pointer.adrift or place.count("pointee") > _MAX_INDIRECTION:
                self.lose(found)
            else:
                loaded |= found
        return loaded

    def store(self, pointers: _Holdings, holdings: _Holdings) -> None:
        for _, pointer in pointers:
            if pointer.adrift:
                self.lose(holdings)
                continue
            stored = {((*pointer.path, "pointee", *pointer.member, *place), source) for place, source in holdings}
            memory = self.memory.setdefault(pointer.root, set())
            self.unsettled |= not stored <= memory
            memory |= stored

    def call(self, op: Op) -> None:
        callee = self.callees[op.attribute]

        def follow(root: Value, path: _Path) -> _Holdings:
            return self.follow(self.held(op.operands[callee.parameters[root]]), path)

        def translate(holdings: Iterable[tuple[_Path, _Source]]) -> _Holdings:
            return {
                (place + inner, _moved(mine, theirs.member, theirs.adrift))
                for place, theirs in holdings
                if theirs.root in callee.parameters
                for inner, mine in follow(theirs.root, theirs.path)
            }

        for root, uses in callee.uses.items():
            for path, usage in uses.items():
                self.use(follow(root, path), usage)
                if Use.OPAQUE in usage.use:
                    self.lose(follow(root, path))
        for root, stored in callee.memory.items():
            for place, source in stored:
                last = len(place) - 1 - place[::-1].index("pointee")
                self.store(follow(root, place[:last]), translate([(place[last + 1 :], source)]))
        for result in op.results:
            self.give(result, translate(callee.result))

    def follow(self, holdings: _Holdings, path: _Path) -> _Holdings:
        for step in path:
            holdings = self.load(holdings) if step == "pointee" else _part(holdings, (step,))
        return holdings


def _moved(source: _Source, member: _Path = (), adrift: bool = False) -> _Source:
    if source.adrift or adrift:
        return source._replace(member=(), adrift=True)
    return source._replace(member=source.member + member)


def _is_scalar_pun(before: Type, after: Type) -> bool:
    """Whether a pointer to a scalar becomes one to a scalar that is no larger, and so stays within its element."""
    if not isinstance(before, Pointer) or not isinstance(after, Pointer):
        return False
    old, new = before.pointee, after.pointee
    return isinstance(old, Scalar) and isinstance(new, Scalar) and new.bits <= old.bits
