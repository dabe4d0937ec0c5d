"""Cuts a cooperating kernel into barrier-free regions, so that one CPU thread can run a whole block.

    %v = load %p                     region 1:   spills.v[rank] = load %p;  return 2
    loop {                           region 2:   if !%c { return 4 };  return 3
      if !%c { break }        =>     region 3:   store %q, spills.v[rank];  return 2
      barrier                        region 4:   return 0
      store %q, %v
    }                                program:    1, repeat while a thread waits for 2: [2, barrier, 3], 4

Each barrier-free region is a function that takes one thread to the next sync point, and returns the number of the
region that it then waits for, or 0 when it is done. The program goes through the regions in program order, and
runs each for the threads that wait for it. So threads that diverge reconverge where their paths join, any exit
is just another number, and nothing ever waits for a thread that will not come.
"""

from __future__ import annotations

from itertools import count
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import is_active_mask
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant, is_constant, pointee
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, Field, Pointer, Struct, Type
from kbuild.compiler.passes.device_ops import THREAD_RANK
from kbuild.compiler.passes.exits import Exits, open_counted_loops

# The most threads in a block, and some more so that a thread's spills do not all fall into one cache set.
_SPILL_LENGTH = 1024 + 16
_MAX_RECOMPUTED_OPS = 12
_DONE = 0
WAITING_FOR = 0  # the field of the spills that holds each thread's next region


class BarrierFreeRegion(NamedTuple):
    number: int
    everyone: bool  # every thread of the block is known to wait for it


class SyncPoint(NamedTuple):
    """A barrier or a wave op, among the threads that wait for region `number`. The rest are fields of the spills."""

    op: Op
    number: int
    mask: int | None  # None for all of those threads
    operands: tuple[int, ...]
    results: tuple[int, ...]


class Repeat(NamedTuple):
    """A loop of the program, whose steps run until no thread waits for region `number`."""

    number: int
    steps: list[Step]


Step = BarrierFreeRegion | SyncPoint | Repeat


class BlockProgram(NamedTuple):
    steps: list[Step]
    regions: dict[int, Function]  # each takes a pointer to the spills, and then the kernel's parameters
    spills: Struct  # an array for each value that outlives a region


def cooperates(op: Op) -> bool:
    return op.kind.cooperates


def fission(kernel: Function, spill_length: int = _SPILL_LENGTH) -> BlockProgram:
    """The program that runs a block of at most `spill_length` threads.

    The kernel's barriers and wave ops must all be in its own body.
    """
    plan = _Plan(open_counted_loops(kernel, OpSearch(cooperates)), spill_length)
    # Last first: by the time that a value is defined, it is known whether a later region wants it.
    regions = {number: _RegionWriter(plan, number).write(start) for number, start in reversed(plan.starts.items())}
    return BlockProgram(plan.steps, dict(reversed(regions.items())), plan.spills)


class _Jump(NamedTuple):
    number: int
    destinations: tuple[int, ...] = ()  # the fields that its operands go to


def passed_values(op: Op) -> tuple[Value, ...]:
    """The operands that an op needs. A wave op needs no earlier `active_mask`, since all its threads are in that."""
    return op.operands[1:] if cooperates(op) and op.operands and is_active_mask(op.operands[0]) else op.operands


class _Plan:
    def __init__(self, kernel: Function, spill_length: int) -> None:
        self.kernel = kernel
        self.spill_length = spill_length
        self.spills = Struct(f"{kernel.name}_spills")
        self.new_field("waiting_for", UINT)
        self.homes: dict[Value, int] = {}
        self.jumps: dict[Op, _Jump] = {}  # the ops that end a region, but for `if` and `return`
        self.starts: dict[int, list[Op]] = {}  # in program order
        self.costs = dict.fromkeys(kernel.parameters, 0)  # of the values that are cheaper to recompute than to spill
        self._used: set[Value] = set()
        self._escaped: set[Value] = set()
        for op in kernel.body.walk():
            self._survey(op)
        self._synchronises = OpSearch(lambda op: cooperates(op) and not self.is_idle(op))
        self._exits = Exits()
        self._numbers = count(_DONE + 1)
        self.steps = self._plan_from(next(self._numbers), kernel.body, everyone=True)

    def is_idle(self, op: Op) -> bool:
        return op.kind is ops.ACTIVE_MASK and op.result not in self._used

    def new_field(self, name: str | None, type: Type) -> int:
        self.spills.fields += (Field(name or "value", types.array(type, self.spill_length)),)
        return len(self.spills.fields) - 1

    def home(self, value: Value) -> int:
        """The field that holds `value`, or that is the memory of a variable."""
        if value not in self.homes:
            type = pointee(value) if value.made_by(ops.VARIABLE) else value.type
            self.homes[value] = self.new_field(value.name, type)
        return self.homes[value]

    def _survey(self, op: Op) -> None:
        self._used.update(passed_values(op))
        passed_on = op.operands[1:] if op.kind in (ops.LOAD, ops.STORE, ops.MEMBER) else op.operands
        self._escaped.update(base_of(each) for each in passed_on if isinstance(each.type, Pointer))
        if op.kind.is_pure and not op.kind.libm:
            cost = sum(self.costs.get(each, _MAX_RECOMPUTED_OPS + 1) for each in op.operands if not is_constant(each))
            if op.kind is not ops.EXTRACT:
                cost += 1
            if cost <= _MAX_RECOMPUTED_OPS:
                self.costs[op.result] = cost

    def _plan_from(self, number: int, region: Region, everyone: bool = False) -> list[Step]:
        self.starts[number] = self._ops_until_sync(region, 0)
        return [BarrierFreeRegion(number, everyone), *self._plan(region, everyone)]

    def _ops_until_sync(self, region: Region, start: int) -> list[Op]:
        for index in range(start, len(region.ops)):
            if self._synchronises(region.ops[index]):
                return region.ops[start : index + 1]
        return region.ops[start:]

    def _plan(self, region: Region, everyone: bool = False) -> list[Step]:
        """The steps that follow the barrier-free region in which this IR region begins."""
        steps: list[Step] = []
        for index, op in enumerate(region.ops):
            everyone = everyone and not self._exits.of(op)
            if op.kind is ops.VARIABLE and op.result in self._escaped and self._synchronises(region):
                self.home(op.result)
            if self._synchronises(op):
                after = next(self._numbers)
                steps += self._plan_op(op, after)
                if region.ops[index + 1].kind is not ops.UNREACHABLE:
                    self.starts[after] = self._ops_until_sync(region, index + 1)
                    steps.append(BarrierFreeRegion(after, everyone))
        return steps

    def _plan_op(self, op: Op, after: int) -> list[Step]:
        leave = _Jump(after, tuple(map(self.home, op.results)))
        if op.kind is ops.IF:
            self.jumps.update({arm.ops[-1]: leave for arm in op.regions if arm.ops[-1].kind is ops.YIELD})
            return [step for arm in op.regions for step in self._plan(arm)]
        if op.kind is ops.LOOP:
            (body,) = op.regions
            enter = self.jumps[op] = _Jump(next(self._numbers), tuple(map(self.home, body.arguments)))
            self.jumps.update({end: leave if end.kind is ops.BREAK else enter for end in loop_exits(body)})
            return [Repeat(enter.number, self._plan_from(enter.number, body))]
        fields = tuple(self.new_field(value.name, value.type) for value in passed_values(op))
        self.jumps[op] = _Jump(after, fields)
        if fields and len(fields) == len(op.operands):  # the first is a mask
            return [SyncPoint(op, after, fields[0], fields[1:], leave.destinations)]
        return [SyncPoint(op, after, None, fields, leave.destinations)]


class _RegionWriter(Rewriter):
    def __init__(self, plan: _Plan, number: int) -> None:
        super().__init__(plan.kernel, {})
        self.plan = plan
        self.spills = Value(types.pointer(plan.spills), "spills")
        name, body = f"{plan.kernel.name}_region_{number}", Region(self.spills, *self.builder.function.parameters)
        self.builder = Builder(Function(name, body, UINT, span=plan.kernel.span, inline=True))

    def write(self, old_ops: list[Op]) -> Function:
        self.rewrite_all(old_ops)
        return self.builder.function

    def operands(self, op: Op) -> list[Value]:
        return [self.get(operand) for operand in op.operands]

    def get(self, old: Value) -> Value:
        if old in self.values or is_constant(old):
            return super().get(old)
        maker = old.op
        if maker and (old in self.plan.costs or maker.kind is ops.MEMBER):
            again = self.builder.value(maker.kind, *self.operands(maker), attribute=maker.attribute)
            return self.builder.named(again, old.name)
        home = self._address(self.plan.home(old))
        return home if old.made_by(ops.VARIABLE) else self.builder.load(home)

    def _address(self, field: int) -> Value:
        return self.builder.member(self.builder.member(self.spills, field), self.builder.value(THREAD_RANK))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        plan = self.plan
        if op in plan.jumps:
            return self._jump(plan.jumps[op], passed_values(op))
        if op.kind is ops.RETURN:
            return self._jump(_Jump(_DONE), ())
        if plan.is_idle(op):
            return (constant(UINT, 0),)
        if op.kind is ops.VARIABLE and op.result in plan.homes:
            return (self._address(plan.homes[op.result]),)
        results = super().rewrite(op)
        for old, new in zip(op.results, results, strict=False):
            if old in plan.homes:
                self.builder.store(self._address(plan.homes[old]), new)
        return results

    def _jump(self, jump: _Jump, passed: tuple[Value, ...]) -> tuple[Value, ...]:
        # All are read before any is written, since carried values may trade places.
        moves = [
            (field, self.get(value))
            for field, value in zip(jump.destinations, passed, strict=True)
            if self.plan.homes.get(value) != field
        ]
        for field, value in moves:
            self.builder.store(self._address(field), value)
        return self.builder.op(ops.RETURN, constant(UINT, jump.number))
