"""The sums, products and extremes that a loop carries, which let its iterations run in any grouping."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import (
    alternatives,
    carried,
    exits_by,
    handovers,
    origins_through_branches,
    steering_operands,
)
from kbuild.compiler.ir.nodes import Op, OpKind, Value, zero
from kbuild.compiler.ir.types import BOOL, INT, INT64, Scalar

# For each op that can take a running value further: its combiner, and the positions in which that value may stand.
_STEPS = {kind: (kind, [[0], [1]]) for kind in (ops.ADD, ops.MUL, ops.MIN, ops.MAX)}
_STEPS |= {ops.SUB: (ops.ADD, [[0]]), ops.FMA: (ops.ADD, [[2]])}
_STEPS_OF_FLAGS = {ops.OR: (ops.MAX, [[0], [1]]), ops.AND: (ops.MIN, [[0], [1]])}


class FirstPlace(NamedTuple):
    """Stands for the combiner of an `argmax`: the counter's value where another carried value first had its extreme."""

    extreme: Value
    choice: Op  # the `select` that takes it further


def reductions_of(loop: Op) -> dict[Value, OpKind | FirstPlace] | None:
    """The combiner of each carried value that changes; None if the loop carries anything else."""
    return _Flows(loop).reductions()


def extremes_of(loop: Op) -> dict[Value, dict[Op, Value]]:
    """The carried values that only `max`, or only `min`, takes further. Each has those ops, and their terms."""
    flows, found = _Flows(loop), {}
    for value in carried(loop):
        is_extreme = value.type is not BOOL and flows.combiner(value, set()) in (ops.MIN, ops.MAX)
        if is_extreme and (reach := flows.reach(value, set())):
            chain, tests = reach
            steps = [op for op in loop.regions[0].walk() if op.kind in (ops.MIN, ops.MAX) and op.result in chain]
            if not tests:
                found[value] = {op: op.operands[op.operands[0] in chain] for op in steps}
    return found


def possible_reductions(loop: Op) -> list[Value]:
    """The carried values that nothing but pure ops see until the loop ends; none if it has only reductions already."""
    flows = _Flows(loop)
    if flows.reductions() is not None:
        return []
    return [each for each in carried(loop) if flows.reach(each, set())]


class _Flows:
    def __init__(self, loop: Op) -> None:
        self.loop = loop
        self.users: defaultdict[Value, list[Op]] = defaultdict(list)
        self.sources: defaultdict[Value, list[Value]] = defaultdict(list)  # a carried value's first is its initial one
        self.targets: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in loop.walk():
            for source, target in handovers(op) if op.regions else ():
                self.sources[target].append(source)
                self.targets[source].append(target)
            for operand in steering_operands(op) if op.regions or op.kind.terminates else op.operands:
                self.users[operand].append(op)

    def reductions(self) -> dict[Value, OpKind | FirstPlace] | None:
        changing = [each for each in carried(self.loop) if set(self.sources[each][1:]) != {each}]
        remainders = {each: difference for each in changing if (difference := self.compensation(each))}
        places = {each: place for each in changing if (place := self.first_place(each))}
        ignored = {*remainders.values(), *(place.choice for place in places.values())}
        found: dict[Value, OpKind | FirstPlace] = dict(places)
        for value in changing:
            if value not in remainders and value not in places:
                if not (combiner := self.combiner(value, ignored)):
                    return None
                found[value] = combiner
        is_summed = all(found.get(difference.operands[0]) is ops.ADD for difference in remainders.values())
        return found if is_summed else None

    def compensation(self, value: Value) -> Op | None:
        """If the value is what Kahan's sum has lost, as `long_sums.py` writes it: the op `before - total`.

        Each lane may then keep its own.
        """
        first, *passed_on = self.sources[value]
        following, *others = origins_through_branches(passed_on) - {value} or {first}
        choice = following.made_by(ops.SELECT)
        lost = choice and choice.operands[1].made_by(ops.ADD)
        if others or first is not zero(value.type) or not lost:
            return None
        difference, term = lost.operands[0].made_by(ops.SUB), lost.operands[1]
        if not difference or self.users[value] != [term.made_by(ops.ADD)]:
            return None
        before, total = difference.operands
        addition = total.made_by(ops.ADD)
        return difference if addition and addition.operands == (before, term) else None

    def first_place(self, value: Value) -> FirstPlace | None:
        """If it is `at` in `if (x > top) { top = x; at = j; }`, and the loop does nothing else to either."""
        for choice in self.users[value] if self.loop.kind is ops.FOR else ():
            test = choice.operands[0].op if choice.kind is ops.SELECT and choice.operands[2] is value else None
            if test and test.kind in (ops.LT, ops.GT) and self._rises_with_counter(choice.operands[1]):
                for step in self.users[test.result]:
                    is_step = step.kind is ops.SELECT and set(step.operands[1:]) == set(test.operands)
                    if is_step and step.operands[2] in carried(self.loop) and self._move_together(choice, step):
                        return FirstPlace(step.operands[2], choice)
        return None

    def _move_together(self, choice: Op, step: Op) -> bool:
        """Whether each iteration applies both `select`s or neither, and nothing else sees the first one's values."""
        place, extreme = choice.operands[2], step.operands[2]
        passed = [dict(zip(carried(self.loop), end.operands, strict=True)) for end in exits_by(self.loop, ops.CONTINUE)]
        pairs = list(dict.fromkeys((each[place], each[extreme]) for each in passed))
        for one, other in pairs:
            if (one, other) in ((place, extreme), (choice.result, step.result)):
                continue
            makers = [each.op for each in (one, other) if each.op and each.op.kind in (ops.IF, ops.SELECT)]
            if len(makers) < 2 or makers[0].operands[0] is not makers[1].operands[0] or choice in makers:
                return False
            ways = [list(alternatives(each)) for each in (one, other)]
            if len(ways[0]) != 2 or len(ways[1]) != 2:
                return False
            pairs += [pair for pair in zip(*ways, strict=True) if pair not in pairs]
        chain = {place, choice.result, *(one for one, _ in pairs)}
        users = [op for each in chain for op in self.users[each]]
        targets = {target for each in chain for target in self.targets[each]} - {*self.loop.results}
        return targets <= chain and all(op.kind is ops.SELECT and op.result in chain for op in users)

    def _rises_with_counter(self, value: Value) -> bool:
        """A shared loop's counter fits an `int`, but may start below zero."""
        while (cast := value.made_by(ops.CAST)) and value.type in (INT, INT64):
            value = cast.operands[0]
        return value is self.loop.regions[0].arguments[0]

    def reach(self, start: Value, ignored: set[Op]) -> tuple[set[Value], set[Op]] | None:
        """The values that it flows into, and their comparisons; None if anything but a pure op sees one."""
        chain, pending, tests = {start}, [start], set[Op]()
        for value in pending:
            users = [op for op in self.users[value] if op not in ignored]
            tests.update(op for op in users if op.kind in ops.ORDERINGS)
            if any(op.regions or not op.kind.is_pure for op in users):
                return None
            reached = {*(op.result for op in users if op not in tests), *self.targets[value]} - {*self.loop.results}
            pending += reached - chain
            chain |= reached
        return chain, tests

    def combiner(self, start: Value, ignored: set[Op]) -> OpKind | None:
        """The one combiner that takes it to the next iteration, if nothing else in the loop sees it on the way."""
        if not isinstance(start.type, Scalar) or not (reach := self.reach(start, ignored)):
            return None
        chain, tests = reach
        combiners: set[OpKind | None] = set()
        for value in chain:
            if self.sources.get(value):
                combiners.update([] if chain.issuperset(self.sources[value][value is start :]) else [None])
            else:
                assert value.op
                combiners.update(self._step(value.op, chain))
        is_alone = len(chain.intersection(carried(self.loop))) == 1
        only_choose = all(self._only_chooses(test, chain, ignored) for test in tests)
        return combiners.pop() if len(combiners) == 1 and is_alone and only_choose else None

    def _only_chooses(self, test: Op, chain: set[Value], ignored: set[Op]) -> bool:
        """Whether a comparison with the running value decides nothing but the next one."""
        users = [op for op in self.users[test.result] if op not in ignored]
        return not self.targets[test.result] and all(op.kind is ops.SELECT and op.result in chain for op in users)

    def _step(self, op: Op, chain: set[Value]) -> list[OpKind | None]:
        """The combiner that the op applies, if it applies one; None among them if it does something else."""
        positions = [at for at, each in enumerate(op.operands) if each in chain]
        if op.kind is not ops.SELECT:
            combiner, allowed = (_STEPS_OF_FLAGS if op.result.type is BOOL else _STEPS).get(op.kind, (None, []))
            return [combiner if positions in allowed else None]
        test, chosen = op.operands[0].op, op.operands[1:]
        if not (test and chain.intersection(test.operands)):
            return [] if positions == [1, 2] else [None]
        if len(positions) != 1 or set(test.operands) != set(chosen) or test.kind not in ops.ORDERINGS:
            return [None]
        # A NaN must leave the running value as it is, as it does in `max`.
        takes_greater = (test.operands == chosen) == (test.kind in (ops.GT, ops.GE))
        return [(ops.MAX if takes_greater else ops.MIN) if positions == [2] else None]
