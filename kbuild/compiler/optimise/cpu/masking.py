"""Control flow for a group of threads. What is left of it is the same for all lanes, and a mask says which are on.

    if %c { A } else { B }      ->      if any(%on & %c) { A under %on & %c };  if any(%on & ~%c) { B under ... }

A lane that leaves early is turned off until its path joins the others. Whatever uses a uniform address runs only while
some lane is on, since that address may be out of range otherwise.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, zero
from kbuild.compiler.ir.types import BOOL, INT, UINT, UINT64, Scalar
from kbuild.compiler.optimise.cpu.lane_strides import LANE_ZERO
from kbuild.compiler.optimise.cpu.memory import Memory, stored_type
from kbuild.compiler.optimise.cpu.native import MASK, PURE, SYNC_POINT, Call, Wave, lanes, pure
from kbuild.compiler.optimise.cpu.values import Slot
from kbuild.compiler.optimise.row_loops import OVER_TEAM
from kbuild.compiler.optimise.scalar_accesses import is_access, place_of
from kbuild.compiler.passes.device_ops import CHECK_INDEX
from kbuild.compiler.passes.fission import cooperates, passed_values

_MAX_UNGUARDED = 12  # ops that cost less than a branch around them might


class _Join(NamedTuple):
    """Where a terminator goes."""

    slots: list[Slot]
    arrived: Value | None  # a variable for the lanes that have come, where those may be fewer than set out
    blends: bool  # lanes may come at different times


class _Joins(NamedTuple):
    yields: _Join | None = None
    continues: _Join | None = None
    breaks: _Join | None = None


class Masking:
    def __init__(self, kernel: Function, memory: Memory, width: Value) -> None:
        self.kernel = kernel
        self.memory = memory
        self.values, self.builder = memory.values, memory.builder
        self.strides, self.arithmetic = memory.strides, memory.arithmetic
        self.width = width
        self._returns = OpSearch(lambda op: op.kind is ops.RETURN)
        self._cooperates = OpSearch(cooperates)
        self._restarts: dict[Op, Value] = {}  # for a loop's opening test, the variable for the lanes that go on
        self._used = {operand for op in kernel.body.walk() for operand in passed_values(op)}

    def run(self) -> None:
        builder = self.builder
        left = builder.sub(self.width, builder.value(ops.THREAD_INDEX, attribute=0))
        self._region(self.kernel.body, pure(builder, "first_lanes", MASK, left), _Joins())
        builder.op(ops.RETURN)

    def _region(self, region: Region, mask: Value, joins: _Joins) -> None:
        builder = self.builder
        with ExitStack() as guards:
            for op in region.ops[:-1]:
                builder.span = op.span
                if not op.regions:
                    self._simple(op, mask)
                elif op in self._restarts:
                    self._restart(op, mask, joins)
                elif remaining := (self._if(op, mask, joins) if op.kind is ops.IF else self._loop(op, mask)):
                    mask = builder.load(remaining)
                    guards.enter_context(builder.when(self.arithmetic.any(mask)))
            builder.span = region.ops[-1].span
            self._terminator(region.ops[-1], mask, joins)

    def _terminator(self, op: Op, mask: Value, joins: _Joins) -> None:
        builder, whole = self.builder, op not in self.strides.partial_exits
        if join := {ops.YIELD: joins.yields, ops.CONTINUE: joins.continues, ops.BREAK: joins.breaks}.get(op.kind):
            for slot, value in zip(join.slots, op.operands, strict=True):
                self.values.assign(slot, value, mask if join.blends else None)
            if join.arrived:
                builder.store(join.arrived, self.arithmetic.either(builder.load(join.arrived), mask))
        if whole and op.kind in (ops.RETURN, ops.CONTINUE, ops.BREAK):
            builder.op(op.kind)

    def _no_lanes(self, name: str) -> Value:
        return self.builder.variable(MASK, name, zero(MASK))

    def _loses_lanes(self, op: Op) -> bool:
        if op.kind is ops.LOOP:
            return self._returns(op)
        inner = [each for arm in op.regions for each in arm.ops]
        return op in self.strides.partial_exits or any(map(self._loses_lanes, inner))

    def _if(self, op: Op, mask: Value, joins: _Joins) -> Value | None:
        """Gives a variable for the lanes that go on, if some may not."""
        builder, arithmetic = self.builder, self.arithmetic
        condition, slots = self.values.operand(op.operands[0]), list(map(self.values.slot, op.results))
        join = _Join(slots, self._no_lanes("going_on") if self._loses_lanes(op) else None, False)
        if condition.type is BOOL:
            arms = [Region(), Region()]
            for old, new in zip(op.regions, arms, strict=True):
                with builder.inside(new):
                    self._region(old, mask, joins._replace(yields=join))
            builder.if_(condition, *arms)
        else:
            # The shorter arm first, so that zeros that it yields need no blending.
            sides = zip(op.regions, (condition, arithmetic.opposite(condition)), strict=True)
            for arm, taken in sorted(sides, key=lambda side: len(side[0].ops)):
                self._arm(arm, arithmetic.both(mask, taken), joins._replace(yields=join))
                join = join._replace(blends=arm.ops[-1].kind is ops.YIELD)
        self.values.read(slots)
        return join.arrived

    def _arm(self, arm: Region, mask: Value, joins: _Joins) -> None:
        if len(arm.ops) <= _MAX_UNGUARDED and all(map(self._needs_no_lane, arm.ops)):
            self._region(arm, mask, joins)
        else:
            with self.builder.when(self.arithmetic.any(mask)):
                self._region(arm, mask, joins)

    def _needs_no_lane(self, op: Op) -> bool:
        if is_access(op):
            return not self.strides.uniform(place_of(op).offset)
        return op.kind is ops.YIELD or (op.kind.is_pure and not op.kind.libm and op.kind is not ops.POW)

    def _loop(self, op: Op, mask: Value) -> Value | None:
        builder, values, strides, (body,) = self.builder, self.values, self.strides, op.regions
        continues, breaks = strides.exits(op, ops.CONTINUE), strides.exits(op, ops.BREAK)
        carried, results = list(map(values.slot, body.arguments)), list(map(values.slot, op.results))
        for slot, initial in zip(carried, op.operands, strict=True):
            values.assign(slot, initial)
        left = self._no_lanes("left_loop") if self._returns(op) else None
        thins = left or strides.is_partial(continues + breaks)
        looping = builder.variable(MASK, "looping", mask) if thins else None
        leave = _Join(results, left, strides.is_partial(breaks))
        with builder.inside(Region()) as iteration:
            if looping:
                mask = builder.load(looping)
                builder.store(looping, zero(MASK))
            if looping and (test := self._only_partial_exit(op)):
                self._restarts[test] = looping
                with builder.inside(Region()) as same_lanes:
                    values.read(carried)
                    self._region(body, mask, _Joins(None, _Join(carried, None, False), leave))
                builder.loop(same_lanes)
            else:
                values.read(carried)
                again = _Join(carried, looping, len(continues) > 1 and strides.is_partial(continues))
                self._region(body, mask, _Joins(None, again, leave))
            if looping:
                with builder.when(self.arithmetic.any(builder.load(looping))):
                    builder.op(ops.CONTINUE)
            builder.op(ops.BREAK)
        builder.span = op.span
        builder.loop(iteration)
        values.read(results)
        return left

    def _only_partial_exit(self, loop: Op) -> Op | None:
        """A test that opens the loop, if lanes leave early nowhere else.

        The iteration can then start again whenever some do, and an inner loop runs under a mask that does not change.
        """
        test = next(op for op in loop.regions[0].ops if not op.kind.is_pure)
        side = _only_leaving_side(test) if test.kind is ops.IF and not test.results else None
        partial = [end for end in self.strides.loop_exits.get(loop, ()) if end in self.strides.partial_exits]
        if side is None or partial != test.regions[side].ops or partial[0].kind is not ops.BREAK:
            return None
        return None if self._returns(loop) or self._cooperates(loop) else test

    def _restart(self, test: Op, mask: Value, joins: _Joins) -> None:
        arithmetic, condition = self.arithmetic, self.values.operand(test.operands[0])
        side = _only_leaving_side(test)
        leaving = arithmetic.both(mask, arithmetic.opposite(condition) if side else condition)
        with self.builder.when(arithmetic.any(leaving)):
            self._region(test.regions[bool(side)], leaving, joins)
            self.builder.store(self._restarts[test], arithmetic.both(mask, arithmetic.opposite(leaving)))
            self.builder.op(ops.BREAK)

    def _simple(self, op: Op, mask: Value) -> None:
        if is_access(op):
            self.memory.access(op, mask)
        elif op.kind is CHECK_INDEX:
            self._check(op, mask)
        elif op.kind is ops.VARIABLE:
            self.memory.variable(op)
        elif op.kind is LANE_ZERO:
            self.values.define(op.result, self.values.first(op.operands[0]))
        elif op.kind is OVER_TEAM:
            call = Call("over_lanes", op.result.type, (op.attribute,))
            self.values.define(op.result, self.builder.value(PURE, self.values.vector(op.operands[0]), attribute=call))
        elif op.kind is ops.WAVE_SYNC:
            self.builder.op(ops.BARRIER)
        elif op.kind.cooperates and op.kind is not ops.BARRIER:
            self._wave(op, mask)
        else:
            self.values.compute(op)

    def _check(self, op: Op, mask: Value) -> None:
        """Reports the first lane that fails. If that stops its thread, the whole group stops."""
        builder, arithmetic, type = self.builder, self.arithmetic, op.operands[0].type
        assert isinstance(type, Scalar)
        operands, unsigned = list(map(self.values.operand, op.operands)), UINT if type is INT else UINT64
        index, size = (arithmetic.cast(each, type, unsigned) for each in operands)
        if self.strides.uniform(*op.operands):
            failing = mask
            has_failed = builder.value(ops.GE, index, size)
        else:
            failing = arithmetic.both(mask, arithmetic.apply(ops.GE, unsigned, BOOL, index, size))
            has_failed = arithmetic.any(failing)
        with builder.when(has_failed):
            first = [
                each if each.type is type else pure(builder, "first_among", type, each, failing) for each in operands
            ]
            builder.op(CHECK_INDEX, *first, attribute=op.attribute)
            if op.attribute.stops:
                builder.op(ops.RETURN)

    def _wave(self, op: Op, mask: Value) -> None:
        if op.result not in self._used:
            return
        passed, result = passed_values(op), op.result.type
        assert isinstance(result, Scalar)
        operands = [pure(self.builder, "bits", UINT, mask)]
        for value in passed:
            assert isinstance(value.type, Scalar)
            operands.append(self.arithmetic.bitcast(self.values.vector(value), value.type, stored_type(value.type)))
        has_masks = bool(passed) and len(passed) == len(op.operands)
        scalars = (result, *(value.type for value in passed))
        wave = Wave(op.kind.name, lanes(stored_type(result)), op.attribute, has_masks, scalars)
        met = self.builder.value(SYNC_POINT, *operands, attribute=wave)
        self.values.define(op.result, self.arithmetic.bitcast(met, stored_type(result), result))


def _only_leaving_side(branch: Op) -> int | None:
    """The arm that always leaves, if the other does nothing."""
    for side, (arm, other) in enumerate((branch.regions, branch.regions[::-1])):
        if arm.ops[-1].kind is not ops.YIELD and other.ops[0].kind is ops.YIELD:
            return side
    return None
