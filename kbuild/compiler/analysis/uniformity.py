"""What each value of a kernel may differ by: between threads, between blocks, or over time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import IntFlag
from functools import reduce
from itertools import takewhile
from operator import or_
from typing import TypeVar

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, initial, is_loop
from kbuild.compiler.ir.nodes import Function, Op, OpKind, Region, Value, is_constant

_Key = TypeVar("_Key")


class Varies(IntFlag):
    NEVER = 0  # the same throughout the launch, and so computable at the kernel's start
    X = 1  # between threads of one block, along each axis
    Y = 2
    Z = 4
    BLOCK = 8
    TIME = 16  # in one thread; or it comes from memory or a branch
    SLOT = 32  # between the user's threads that one thread runs
    THREAD = X | Y | Z
    ALWAYS = THREAD | BLOCK | TIME | SLOT


_TIME, _ALWAYS = int(Varies.TIME), int(Varies.ALWAYS)  # Arithmetic on flags is slow.


def axis(number: int) -> Varies:
    return Varies(1 << number)


class Uniformity:
    """`is_uniform` tells whether a reading op gives the same to all threads that give it the same operands.

    `varying` has those of the function's parameters that may differ between threads, as a kernel's do not.
    `known` has the answer for some kinds of op, whatever their operands.
    """

    def __init__(
        self,
        function: Function,
        is_uniform: Callable[[Op], bool],
        varying: Iterable[Value] = (),
        known: Mapping[OpKind, Varies] | None = None,
    ) -> None:
        self._is_uniform = is_uniform
        self._known = {ops.BLOCK_INDEX: Varies.BLOCK, ops.BLOCK_REDUCE: Varies.BLOCK | Varies.TIME, **(known or {})}
        self._values = dict.fromkeys(varying, _ALWAYS)  # a variable's address stands for its contents
        self._reached: dict[Op, int] = {}
        self._paths: dict[Op, int] = {}
        self._returned = 0
        self._addresses: set[Value] = set()  # that lie in variables
        for op in function.body.walk():
            if op.kind is ops.VARIABLE or (op.kind in ops.ADDRESS_STEPS and self._takes_address(op)):
                self._addresses.add(op.result)
        self._sites = sites_in(function) if self._addresses else {}
        self._lives = _lives(self._sites)
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(function.body, 0, None, 0)

    def of(self, *values: Value) -> Varies:
        return Varies(self._of(values))

    def reached(self, op: Op) -> Varies:
        """What it depends on whether, and how often, the op runs."""
        return Varies(self._reached[op])

    def paths(self, op: Op) -> Varies:
        """What an `if`'s choice, or a loop's number of iterations and early exits, depend on."""
        return Varies(self._paths.get(op, 0))

    def _of(self, values: Iterable[Value]) -> int:
        varies, known = 0, self._values
        for value in values:
            if value in known:
                varies |= known[value]
        return varies

    def _raise(self, table: dict[_Key, int], key: _Key, varies: int) -> None:
        old = table.get(key, 0)
        if varies & ~old:
            table[key] = old | varies
            self._changed = True

    def _flow(self, sources: Iterable[Value], targets: Iterable[Value], extra: int) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._raise(self._values, target, self._values.get(source, 0) | extra | _TIME)

    def _visit(self, region: Region, reached: int, loop: Op | None, within_loop: int) -> None:
        """`within_loop` is the part of `reached` that comes from branches inside `loop`."""
        for op in region.ops:
            kind = op.kind
            self._reached[op] = reached | self._returned
            if kind.is_pure and op.operands and not self._takes_address(op):  # most are
                if varies := self._of(op.operands):
                    self._raise(self._values, op.results[0], varies)
                continue
            if kind is ops.IF:
                choice = self._paths[op] = self._of(op.operands)
                for arm in op.regions:
                    self._visit(arm, reached | choice, loop, within_loop | choice)
                    self._flow(arm.ops[-1].operands if arm.ops[-1].kind is ops.YIELD else (), op.results, choice)
            elif is_loop(op):
                self._visit_loop(op, reached)
            elif kind is ops.RETURN:
                self._changed |= bool(reached & ~self._returned)
                self._returned |= reached
            if op.regions:
                continue
            if kind.terminates:
                if loop and kind is not ops.YIELD:
                    self._visit_exit(op, loop, within_loop)
            elif kind is ops.STORE:
                if origin_of(op.operands[0]) is ops.VARIABLE:
                    variable = base_of(op.operands[0])
                    within = (self._paths.get(each, 0) for each in self._sites[op].around[len(self._lives[variable]) :])
                    self._raise(self._values, variable, reduce(or_, within, self._of(op.operands)))
            else:
                self._visit_simple(op)

    def _takes_address(self, op: Op) -> bool:
        return not self._addresses.isdisjoint(op.operands)

    def _visit_simple(self, op: Op) -> None:
        kind, varies = op.kind, self._of(op.operands)
        if kind in (ops.THREAD_INDEX, ops.GLOBAL_INDEX):
            varies = axis(op.attribute) | (Varies.BLOCK if kind is ops.GLOBAL_INDEX else 0)
        elif kind in self._known:
            varies = self._known[kind]
        elif kind is ops.WHOLE_WARP:
            varies = varies & ~Varies.X | _TIME
        elif not kind.is_pure:
            own = kind is ops.VARIABLE or (kind is ops.LOAD and origin_of(op.operands[0]) is ops.VARIABLE)
            varies = varies | _TIME if own or self._is_uniform(op) else _ALWAYS
        for result in op.results:
            self._raise(self._values, result, int(varies))
        if kind not in (ops.LOAD, ops.MEMBER, ops.OFFSET):
            for address in self._addresses.intersection(op.operands):  # it goes where we cannot follow
                self._raise(self._values, base_of(address), _ALWAYS)

    def _visit_loop(self, op: Op, reached: int) -> None:
        (body,) = op.regions
        counted = op.kind is ops.FOR
        if counted:
            self._raise(self._paths, op, self._of(op.operands[:3]))
            self._raise(self._values, body.arguments[0], self._of(op.operands[:3:2]) | _TIME)
        self._flow(initial(op), carried(op), 0)
        paths = self._paths.get(op, 0)
        self._visit(body, reached | paths | _TIME, op, 0)
        if counted:
            self._flow(body.arguments[1:], op.results, paths)

    def _visit_exit(self, op: Op, loop: Op, within_loop: int) -> None:
        self._raise(self._paths, loop, within_loop)
        if op.kind is ops.CONTINUE:
            self._flow(op.operands, carried(loop), within_loop)
        elif op.kind is ops.BREAK:
            self._flow(op.operands, loop.results, self._paths.get(loop, 0))


def among_threads(function: Function, is_called: bool = False) -> Uniformity:
    """What may differ between the threads of a block. If the function `is_called`, its arguments may."""

    def tells_threads_apart(op: Op) -> bool:
        meets = op.kind.cooperates or op.kind in (*ops.ATOMICS, ops.DIFF_ADD, ops.TEXT)
        return op.kind is ops.THREAD_INDEX or (meets and bool(op.results))

    personal = OpSearch(tells_threads_apart)
    return Uniformity(function, lambda op: not personal(op), function.parameters if is_called else ())


def divergent_ops(function: Function, is_called: bool = False) -> set[Op]:
    """The branches and loops that a block's threads may take differently."""
    threads = among_threads(function, is_called)
    return {op for op in function.body.walk() if threads.paths(op) & Varies.THREAD}


def inputs_of(values: Iterable[Value], stop: OpKind | None = None) -> set[Value]:
    """What pure ops compute the values from: arguments, launch indices, and the results of other ops or of `stop`."""
    pending, found = list(values), set[Value]()
    seen = set(pending)
    for value in pending:
        op = value.op
        if op and op.kind.is_pure and op.kind is not stop and op.kind not in ops.LAUNCH_INDICES:
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
        elif not is_constant(value):
            found.add(value)
    return found


def is_fixed_in(function: Function, value: Value) -> bool:
    """Whether the value follows from the function's parameters alone."""
    return inputs_of([value]).issubset(function.parameters)


def _lives(sites: dict[Op, Site]) -> dict[Value, tuple[Region, ...]]:
    """For each variable, the regions around all of its uses: threads that do not enter them never see it."""
    found: dict[Value, tuple[Region, ...]] = {}
    for op, site in sites.items():
        for variable in map(base_of, op.operands):
            if variable.op and variable.op.kind is ops.VARIABLE:
                # It may carry a value from one iteration of a loop to the next.
                depths = range(len(sites[variable.op].around), len(site.around))
                own = site.regions[1:][: next((at for at in depths if site.around[at].kind is not ops.IF), None)]
                pairs = zip(found.get(variable, own), own, strict=False)
                found[variable] = tuple(one for one, _ in takewhile(lambda pair: pair[0] is pair[1], pairs))
    return found
