"""What the CPU's scalar and vector printers share: a thread's place, groupshared memory, and a block's program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable
from kbuild.compiler.ir.types import FLOAT, Field, Scalar, Struct
from kbuild.compiler.optimise.cpu.arithmetic import OWN_MATH
from kbuild.compiler.passes.device_ops import CHECK_INDEX, CHECK_RACE, THREAD_RANK
from kbuild.compiler.passes.fission import WAITING_FOR, BlockProgram, Repeat, Step, SyncPoint
from kbuild.compiler.targets.cfamily.printer import Context, CPrinter
from kbuild.compiler.targets.cfamily.syntax import Expression, address_of, call

_LAUNCH = {
    ops.THREAD_INDEX: "index",
    ops.BLOCK_INDEX: "block_index",
    ops.BLOCK_SIZE: "block_size",
    ops.GRID_SIZE: "grid_size",
}
_USES_THREAD = frozenset([*_LAUNCH, ops.GLOBAL_INDEX, ops.SHARED, THREAD_RANK, CHECK_INDEX, CHECK_RACE])
KERNEL_PARAMETERS = "const kb::CpuLaunch& launch, kb::int64 first, kb::int64 last"


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class BlockRun(NamedTuple):
    """A cooperating kernel's block program, and what its barrier-free regions are called with."""

    block_program: BlockProgram
    arguments: list[str]
    arrays: list[str]  # the spills' fields


class CpuPrinter(CPrinter, ABC):
    context = Context("const kb::Thread&", "thread")
    each: str  # the start of a call that runs a lambda for each of a block's threads, or groups of them
    waiting: str  # the function that gives those that wait for a region
    stopping_check: str  # the function for a `check_index` whose thread goes no further
    shared: Struct

    @abstractmethod
    def sync_point(self, step: SyncPoint, run: BlockRun, waiting: str) -> str: ...

    def lay_out_shared(self, variables: list[SharedVariable]) -> None:
        self.shared = Struct("Groupshared", tuple(Field(variable.name, variable.type) for variable in variables))
        self._shared_fields = {variable: index for index, variable in enumerate(variables)}

    def uses_context(self, op: Op) -> bool:
        return op.kind in _USES_THREAD

    def expression(self, op: Op) -> Expression:
        if op.kind in _LAUNCH:
            return Expression(f"thread.{_LAUNCH[op.kind]}.{'xyz'[op.attribute]}")
        if op.kind is ops.GLOBAL_INDEX:
            return call("kb::global_index", ["thread", f"&kb::Dim3::{'xyz'[op.attribute]}"])
        if op.kind is CHECK_INDEX:
            self.include("cpu/checks.h")
            function = self.stopping_check if op.attribute.stops else "kb::tolerate_index"
            return call(function, ["thread", str(op.attribute.site), *self.operands(op)])
        if op.kind is THREAD_RANK:
            return Expression("thread.rank")
        if op.kind is ops.SHARED:
            field = self.declarations.fields(self.shared)[self._shared_fields[op.attribute]]
            return address_of(Expression(f"kb::shared<{self.type(self.shared)}>(thread).{field}"))
        if op.kind is ops.FENCE:
            order = "__ATOMIC_SEQ_CST" if op.attribute == "device" else "__ATOMIC_ACQ_REL"
            return call("__atomic_thread_fence", [order])
        return super().expression(op)

    def _operation(self, op: Op, type: Scalar, operands: list[Expression]) -> Expression:
        if op.kind in OWN_MATH and type is FLOAT:
            self.include("cpu/math.h")
            return call(f"kb::math::{op.kind.name}", operands)
        return super()._operation(op, type, operands)

    def argument_record(self, kernel: Function) -> Struct:
        fields = tuple(Field(parameter.name or "argument", parameter.type) for parameter in kernel.parameters)
        return Struct(f"{kernel.name}_arguments", fields)

    def with_heap(self, heap: dict[str, str], body: list[str]) -> list[str]:
        """Wraps lines in the allocation and release of a block's memory. `heap` has the call for each pointer."""
        if not heap:
            return body
        lines = [f"{pointer} = {allocation};" for pointer, allocation in heap.items()]
        lines += [f"if (kb::got_memory(launch, {' && '.join(heap)})) {{", *indented(body), "}"]
        return lines + [f"__builtin_free({pointer});" for pointer in heap]

    def scheduled(self, block_program: BlockProgram, arguments: list[str]) -> list[str]:
        """The lines that run one block, given a pointer called `spills`."""
        self.include("cpu/waves.h")
        arrays = [f"spills->{name}.at" for name in self.declarations.fields(block_program.spills)]
        return list(self._steps(block_program.steps, BlockRun(block_program, ["spills", *arguments], arrays)))

    def _steps(self, steps: list[Step], run: BlockRun) -> Iterator[str]:
        waiting_for = run.arrays[WAITING_FOR]
        for step in steps:
            waiting = f"{self.waiting}(thread, {waiting_for}, {step.number})"
            if isinstance(step, Repeat):
                yield from [f"while ({waiting}.any()) {{", *indented(list(self._steps(step.steps, run))), "}"]
            elif isinstance(step, SyncPoint):
                yield self.sync_point(step, run, waiting)
            else:
                region = self.call_expression(run.block_program.regions[step.number], run.arguments)
                own = f"{waiting_for}[thread.rank]"
                yield f"{self.each}, [&]() KB_IN_PLACE {{"
                guard = "" if step.everyone else f"if ({own} == {step.number}) "
                yield f"    {guard}{own} = {region};"
                yield "});"
