"""Which ops print as statements, which inside the expressions that use them, and which not at all."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Constant, Effect, Function, Op, Region, Value, is_aggregate
from kbuild.compiler.targets.cfamily.declarations import is_large

MAX_NESTING = 10


class _Uses(NamedTuple):
    """The places where a value's expression would be evaluated, were it folded. Each field is the worst of them."""

    times: int
    epoch: int  # how many writes come before
    loops: int
    regions: int
    nesting: int = 0


class Placement:
    def __init__(self, function: Function, effects: Effects) -> None:
        self.folded: set[Op] = set()
        self.unused: set[Op] = set()
        self._effects = effects
        self._uses: dict[Value, _Uses] = {}
        self._assigned: set[Value] = set()
        self._epoch = 0
        self._order: list[tuple[Op, bool, _Uses]] = []
        self._number(function.body, 0, 0)
        for op, ordered, here in reversed(self._order):
            self._place(op, ordered, here)

    def is_used(self, value: Value) -> bool:
        return value in self._uses

    def is_statement(self, op: Op) -> bool:
        return op not in self.folded and op not in self.unused

    def _number(self, region: Region, loops: int, regions: int) -> None:
        here = _Uses(1, self._epoch, loops, regions)
        for op in region.ops:
            ordered = not op.kind.is_pure and self._effects.is_observable(op)
            here = here if here.epoch == self._epoch else _Uses(1, self._epoch, loops, regions)
            self._order.append((op, ordered, here))
            if ordered and (is_loop(op) or not op.regions):  # a loop's last write comes before its next read
                self._epoch += 1
            for inner in op.regions:
                self._number(inner, loops + 1 if is_loop(op) else loops, regions + 1)

    def _place(self, op: Op, ordered: bool, here: _Uses) -> None:
        if len(op.results) == 1 and not op.regions and not ordered:
            uses = self._uses.get(op.results[0])
            if uses is None:
                self.unused.add(op)
                return
            # A value that is only assigned to a variable has that variable to name it.
            named = op.results[0].name is not None and op.results[0] not in self._assigned
            reads = not op.kind.is_pure and Effect.READS in self._effects.of(op)
            # The optimiser starts its own reads ahead of a branch on purpose, so that several are in flight.
            stays = uses.epoch != here.epoch or (uses.regions > here.regions and op.kind is not ops.LOAD)
            if not (reads and stays) and _may_fold(op, here, uses, named):
                self.folded.add(op)
                within = _Uses(uses.times, uses.epoch, uses.loops, uses.regions, uses.nesting + 1)
                for operand in op.operands:
                    self._use(operand, within)
                return
        if op.kind in (ops.YIELD, ops.CONTINUE, ops.BREAK):
            self._assigned.update(op.operands)
        for index, operand in enumerate(op.operands):
            if op.kind is ops.FOR and index in (1, 2):  # evaluated on every iteration
                self._use(operand, _Uses(1, here.epoch + 1, here.loops + 1, here.regions))
            elif ordered and not op.regions and op.kind is not ops.STORE and is_large(operand.type):
                self._use(operand, here._replace(epoch=here.epoch + 1))  # passed by reference, so read during the op
            else:
                self._use(operand, here)

    def _use(self, value: Value, new: _Uses) -> None:
        if value.op is None:  # it has no expression to place
            return
        old = self._uses.get(value)
        self._uses[value] = _Uses(old.times + new.times, *map(max, old[1:], new[1:])) if old else new


def _may_fold(op: Op, here: _Uses, uses: _Uses, named: bool) -> bool:
    if op.kind is ops.VARIABLE:
        return False
    if _only_names_a_place(op):
        return True
    return not named and uses.times == 1 and uses.loops == here.loops and uses.nesting < MAX_NESTING


def _only_names_a_place(op: Op) -> bool:
    """Whether repeating its expression costs nothing, or less than the copy that a variable would be."""
    result = op.results[0]
    if op.kind is ops.EXTRACT:
        return is_aggregate(result.type) or (result.name is None and isinstance(op.operands[1], Constant))
    if op.kind is ops.LOAD:
        return is_large(result.type)
    return op.kind is ops.MEMBER or op.kind is ops.SHARED or (op.kind in ops.LAUNCH and result.name is None)
