"""Which part of each tensor a launch is sure to write, so that an output need not be filled with zeros first.

    i = block_index * block_size + thread_index
    if i >= size(x, 0) { return }                  =>    y is written wherever 0 <= i < grid_size * block_size
    y[i] = ...                                           and i < size(x, 0)

The answer is in terms of what the host knows at the call, which compares it with the output's shape. Whatever is not
understood proves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kbuild.compiler.analysis.integers import axis_of, either_way, is_number, is_wide, uncast
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import tensor_path
from kbuild.compiler.analysis.pointers import stored_element
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.terms import Term, Uniforms, number
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop, loop_exits
from kbuild.compiler.ir.nodes import FALSE, Constant, Function, Op, OpKind, Region, Value
from kbuild.compiler.ir.types import BOOL, INT64

MAX_EXTENT = 2**31 - 1  # up to here a subscript is the same number in every type that is followed

_MAX_PLACES = 256
_MAX_DEPTH = 16  # of a condition


class Cover(NamedTuple):
    """If the conditions hold, every element is written whose each subscript is below all of that dimension's limits."""

    path: tuple[int, ...]  # as in `TensorAccess`
    limits: tuple[tuple[Term, ...], ...]
    conditions: tuple[Term, ...]


class _Counter(NamedTuple):
    """An integer that takes every value from zero up to its span, over the threads and the passes of loops."""

    sources: frozenset[object]  # launch indices and loops; counters that share none vary independently
    span: Term | None  # None for a loop's, whose end is among its guards
    conditions: tuple[Term, ...] = ()


class _Guard(NamedTuple):
    """`counter < term`; or, with no counter, that `term` is true."""

    counter: _Counter | None
    term: Term


class _Place(NamedTuple):
    path: tuple[int, ...]
    subscripts: tuple[_Counter | int, ...]


# The stores that a thread is sure to make from some point on, each provided that its guards hold.
_Stores = dict[_Place, tuple[_Guard, ...]]


def find_covers(kernel: Function) -> tuple[Cover, ...]:
    """From the stores in its own body."""
    groups: dict[object, _Stores] = {}
    for place, guards in _Walk(kernel).stores(kernel.body.ops, {}).items():
        pattern = tuple(None if isinstance(each, int) else each for each in place.subscripts)
        groups.setdefault((place.path, pattern), {})[place] = guards
    return tuple(cover for group in groups.values() if (cover := _cover(group)))


def _cover(group: _Stores) -> Cover | None:
    """From stores that differ only in constant subscripts."""
    columns = list(zip(*(place.subscripts for place in group), strict=True))
    counts = {at: max(column) + 1 for at, column in enumerate(columns) if isinstance(column[0], int)}
    if math.prod(counts.values()) != len(group):
        return None
    guards = _distinct(guard for each in group.values() for guard in each)
    used = [column[0] for at, column in enumerate(columns) if at not in counts]
    # One that is guarded but is no subscript can be zero.
    idle = _distinct(guard.counter for guard in guards if guard.counter and guard.counter not in used)
    counters = [*used, *idle]
    if len({source for each in counters for source in each.sources}) < sum(len(each.sources) for each in counters):
        return None

    def limits(counter: _Counter) -> tuple[Term, ...]:
        return tuple(filter(None, [counter.span, *(guard.term for guard in guards if guard.counter == counter)]))

    conditions = [guard.term for guard in guards if guard.counter is None]
    conditions += [condition for counter in counters for condition in counter.conditions]
    conditions += [_at_most(number(1), limit) for counter in idle for limit in limits(counter)]
    extents = ((number(counts[at]),) if at in counts else limits(column[0]) for at, column in enumerate(columns))
    return Cover(next(iter(group)).path, tuple(extents), _distinct(conditions))


class _Walk:
    def __init__(self, kernel: Function) -> None:
        self.uniforms = Uniforms(kernel)
        self.kernel = kernel
        self.loop_counters: dict[Value, _Counter] = {}
        self.returns = OpSearch(lambda op: op.kind is ops.RETURN)

    def stores(self, body: Sequence[Op], afterwards: _Stores) -> _Stores:
        found = afterwards
        for op in reversed(body):
            if op.kind.terminates:
                found = afterwards if op.kind is ops.YIELD else {}
            elif op.kind is ops.STORE:
                if (place := self.place(op)) and len(found) < _MAX_PLACES:
                    found = {**found, place: ()}
            elif is_loop(op):
                found = _either(self.in_loop(op), {} if self.returns(op) else found)
            elif op.regions:
                found = self.in_branch(op, found)
        return found

    def in_branch(self, op: Op, afterwards: _Stores) -> _Stores:
        taken, other = (self.stores(arm.ops, afterwards) for arm in op.regions)
        if taken is other:
            return taken
        found = {place: _distinct((*guards, *other[place])) for place, guards in taken.items() if place in other}
        for stores, truth in ((taken, True), (other, False)) if op.kind is ops.IF else ():
            if stores and (guards := self.guards(op.operands[0], truth)) is not None:
                found = _either(found, _guarded(stores, guards))
        return found

    def in_loop(self, loop: Op) -> _Stores:
        (body,) = loop.regions
        if self.returns(loop):
            return {}
        exits = list(loop_exits(body))
        breaks = [end for end in exits if end.kind is ops.BREAK]
        if loop.kind is ops.FOR:
            start, stop, step = loop.operands[:3]
            counter, end = self.count(loop, countdown(loop) or body.arguments[0], start, step), self.uniforms.of(stop)
            if breaks or counter is None or end is None:
                return {}
            return _guarded(self.stores(body.ops, {}), (_Guard(counter, _widened(end)),))
        test = next((op for op in body.ops if op.kind is ops.IF and op.regions[0].ops == breaks), None)
        for index, carried in enumerate(body.arguments):
            steps = {_step(end.operands[index], carried) for end in exits if end.kind is ops.CONTINUE}
            if test and len(steps) == 1 and (stride := steps.pop()):
                counter = self.count(loop, carried, loop.operands[index], stride)
                guards = self.guards(test.operands[0], False)
                # Every earlier pass must get past the test too, so that may look at nothing else that varies.
                if counter and guards and {guard.counter for guard in guards} - {None} == {counter}:
                    return _guarded(self.stores(body.ops, {}), guards)
                self.loop_counters.pop(carried, None)
        return {}

    def count(self, loop: Op, value: Value, start: Value, step: Value) -> _Counter | None:
        """A loop leaves no gap if its starts, over all threads, fill a whole step."""
        first = _Counter(frozenset(), number(1)) if is_number(start, 0) else self.counter(start)
        stride = self.uniforms.of(step)
        if first is None or first.span is None or stride is None or not is_wide(value):
            return None
        fits = _at_most(number(1), _widened(stride)), _at_most(_widened(stride), first.span)
        self.loop_counters[value] = _Counter(first.sources | {loop}, None, (*first.conditions, *fits))
        return self.loop_counters[value]

    def place(self, store: Op) -> _Place | None:
        element = stored_element(store)
        path = tensor_path(self.kernel, element.operands[0]) if element else None
        if element is None or path is None:
            return None
        subscripts: list[_Counter | int] = []
        for subscript in element.operands[1:]:
            known = int(subscript.number) if isinstance(subscript, Constant) else self.counter(subscript)
            if known is None or (isinstance(known, int) and known < 0):
                return None
            subscripts.append(known)
        return _Place(path, tuple(subscripts))

    def counter(self, value: Value) -> _Counter | None:
        value = uncast(value)
        op = value.op
        if op is None or value in self.loop_counters:
            return self.loop_counters.get(value)
        if op.kind is ops.THREAD_INDEX or op.kind is ops.BLOCK_INDEX:
            size = ops.BLOCK_SIZE if op.kind is ops.THREAD_INDEX else ops.GRID_SIZE
            return _Counter(frozenset([(op.kind, op.attribute)]), _launch_size(size, op.attribute))
        for scaled, thread in either_way(value, ops.ADD):
            for block, factor in either_way(scaled, ops.MUL):
                across, within = axis_of(block, ops.BLOCK_INDEX), axis_of(thread, ops.THREAD_INDEX)
                if across is not None and within is not None and (width := self.uniforms.of(factor)):
                    return _Counter(
                        frozenset([(ops.BLOCK_INDEX, across), (ops.THREAD_INDEX, within)]),
                        Term(ops.MUL.name, INT64, (_launch_size(ops.GRID_SIZE, across), _widened(width))),
                        (
                            _at_most(number(1), _widened(width)),
                            _at_most(_widened(width), _launch_size(ops.BLOCK_SIZE, within)),
                        ),
                    )
        return None

    def guards(self, condition: Value, truth: bool, depth: int = 0) -> tuple[_Guard, ...] | None:
        """What is enough for `condition` to be `truth`; None if nothing is known to be."""
        if isinstance(condition, Constant):
            return () if bool(condition.number) is truth else None
        if term := self.uniforms.of(condition):
            return (_Guard(None, term if truth else Term(ops.NOT.name, BOOL, (term,))),)
        op = condition.op
        if op is None or depth > _MAX_DEPTH:
            return None

        def all_of(*parts: tuple[Value, bool]) -> tuple[_Guard, ...] | None:
            found: list[_Guard] = []
            for part in parts:
                if (guards := self.guards(*part, depth + 1)) is None:
                    return None
                found += guards
            return _distinct(found)

        if op.kind is ops.NOT:
            return all_of((op.operands[0], not truth))
        if op.kind is ops.NE and op.operands[1] is FALSE:
            return all_of((op.operands[0], truth))
        if op.kind is (ops.AND if truth else ops.OR):
            return all_of(*((operand, truth) for operand in op.operands))
        if sides := _sides(condition):
            # `a && b` and `a || b` have one side that is constant, and the wanted answer comes by the other.
            way = not isinstance(sides[0], Constant)
            return all_of((op.operands[0], way), (sides[not way], truth))
        return self.comparison(op, truth)

    def comparison(self, op: Op, truth: bool) -> tuple[_Guard, ...] | None:
        kind = op.kind if truth else _OPPOSITES.get(op.kind)
        if kind not in _MIRRORS:
            return None
        for relation, (left, right) in ((kind, op.operands), (_MIRRORS[kind], op.operands[::-1])):
            counter, term = self.counter(left), self.uniforms.of(right)
            is_zero = is_number(right, 0)
            if counter is None or term is None:
                continue
            if relation is ops.LT:
                return (_Guard(counter, _widened(term)),)
            if relation is ops.LE or (relation is ops.EQ and is_zero):
                return (_Guard(counter, Term(ops.ADD.name, INT64, (_widened(term), number(1)))),)
            if relation is ops.GE and is_zero:
                return ()
        return None


_OPPOSITES = {ops.LT: ops.GE, ops.GE: ops.LT, ops.LE: ops.GT, ops.GT: ops.LE, ops.NE: ops.EQ}
_MIRRORS = {ops.LT: ops.GT, ops.GT: ops.LT, ops.LE: ops.GE, ops.GE: ops.LE, ops.EQ: ops.EQ}


def countdown(loop: Op) -> Value | None:
    """`stop - 1 - counter`, as derivatives have it. From zero in steps of one, it takes the counter's values."""
    affines, (body,) = Affines(), loop.regions
    start, stop, step = map(affines.of, loop.operands[:3])
    if (start, step) != (Affine((), 0), Affine((), 1)):
        return None
    mirrored = affines.sum((stop, 1), (affines.of(body.arguments[0]), -1), (step, -1))
    return next((result for op in body.ops for result in op.results if affines.of(result) == mirrored), None)


def _distinct(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


def _guarded(stores: _Stores, guards: tuple[_Guard, ...]) -> _Stores:
    return {place: _distinct((*guards, *own)) for place, own in stores.items()}


def _either(one: _Stores, other: _Stores) -> _Stores:
    """Both are true, so of two answers for one place the one with fewer guards is kept."""
    if not one or not other:
        return one or other
    found = dict(one)
    for place, guards in other.items():
        if len(guards) < len(found[place]) if place in found else len(found) < _MAX_PLACES:
            found[place] = guards
    return found


def _step(following: Value, carried: Value) -> Value | None:
    return next((step for base, step in either_way(uncast(following), ops.ADD) if base is carried), None)


def _sides(choice: Value) -> Sequence[Value]:
    """What it is if its op's condition holds, and if not."""
    assert choice.op
    if choice.op.kind is ops.SELECT:
        return choice.op.operands[1:]
    if choice.op.kind is not ops.IF or not all(map(_yields, choice.op.regions)):
        return ()
    return [arm.ops[-1].operands[choice.op.results.index(choice)] for arm in choice.op.regions]


def _yields(arm: Region) -> bool:
    return arm.ops[-1].kind is ops.YIELD


def _widened(term: Term) -> Term:
    return term if term.type is INT64 else Term(ops.CAST.name, INT64, (term,), INT64)


def _launch_size(kind: OpKind, axis: int) -> Term:
    return _widened(Term(kind.name, kind.rule((), axis)[0], attribute=axis))


def _at_most(left: Term, right: Term) -> Term:
    return Term(ops.LE.name, BOOL, (left, right))
