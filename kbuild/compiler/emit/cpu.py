"""Kernels as C++ for the CPU: a function for one thread, and a loop over blocks and their threads that calls it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kbuild.compiler.analysis.holding import Holding
from kbuild.compiler.emit.c_expressions import combiner
from kbuild.compiler.emit.c_printer import Context
from kbuild.compiler.emit.c_syntax import Expression, call
from kbuild.compiler.emit.device import DeviceCode, FaultSite
from kbuild.compiler.emit.device_printer import DevicePrinter, verify_functions
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Module, Op, SharedVariable
from kbuild.compiler.ir.types import Field, Struct
from kbuild.compiler.options import Options
from kbuild.compiler.passes.device_ops import CHECK_INDEX, CHECK_RACE, THREAD_RANK
from kbuild.compiler.passes.fission import WAITING_FOR, Meeting, Repeat, Schedule, Step, cooperates, fission

_LAUNCH = {
    ops.THREAD_INDEX: "index",
    ops.BLOCK_INDEX: "block_index",
    ops.BLOCK_SIZE: "block_size",
    ops.GRID_SIZE: "grid_size",
}
_USES_THREAD = frozenset([*_LAUNCH, ops.SHARED, THREAD_RANK, CHECK_INDEX, CHECK_RACE])


def emit_cpu(module: Module, options: Options, symbol: str) -> DeviceCode:
    return _CpuPrinter(options, symbol).emit(module)


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _CpuPrinter(DevicePrinter):
    target = "cpu"
    context = Context("const kb::Thread&", "thread")

    def __init__(self, options: Options, symbol: str) -> None:
        super().__init__(options, symbol)
        self.include("cpu.h")
        self._cooperates = Holding(cooperates)
        # One layout for all the kernels, since they share the functions that use it.
        self._shared = Struct("Groupshared")
        self._shared_fields: dict[SharedVariable, int] = {}

    def needs_inlining(self, op: Op) -> bool:
        return cooperates(op)

    def uses_context(self, op: Op) -> bool:
        return op.kind in _USES_THREAD

    def prepare(self, kernels: list[Function]) -> None:
        variables = dict.fromkeys(variable for kernel in kernels for variable in self.shared_variables(kernel))
        self._shared.fields = tuple(Field(variable.name, variable.type) for variable in variables)
        self._shared_fields = {variable: index for index, variable in enumerate(variables)}

    def shared_place(self, variable: SharedVariable) -> Expression:
        field = self.declarations.fields(self._shared)[self._shared_fields[variable]]
        return Expression(f"kb::shared<{self.type(self._shared)}>(thread).{field}")

    def expression(self, op: Op) -> Expression:
        if op.kind in _LAUNCH:
            return Expression(f"thread.{_LAUNCH[op.kind]}.{'xyz'[op.attribute]}")
        if op.kind is THREAD_RANK:
            return Expression("thread.rank")
        if op.kind is ops.FENCE:
            return call(
                "__atomic_thread_fence", ["__ATOMIC_SEQ_CST" if op.attribute == "device" else "__ATOMIC_ACQ_REL"]
            )
        if op.kind is CHECK_RACE:
            site, kind = op.attribute
            return call("kb::check_race", ["thread", str(site), f"kb::Access::{kind}", *self.operands(op)])
        return super().expression(op)

    def kernel(self, kernel: Function, symbol: str, sites: tuple[FaultSite, ...]) -> list[str]:
        fields = tuple(Field(parameter.name or "argument", parameter.type) for parameter in kernel.parameters)
        record = Struct(f"{kernel.name}_arguments", fields)
        arguments = [f"arguments.{name}" for name in self.declarations.fields(record)]
        heap: dict[str, str] = {}  # for each pointer to a block's memory, what allocates it
        if self.shared_variables(kernel):
            heap["thread.shared"] = f"kb::allocate_zeroed<{self.type(self._shared)}>()"
            if self.checked:
                self.include("races.h")
                heap["thread.races"] = f"kb::new_races(sizeof({self.type(self._shared)}))"
        watches_races = "thread.races" in heap
        setup = [
            f"const auto arguments = *static_cast<const {self.type(record)}*>(launch.arguments);",
            "kb::Thread thread = kb::first_thread(launch, first);",
        ]
        block = ["kb::order_block(thread);"] if watches_races else []
        if self._cooperates(kernel):
            schedule = fission(kernel)
            verify_functions(list(schedule.stretches.values()))
            self.include("cpu_waves.h")
            setup.append(f"{self.type(schedule.spills)}* spills;")
            heap["spills"] = f"kb::allocate<{self.type(schedule.spills)}>()"
            block += _SchedulePrinter(self, schedule, arguments, watches_races).steps(schedule.steps)
        else:
            one_thread = self.call_expression(replace(kernel, inline=True), arguments)
            block.append(f"kb::each_thread(thread, [&] {{ {one_thread}; }});")
        body = ["for (; first < last; first++, kb::next_block(thread)) {", *_indented(block), "}"]
        if heap:
            setup += [f"{pointer} = {allocation};" for pointer, allocation in heap.items()]
            body = [f"if (kb::got_memory(launch, {' && '.join(heap)})) {{", *_indented(body), "}"]
            body += [f"__builtin_free({pointer});" for pointer in heap]
        head = f'extern "C" void {symbol}(const kb::CpuLaunch& launch, kb::int64 first, kb::int64 last) {{'
        return [head, *_indented(setup + body), "}", ""]


class _SchedulePrinter:
    def __init__(self, printer: _CpuPrinter, schedule: Schedule, arguments: list[str], watches_races: bool) -> None:
        self.printer = printer
        self.schedule = schedule
        self.arguments = ["spills", *arguments]
        self.watches_races = watches_races
        self.arrays = [f"spills->{name}.at" for name in printer.declarations.fields(schedule.spills)]

    def steps(self, steps: list[Step]) -> Iterator[str]:
        waiting_for = self.arrays[WAITING_FOR]
        for step in steps:
            waiting = f"kb::waiting(thread, {waiting_for}, {step.number})"
            if isinstance(step, Repeat):
                yield from [f"while ({waiting}.any()) {{", *_indented(list(self.steps(step.steps))), "}"]
            elif isinstance(step, Meeting):
                yield from self._meeting(step, waiting)
            else:
                stretch = self.printer.call_expression(self.schedule.stretches[step.number], self.arguments)
                own = f"{waiting_for}[thread.rank]"
                yield "kb::each_thread(thread, [&] {"
                yield f"    {'' if step.everyone else f'if ({own} == {step.number}) '}{own} = {stretch};"
                yield "});"

    def _meeting(self, step: Meeting, waiting: str) -> Iterator[str]:
        kind, masks = step.op.kind, "nullptr" if step.mask is None else self.arrays[step.mask]
        if kind is ops.BARRIER:
            yield f"if ({waiting}.any()) kb::order_block(thread);" if self.watches_races else "// barrier"
        elif kind is ops.WAVE_SYNC:
            yield f"kb::order_lanes(thread, {waiting}, {masks});" if self.watches_races else "// wave sync"
        else:
            template = f"<{combiner(step.op.attribute)}>" if step.op.attribute else ""
            arrays = [self.arrays[field] for field in (*step.results, *step.operands)]
            yield f"{call(f'kb::{kind.name}{template}', [waiting, masks, *arrays])};"
