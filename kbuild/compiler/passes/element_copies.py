"""Makes an update of a tensor's element work on a copy, so that each scalar has one load and one store.

call @bump %y[%k], %v      ->      %copy = variable (load %y[%k]);  call @bump %copy, %v;  store %y[%k], load %copy
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from kbuild.compiler.analysis.element_updates import ElementUpdate, split_members
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value, is_aggregate, is_constant, pointee
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Derivative, Pointer, Type
from kbuild.compiler.passes.counted_loops import FindCountedLoops
from kbuild.compiler.passes.exits import remove_returns
from kbuild.compiler.passes.tidy import tidied
from kbuild.compiler.passes.unroll import Unroll

_Path = tuple[int, ...]


class Copied(NamedTuple):
    """The attribute that pairs the load and the store of one scalar."""

    update: ElementUpdate
    path: _Path


class CopyElements(Rewriter):
    """Of the updates' calls that take addresses, it inlines those that `inlines` accepts."""

    def __init__(
        self,
        function: Function,
        callees: dict[Function, Function],
        updates: Sequence[ElementUpdate],
        inlines: Callable[[Function], bool] = lambda callee: False,
    ) -> None:
        super().__init__(function, callees)
        self.inlines = inlines
        self.starting: defaultdict[Op, list[ElementUpdate]] = defaultdict(list)
        self.ending: defaultdict[Op, list[ElementUpdate]] = defaultdict(list)
        self.owners: defaultdict[Op, list[ElementUpdate]] = defaultdict(list)  # of each access
        self.copies: dict[ElementUpdate, Value] = {}  # of the updates that have started and not ended
        # An update that lies within another of the same element is a part of that one.
        for update in sorted(updates, key=lambda each: -len(each.accesses)):
            if update.is_call or not any(each in self.owners for each in update.accesses):
                self.starting[update.run[0]].append(update)
                self.ending[update.run[-1]].append(update)
                for access in update.accesses:
                    self.owners[access].append(update)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        for update in self.starting.get(op, ()):
            self._copy_in(update)
        results = self._on_copies(op)
        for update in self.ending.get(op, ()):
            self._copy_out(update)
        return results

    def _on_copies(self, op: Op) -> tuple[Value, ...]:
        builder, operands, owners = self.builder, self.operands(op), self.owners.get(op, [])
        if op.kind is ops.CALL and self.copies:
            copies = {update.place[0]: self.copies[update] for update in owners}
            return self._call(op.attribute, [copies.get(each) or self.get(each) for each in op.operands])
        if not owners:
            return super().rewrite(op)
        indices = [] if owners[0].is_in_diff_view else split_members(op.operands[0])[1]
        address = reduce(builder.member, indices, self.copies[owners[0]])
        return builder.op(ops.LOAD, address) if op.results else builder.op(ops.STORE, address, operands[1])

    def _call(self, callee: Function, arguments: list[Value]) -> tuple[Value, ...]:
        if not (any(isinstance(each.type, Pointer) for each in arguments) and self.inlines(callee)):
            return self.builder.call(self.callees.get(callee, callee), *arguments)
        described, body = calculus.calculus_of(callee), _straightened(callee).body
        self.values.update(zip(body.arguments, map(self._passed, arguments, described.parameters), strict=True))
        self.rewrite_all(body.ops[:-1])
        return tuple(self._passed(each, described.result) for each in self.operands(body.ops[-1]))

    def _passed(self, value: Value, fate: Derivative) -> Value:
        is_detached = fate is Derivative.DROPPED and not isinstance(value.type, Pointer)
        return self.builder.value(ops.DETACH, value) if is_detached else value

    def _copy_in(self, update: ElementUpdate) -> None:
        builder, span, place = self.builder, self.builder.span, [*map(self.get, update.place)]
        builder.span = update.span if update.is_call else update.accesses[0].span
        if update.is_in_diff_view:
            old = builder.value(ops.DIFF_LOAD, *place, attribute=Copied(update, ()))
            self.copies[update] = builder.variable(old.type, None, old)
        else:
            copy = self.copies[update] = builder.variable(pointee(place[0]))
            for path in _scalar_paths(pointee(copy)):
                old = builder.value(ops.LOAD, reduce(builder.member, path, place[0]), attribute=Copied(update, path))
                builder.store(reduce(builder.member, path, copy), old)
        builder.span = span

    def _copy_out(self, update: ElementUpdate) -> None:
        builder, copy, (first, *subscripts) = self.builder, self.copies.pop(update), map(self.get, update.place)
        builder.span = update.span
        for path in _scalar_paths(pointee(copy)):
            new, mark = builder.load(reduce(builder.member, path, copy)), Copied(update, path)
            if update.is_in_diff_view:
                builder.op(ops.DIFF_STORE, first, new, *subscripts, attribute=mark)
            else:
                builder.op(ops.STORE, reduce(builder.member, path, first), new, attribute=mark)


def _straightened(callee: Function) -> Function:
    """With one return, and its short loops unrolled, so that a loop over a vector's components names each."""
    callee = remove_returns(callee)
    if not any(op.kind is ops.MEMBER and not is_constant(op.operands[1]) for op in callee.body.walk()):
        return callee
    return Unroll(FindCountedLoops(tidied(callee), {}).run(), {}).run()


def _scalar_paths(type: Type) -> Iterator[_Path]:
    if not is_aggregate(type):
        yield ()
        return
    for index, member in enumerate(types.member_types(type)):
        yield from ((index, *path) for path in _scalar_paths(member))
