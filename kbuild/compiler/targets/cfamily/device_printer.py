"""What the CUDA and CPU printers share: the loop over a program's kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod

from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.lowering.program import DeviceProgram, Kernel
from kbuild.compiler.targets.cfamily.device import DeviceCode, DeviceKernel, Unavailable
from kbuild.compiler.targets.cfamily.names import Names
from kbuild.compiler.targets.cfamily.printer import CPrinter


class DevicePrinter(CPrinter, ABC):
    def __init__(self, program: DeviceProgram) -> None:
        super().__init__(program.options.line_info)
        self.program = program
        self.kernel_lines: list[str] = []  # which follow the namespace of all else

    @abstractmethod
    def kernel(self, kernel: Kernel, symbol: str) -> DeviceKernel:
        """Defines what the kernel calls, and adds its `extern "C"` functions to `kernel_lines`."""

    def emit(self, symbol: str) -> DeviceCode:
        """Prints every kernel of the program, under link names that start with `symbol`."""
        program, names = self.program, Names()
        results: dict[Function, DeviceKernel | Unavailable] = {}
        for original, kernel in program.kernels.items():
            results[original] = self.kernel(kernel, f"{symbol}_{program.target}_{names.claim(kernel.function.name)}")
        results |= {original: Unavailable(reason) for original, reason in program.unavailable.items()}
        text = self.file(*self.kernel_lines) if program.kernels else None
        return DeviceCode(text, results, tuple(program.remarks()))
