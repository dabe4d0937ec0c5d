"""Runs several neighbours along x in the slots of one thread, in a block that is that much narrower.

    for (%j = thread_index; %j < %n; %j += block_size) { %t[%j] }
    ->  for %k in thread_index .. %n / 4 by block_size { %t[4 * %k + slot] },   if the host finds %n % 4 == 0

Quotients, guards and loops that neighbours agree on then show it by having no `slot`, so that jamming.py can run them
once, along with the barriers and wave operations in them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.indices.affine import WORDS, Affine, materialise
from kbuild.compiler.indices.digits import division_of
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.loops import LoopRange, count_of, range_of
from kbuild.compiler.indices.terms import FALSE, ONE, TRUE, ZERO, Term
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, OpKind, Region, Value
from kbuild.compiler.ir.types import INT64, UINT, UINT64
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.optimise.cuda.batches import Batch
from kbuild.compiler.passes.tidy import tidy

SLOT = OpKind("slot", rules.fixed([], UINT))


class Slotted(NamedTuple):
    kernel: Function
    condition: Term
    loops: list[LoopRange]  # of the old kernel, that the slots now run together


def in_slots(facts: Facts, count: int, batches: dict[Op, Batch]) -> Slotted:
    """`batches` has a mark for each loop whose iterations are dealt out among the threads."""
    splitter = Splitter(facts, count, batches)
    return Slotted(tidy(splitter.run()), splitter.condition, splitter.loops)


def step_by_slot(subscript: Affine) -> int:
    return sum(factor for atom, factor in subscript.terms if atom.op and atom.op.kind is SLOT)


class _Split(NamedTuple):
    """A value as `start + slots * slot`, where each of the sum's terms is a multiple of the number of slots."""

    start: Affine
    slots: int
    condition: Term


class Splitter(CanonicalSums):
    def __init__(self, facts: Facts, count: int, batches: dict[Op, Batch]) -> None:
        super().__init__(facts.function, {})
        self.facts, self.count, self.batches = facts, count, batches
        self.slot = self.builder.value(SLOT)
        self.groups: dict[Value, Value] = {}  # for an old value, that less the slot and divided by their number
        self.condition = TRUE
        self.loops: list[LoopRange] = []

    def _in_group(self, old: Value, group: Value) -> Value:
        self.groups[old] = group
        form = self.affines.sum((self.affines.of(group), self.count), (self.affines.of(self.slot), 1))
        return materialise(self.builder, form, old.type)

    def _split(self, old: Value, is_shifted: bool = False) -> _Split | None:
        """If it `is_shifted`, its constant need be no multiple."""
        form = self.facts.affines.of(old)
        if old.type not in WORDS or (form.constant % self.count and not is_shifted):
            return None
        parts, slots, condition = [(Affine((), form.constant), 1)], 0, TRUE
        for atom, factor in form.terms:
            if atom in self.groups:
                parts.append((self.affines.of(self.groups[atom]), factor * self.count))
                slots += factor
            elif factor % self.count == 0:
                parts.append((self.affines.of(self.get(atom)), factor))
            elif share := self._share(atom):
                parts.append((self.affines.of(share[0]), factor * self.count))
                condition &= share[1]
            else:
                return None
        return _Split(self.affines.sum(*parts), slots, condition) if condition != FALSE else None

    def _share(self, atom: Value) -> tuple[Value, Term] | None:
        """It divided by the number of slots, and the condition under which that leaves nothing."""
        builder, op = self.builder, atom.op
        if op and op.kind is ops.BLOCK_SIZE and op.attribute == 0:
            return builder.value(ops.BLOCK_SIZE, attribute=0), TRUE
        if term := self.facts.terms.of(atom):
            return builder.div(builder.cast(self.get(atom), UINT), self.count), term.is_multiple_of(self.count)
        if (loop := self.facts.loops.get(atom)) and loop.ascends:
            forms = [self.facts.affines.of(each) for each in (loop.start, loop.step)]
            if not any(each % self.count for form in forms for each in (form.constant, *dict(form.terms).values())):
                return builder.div(builder.cast(self.get(atom), UINT), self.count), TRUE
        for one, other in (op.operands, op.operands[::-1]) if op and op.kind is ops.MUL else ():
            if (split := self._split(one)) and not split.slots:
                return builder.mul(self._group(split), builder.cast(self.get(other), UINT)), split.condition
        return None

    def _start(self, split: _Split, like: Value) -> Value:
        self.condition &= split.condition
        return materialise(self.builder, split.start, like.type)

    def _group(self, split: _Split) -> Value:
        if len(split.start.terms) == 1 and split.start.terms[0][1] == self.count and not split.start.constant:
            return self.builder.cast(split.start.terms[0][0], UINT)
        return self.builder.div(materialise(self.builder, split.start), self.count)

    def _pair(self, slotted: Value, whole: Value) -> tuple[Value, Value] | None:
        """The first's value in slot zero, and the second, if that is a multiple of their number."""
        is_wide = slotted.type in (INT64, UINT64)
        if is_wide and not all(self.facts.ranges.of(each).fits(UINT) for each in (slotted, whole)):
            return None  # a split keeps only the low 32 bits
        one = self._split(slotted)
        other = self._split(whole) if one and one.slots == 1 else None
        return (self._start(one, slotted), self._start(other, whole)) if one and other and not other.slots else None

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.BLOCK_SIZE and op.attribute == 0:
            return (builder.mul(super().rewrite(op)[0], self.count),)
        if op.kind in (ops.THREAD_INDEX, ops.GLOBAL_INDEX) and op.attribute == 0:
            return (self._in_group(op.result, *super().rewrite(op)),)
        if op in self.batches and (loop := range_of(op)) and (results := self.loop(loop)) is not None:
            return results
        if op.kind in (ops.TENSOR_ELEMENT, ops.OFFSET) and len(op.operands) > 1:
            last = self._subscript(op.operands[-1])
            return builder.op(op.kind, *self.operands(op)[:-1], last, attribute=op.attribute)
        return (found,) if (found := self._quotient(op) or self._comparison(op)) else super().rewrite(op)

    def _subscript(self, old: Value) -> Value:
        """In a form that shows it to be aligned."""
        if old.op and old.op.kind is ops.CAST and old.type not in WORDS:
            return self.builder.cast(self._subscript(old.op.operands[0]), old.type)
        if not (split := self._split(old, is_shifted=True)) or not split.slots:
            return self.get(old)
        self.condition &= split.condition
        form = self.affines.sum((split.start, 1), (self.affines.of(self.slot), split.slots))
        return materialise(self.builder, form, old.type)

    def _quotient(self, op: Op) -> Value | None:
        division = division_of(self.facts, op)
        if not (division and self.facts.is_natural(division.dividend, op)):
            return None
        divisor = self.facts.terms.of(division.divisor)
        if not (divisor and (pair := self._pair(division.dividend, division.divisor))):
            return None
        self.condition &= ONE.at_most(divisor)
        if division.kind is ops.DIV:
            return self.builder.div(*pair)
        rest = self.builder.cast(self.builder.mod(*pair), UINT)
        return self._in_group(op.result, self.builder.div(rest, self.count))

    def _comparison(self, op: Op) -> Value | None:
        builder = self.builder
        if op.kind in (ops.LT, ops.GE) and (pair := self._pair(*op.operands)):
            return builder.value(op.kind, *pair)
        if op.kind in (ops.GT, ops.LE) and (pair := self._pair(*op.operands[::-1])):
            return builder.value(op.kind, *pair[::-1])
        if op.kind is ops.EQ and isinstance(op.operands[1], Constant) and (pair := self._pair(*op.operands)):
            return builder.and_(builder.eq(*pair), builder.eq(self.slot, 0))
        return None

    def loop(self, loop: LoopRange) -> tuple[Value, ...] | None:
        builder, facts, (old,) = self.builder, self.facts, loop.op.regions
        count, never_wraps, stop = count_of(loop.op), facts.never_wraps(loop), facts.terms.of(loop.stop)
        self.rewrite_all(count.invariant if count else ())
        splits = [split for each in (loop.start, loop.stop, loop.step) if (split := self._split(each))]
        exits = [each for each in loop_exits(old) if not (count and each in count.test.regions[0].ops)]
        if [each.slots for each in splits] != [1, 0, 0] or not (never_wraps and stop) or loop.slack:
            return None
        if exits != old.ops[-1:] or exits[0].kind is not ops.CONTINUE or not facts.is_natural(loop.start, loop.op):
            return None
        for condition in (never_wraps, ZERO.at_most(stop), *(each.condition for each in splits)):
            self.condition &= condition
        self.loops.append(loop)
        at = old.arguments.index(loop.counter)
        others, bounds = _without(old.arguments, at), list(map(self._group, splits))
        initial = _without(self.operands(loop.op), at) if count else self.operands(loop.op)[3:]
        with builder.inside(Region(Value(UINT, "group"), *(Value(each.type, each.name) for each in others))) as body:
            self.values.update(zip(others, body.arguments[1:], strict=True))
            self.values[loop.counter] = self._in_group(loop.counter, body.arguments[0])
            self.rewrite_all(op for op in old.ops[:-1] if not (count and op is count.test))
            passed = self.operands(old.ops[-1])
            builder.op(ops.CONTINUE, *(_without(passed, at) if count else passed))
        builder.span = loop.op.span
        results = builder.for_(body, *bounds, *initial, hints=ops.Loop(batch=self.batches[loop.op]))
        return tuple(results[source - (source > at)] for source in count.sources) if count else results


def _without(values: Sequence[Value], position: int) -> list[Value]:
    return [*values[:position], *values[position + 1 :]]
