"""What the CUDA and CPU emitters share: getting kernels ready, and the loop that prints them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from kbuild.compiler.analysis.holding import Holding
from kbuild.compiler.emit.c_printer import CPrinter
from kbuild.compiler.emit.c_syntax import Expression, address_of, call
from kbuild.compiler.emit.device import DeviceCode, DeviceKernel, DeviceVariant, Unavailable
from kbuild.compiler.emit.local_memory import LocalMemory
from kbuild.compiler.emit.names import Names
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, FunctionKind, Module, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import callees, reachable
from kbuild.compiler.ir.types import Pointer
from kbuild.compiler.ir.verifier import verified
from kbuild.compiler.optimise.budget import MAX_OPS_A_FILE, within_budget
from kbuild.compiler.options import Backend, Options
from kbuild.compiler.passes.checks import add_checks, is_watched
from kbuild.compiler.passes.device_ops import CHECK_INDEX, SPARE, FaultSite
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.targets import Obstacles, pick_target
from kbuild.diagnostics import Note, Remark


def _kernels(module: Module) -> list[Function]:
    return [function for function in module.functions if function.kind is FunctionKind.KERNEL]


def _rewrite_kernels(module: Module, rewrite: Callable[[Function], Function]) -> Module:
    functions = [rewrite(each) if each.kind is FunctionKind.KERNEL else each for each in module.functions]
    return verified(replace(module, functions=functions))


def _specialise_text(module: Module) -> Module:
    """Inline text where it can then see a constant as a literal, or what a pointer points to."""
    has_text = Holding(lambda op: op.kind is ops.TEXT)

    def gains(callee: Function, arguments: Sequence[Value]) -> bool:
        telling = any(isinstance(each, Constant) or isinstance(each.type, Pointer) for each in arguments)
        return telling and has_text(callee)

    inliner = Inliner(gains)
    done: dict[Function, Function] = {}
    for function in module.functions:
        done[function] = inliner.inline(function, done) if has_text(function) else function
    return verified(replace(module, functions=list(done.values())))


class DevicePrinter(CPrinter, ABC):
    target: Backend
    place: str  # as remarks name the target

    def __init__(self, options: Options, symbol: str) -> None:
        super().__init__(options.line_info)
        self.checked = options.checked
        self._optimises = options.optimises
        self.optimised: set[Function] = set()  # the kernels that are to get variants
        self.symbol = symbol
        self.remarks: list[Remark] = []
        self.shared_variables = cache(self._shared_variables)
        self._local_memory = LocalMemory()

    @abstractmethod
    def needs_inlining(self, op: Op) -> bool:
        """Whether `kernel` must find this op in the kernel's own body."""

    @abstractmethod
    def kernel(self, kernel: Function, symbol: str, sites: tuple[FaultSite, ...]) -> list[str]:
        """Define what the kernel calls, and give the lines of its `extern "C"` function."""

    @abstractmethod
    def shared_place(self, variable: SharedVariable) -> Expression: ...

    def variants(self, kernel: Function, symbol: str, lines: list[str]) -> tuple[DeviceVariant, ...]:
        """Add to `lines` the versions of the kernel that the host may launch in its place."""
        return ()

    def prepare(self, kernels: list[Function]) -> None:
        """Called with all of the kernels before any is printed."""

    def emit(self, module: Module) -> DeviceCode:
        originals = _kernels(module)
        module = verified(pick_target(Module(reachable(originals)), self.target))
        obstacles = Obstacles(self.target)
        reasons = dict(zip(originals, map(obstacles.reason, _kernels(module)), strict=True))
        module = _specialise_text(Module(reachable(each for each in _kernels(module) if not obstacles.reason(each))))
        available = iter(_kernels(self._inlined(module)))
        ready = {original: next(available) for original, reason in reasons.items() if reason is None}
        self.prepare(list(ready.values()))
        if self._optimises:
            self.optimised = within_budget(ready.values())
            why = f"not optimised: its file's kernels have more than {MAX_OPS_A_FILE:,} operations, so split the file"
            for kernel in ready.values():
                self.remark(kernel, [] if kernel in self.optimised else [Note(why, kernel.span)])

        symbols, lines = Names(), []
        results: dict[Function, DeviceKernel | Unavailable] = {}
        for original, reason in reasons.items():
            if reason is not None:
                results[original] = Unavailable(reason)
                continue
            kernel, sites = self._guarded(ready[original])
            self._local_memory.check(kernel)
            symbol = f"{self.symbol}_{self.target}_{symbols.claim(kernel.name)}"
            lines += self.kernel(kernel, symbol, sites)
            results[original] = DeviceKernel(symbol, sites, self.variants(kernel, symbol, lines))
        return DeviceCode(self.file(*lines) if ready else None, results, tuple(self.remarks))

    def remark(self, kernel: Function, notes: list[Note]) -> None:
        self.remarks += [Remark(kernel.name, self.place, note) for note in notes]

    def _inlined(self, module: Module) -> Module:
        wanted = Holding(lambda op: self.needs_inlining(op) or (self.checked and is_watched(op)))
        inliner = Inliner(lambda callee, arguments: wanted(callee))
        return _rewrite_kernels(
            module, lambda kernel: inliner.inline(kernel) if any(map(wanted, callees(kernel))) else kernel
        )

    def _guarded(self, kernel: Function) -> tuple[Function, tuple[FaultSite, ...]]:
        if not self.checked:
            return kernel, ()
        kernel, sites = add_checks(kernel, races=self.target == "cpu" and bool(self.shared_variables(kernel)))
        verify_functions([kernel])
        return kernel, sites

    def _shared_variables(self, function: Function) -> dict[SharedVariable, None]:
        """Those that it or its callees use, in order of first use."""
        found: dict[SharedVariable, None] = {}
        for op in function.body.walk():
            if op.kind is ops.SHARED:
                found[op.attribute] = None
            elif op.kind is ops.CALL:
                found |= self.shared_variables(op.attribute)
        return found

    def expression(self, op: Op) -> Expression:
        if op.kind is ops.SHARED:
            return address_of(self.shared_place(op.attribute))
        if op.kind is SPARE:
            return call(f"kb::spare<{self.type(op.attribute)}>", [])
        if op.kind is CHECK_INDEX:
            assert self.context
            self.include("checks.h")
            return call("kb::check_index", [self.context.name, *map(str, op.attribute), *self.operands(op)])
        return super().expression(op)


def verify_functions(functions: list[Function]) -> None:
    """`verified`, for a pass that works on one kernel. Finding its callees is cheap beside the pass."""
    verified(Module(reachable(functions)))
