"""The state that passes hand on to each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from kbuild.compiler.ir.nodes import Function, Module
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.optimise.cpu.vectorise import Vectorised
from kbuild.compiler.optimise.cuda.variants import Variant
from kbuild.compiler.optimise.gradients import Shortcut
from kbuild.compiler.options import Backend, Options
from kbuild.compiler.passes.device_ops import FaultSite
from kbuild.compiler.passes.fission import Schedule
from kbuild.diagnostics import Diagnostic, Note, Remark


@dataclass
class Program:
    """One source's functions, for every back end."""

    module: Module
    options: Options
    warnings: list[Diagnostic] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    shortcuts: dict[Function, Shortcut] = field(default_factory=dict)  # by the backward kernel that each stands for

    def functions(self) -> list[Function]:
        return self.module.functions


@dataclass
class Kernel:
    """One kernel on its way to a back end. Passes fill in the fields, in this order."""

    function: Function
    fault_sites: tuple[FaultSite, ...] = ()
    flat: Function | None = None  # what the optimiser starts from, if it is to run
    variants: list[Variant] = field(default_factory=list)  # on CUDA
    vectorised: Vectorised | None = None  # on the CPU
    # On the CPU, where threads cooperate, these stand for `function` and for the vectorised one.
    schedule: Schedule | None = None
    vector_schedule: Schedule | None = None
    notes: list[Note] = field(default_factory=list)  # for `--explain`

    def forms(self) -> Iterator[Function]:
        yield from self.schedule.regions.values() if self.schedule else [self.function]
        yield from [self.flat] if self.flat else []
        yield from (variant.kernel for variant in self.variants)
        if self.vectorised:
            yield from self.vector_schedule.regions.values() if self.vector_schedule else [self.vectorised.function]


@dataclass
class DeviceProgram:
    """One source's kernels, for one back end. Both tables are keyed by the kernels of the `Program`."""

    target: Backend
    options: Options
    kernels: dict[Function, Kernel]
    unavailable: dict[Function, str] = field(default_factory=dict)  # why each cannot run there

    def functions(self) -> list[Function]:
        return reachable(form for kernel in self.kernels.values() for form in kernel.forms())

    def rewrite(self, rewrite: Callable[[Module], Module]) -> None:
        """Applies a pass over whole modules, which must keep the functions' order."""
        before = self.functions()
        after = dict(zip(before, rewrite(Module(before)).functions, strict=True))
        for kernel in self.kernels.values():
            kernel.function = after[kernel.function]

    def remarks(self) -> Iterable[Remark]:
        place = "on CUDA" if self.target == "cuda" else "on the CPU"
        return [Remark(each.function.name, place, note) for each in self.kernels.values() for note in each.notes]
