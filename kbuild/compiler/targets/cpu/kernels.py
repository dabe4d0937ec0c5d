"""Kernels as C++ for the CPU: a function for one thread, and a loop over blocks and their threads that calls it.

The same file holds their vectorised forms, which it becomes when it is compiled again with `KB_LANES` defined.
"""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op
from kbuild.compiler.ir.types import DOUBLE, FLOAT
from kbuild.compiler.lowering.program import DeviceProgram, Kernel
from kbuild.compiler.passes.device_ops import CHECK_INDEX, CHECK_RACE
from kbuild.compiler.passes.fission import SyncPoint
from kbuild.compiler.targets.cfamily.device import DeviceCode, DeviceKernel
from kbuild.compiler.targets.cfamily.device_printer import DevicePrinter
from kbuild.compiler.targets.cfamily.syntax import Expression, call
from kbuild.compiler.targets.cpu.printer import KERNEL_PARAMETERS, BlockRun, CpuPrinter, indented
from kbuild.compiler.targets.cpu.vectors import VectorPrinter


def emit_cpu(program: DeviceProgram, symbol: str) -> DeviceCode:
    printer = _ScalarPrinter(program)
    code = printer.emit(symbol)
    if code.text is None:
        return code
    vectors = f"#else\n\n{printer.vectors.file(*printer.vector_kernels)}\n" if printer.vector_kernels else ""
    return code._replace(text=f"#ifndef KB_LANES\n\n{code.text}\n{vectors}#endif\n")


def _may_add_to_sum(op: Op) -> bool:
    """Whether it is an atomic add to a float or a double in a tensor."""
    adds = op.kind is ops.ATOMIC and op.attribute is ops.ADD and op.result.type in (FLOAT, DOUBLE)
    return adds and origin_of(op.operands[0]) in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA)


class _ScalarPrinter(CpuPrinter, DevicePrinter):
    each = "kb::each_thread(thread"
    waiting = "kb::waiting"
    stopping_check = "kb::check_index"

    def __init__(self, program: DeviceProgram) -> None:
        super().__init__(program)
        self.include("cpu/blocks.h")
        self.vectors = VectorPrinter(program.options.line_info)
        self.vector_kernels: list[str] = []
        self._adds_to_sums = OpSearch(_may_add_to_sum)
        self._may_stop = OpSearch(lambda op: op.kind is CHECK_INDEX and op.attribute.stops)
        self._watches_races = False
        self._shared_variables = SharedVariables()
        # One layout for all the kernels, since they share the functions that use it.
        used = [each for kernel in program.kernels.values() for each in self._shared_variables.of(kernel.function)]
        for printer in (self, self.vectors):
            printer.lay_out_shared(list(dict.fromkeys(used)))

    def uses_context(self, op: Op) -> bool:
        return _may_add_to_sum(op) or super().uses_context(op)

    def expression(self, op: Op) -> Expression:
        if op.kind is CHECK_RACE:
            site, kind = op.attribute
            return call("kb::check_race", ["thread", str(site), f"kb::Access::{kind}", *self.operands(op)])
        if _may_add_to_sum(op) and not self._placement.is_used(op.result):
            return call("kb::add_to_sum", ["thread", *self.operands(op)])
        return super().expression(op)

    def kernel(self, kernel: Kernel, symbol: str) -> DeviceKernel:
        function, block_program = kernel.function, kernel.block_program
        record = self.argument_record(function)
        arguments = [f"arguments.{name}" for name in self.declarations.fields(record)]
        heap: dict[str, str] = {}
        if self._shared_variables.of(function):
            heap["thread.shared"] = f"kb::allocate_zeroed<{self.type(self.shared)}>()"
            if self.program.options.checked:
                self.include("cpu/races.h")
                heap["thread.races"] = f"kb::new_races(sizeof({self.type(self.shared)}))"
        self._watches_races = "thread.races" in heap
        setup = [
            f"const auto arguments = *static_cast<const {self.type(record)}*>(launch.arguments);",
            "kb::Thread thread = kb::first_thread(launch, first);",
        ]
        if self._adds_to_sums(function):
            self.include("cpu/sums.h")
            setup += ["kb::Remainders remainders;", "thread.remainders = &remainders;"]
        block = ["kb::order_block(thread);"] if self._watches_races else []
        if block_program:
            setup.append(f"{self.type(block_program.spills)}* spills;")
            heap["spills"] = f"kb::allocate<{self.type(block_program.spills)}>()"
            block += self.scheduled(block_program, arguments)
        else:
            one_thread = self.call_expression(replace(function, inline=True), arguments)
            block.append(f"kb::each_thread(thread, [&] {{ {one_thread}; }});")
        blocks = ["for (; first < last; first++, kb::next_block(thread)) {", *indented(block), "}"]
        if self._may_stop(function):
            self.include("cpu/checks.h")
            blocks = ["kb::until_fault(thread, [=](kb::Thread thread) mutable {", *indented(blocks), "});"]
        body = self.with_heap(heap, blocks)
        head = [f'extern "C" void {symbol}({KERNEL_PARAMETERS}) {{']
        if kernel.vectorised:
            self.vector_kernels += self.vectors.kernel(function, kernel.vectorised, kernel.vector_program, symbol)
            forms = f"avx2_{symbol}, avx512_{symbol}, neon_{symbol}"
            head = [f'extern "C" KB_IF_BUILT kb::VectorKernel {forms};', "", *head]
            setup.insert(0, f"if (kb::ran_in_lanes({forms}, launch, first, last)) return;")
        self.kernel_lines += [*head, *indented(setup + body), "}", ""]
        return DeviceKernel(symbol, kernel.verdict)

    def sync_point(self, step: SyncPoint, run: BlockRun, waiting: str) -> str:
        kind, masks = step.op.kind, "nullptr" if step.mask is None else run.arrays[step.mask]
        if kind is ops.BARRIER:
            return f"if ({waiting}.any()) kb::order_block(thread);" if self._watches_races else "// barrier"
        if kind is ops.WAVE_SYNC:
            return f"kb::order_lanes(thread, {waiting}, {masks});" if self._watches_races else "// wave sync"
        function = self.wave_function(f"kb::{kind.name}", step.op.attribute)
        arrays = [run.arrays[field] for field in (*step.results, *step.operands)]
        return f"{call(function, [waiting, masks, *arrays])};"
