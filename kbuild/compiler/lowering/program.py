"""The state that passes hand on to each other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from kbuild.compiler.analysis.paths import TensorPath, name_at
from kbuild.compiler.bounds.names import FaultSites
from kbuild.compiler.bounds.verdict import Verdict
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import Term
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.optimise.cpu import schedule as cpu
from kbuild.compiler.optimise.cpu.vectorise import Vectorised
from kbuild.compiler.optimise.cuda import schedule as cuda
from kbuild.compiler.optimise.cuda.variants import Variant
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.gradients import Shortcut
from kbuild.compiler.optimise.ordering import Hazard
from kbuild.compiler.options import Backend, Options
from kbuild.compiler.passes.fission import BlockProgram
from kbuild.diagnostics import Diagnostic, Note, Remark, Span


@dataclass
class Program:
    """One source's functions, for every back end."""

    module: Module
    options: Options
    warnings: list[Diagnostic] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    open_updates: set[Span | None] = field(default_factory=set)  # of tensors' elements, which may yet become atomic
    derived_updates: set[Span | None] = field(default_factory=set)  # those that kbuild's derivatives pass through
    shortcuts: dict[Function, Shortcut] = field(default_factory=dict)  # by the backward kernel that each stands for
    hazards: dict[Function, list[Hazard]] = field(default_factory=dict)  # of each kernel
    covers: dict[Function, dict[TensorPath, Term]] = field(default_factory=dict)  # of each entry point's kernel
    fault_sites: FaultSites = field(default_factory=FaultSites)  # of both back ends

    def functions(self) -> list[Function]:
        return self.module.functions

    def kernels(self) -> list[Function]:
        return [function for function in self.functions() if function.kind is FunctionKind.KERNEL]

    def decisions(self) -> Iterator[str]:
        """What passes have found that the IR does not show."""
        for kernel, hazards in self.hazards.items():
            yield from (f"{kernel}: {hazard.reason}, unless {hazard.is_safe}" for hazard in hazards)
        for kernel, covers in self.covers.items():
            yield from (f"{kernel} writes all of `{name_at(kernel, path)}` if {term}" for path, term in covers.items())
        for kernel in self.kernels():
            positions = positions_of(kernel)
            for row, (_, stops) in positions.extents.items() if positions and "." not in kernel.name else ():
                sizes = " or ".join(f"{name}.shape[{at}]" for name, at in stops)
                yield f"{kernel} uses dimension {row[1]} of `{row[0]}` only up to {sizes}"


@dataclass
class Kernel:
    """One kernel on its way to a back end. Passes fill in the fields, in this order."""

    function: Function
    parameter_count: int  # that the user's kernel has, before passes add their own
    had_tiles: bool = False  # which are now loops
    canonical: Facts | None = None
    form: Form | None = None  # what the optimiser starts from, if it is to run
    spread: Form | None = None  # the same, with the iterations of strided loops as threads
    verdict: Verdict | None = None  # on a launch, if bounds are checked
    schedules: list[cuda.Schedule] = field(default_factory=list)  # on CUDA
    variants: list[Variant] = field(default_factory=list)  # on CUDA
    shared_bytes: int = 0  # of dynamic shared memory, on CUDA
    has_thread_replicas: bool = False  # on CUDA
    cpu_schedule: cpu.Schedule | None = None
    vectorised: Vectorised | None = None  # on the CPU
    # On the CPU, where threads cooperate, these stand for `function` and for the vectorised one.
    block_program: BlockProgram | None = None
    vector_program: BlockProgram | None = None
    notes: list[Note] = field(default_factory=list)  # for `--explain`

    def rewrite_variants(self, rewrite: Callable[[Function], Function]) -> None:
        self.variants = [each._replace(kernel=rewrite(each.kernel)) for each in self.variants]

    def rewrite_with_variants(self, rewrite: Callable[[Function], Function]) -> None:
        self.function = rewrite(self.function)
        self.rewrite_variants(rewrite)

    def forms(self) -> Iterator[Function]:
        yield from self.block_program.regions.values() if self.block_program else [self.function]
        yield from (form.kernel for form in (self.form, self.spread) if form)
        yield from (variant.kernel for variant in self.variants)
        yield from (variant.bundle.kernel for variant in self.variants if variant.bundle)
        if self.vectorised:
            yield from self.vector_program.regions.values() if self.vector_program else [self.vectorised.function]
        if self.vectorised and self.vectorised.along_rows:
            yield self.vectorised.along_rows.function
        if self.vectorised and self.vectorised.segments:
            yield from (self.vectorised.segments.start, self.vectorised.segments.kernel)


@dataclass
class DeviceProgram:
    """One source's kernels, for one back end. Both tables are keyed by the kernels of the `Program`."""

    target: Backend
    options: Options
    kernels: dict[Function, Kernel]
    fault_sites: FaultSites
    warnings: list[Diagnostic]
    unavailable: dict[Function, str] = field(default_factory=dict)  # why each cannot run there
    stand_ins: Collection[Function] = ()  # the backward kernels that run only where their shortcuts cannot
    is_called: bool = False  # its kernels stand for a header's functions, whose arguments differ between threads

    def functions(self) -> list[Function]:
        return reachable(form for kernel in self.kernels.values() for form in kernel.forms())

    def decisions(self) -> Iterator[str]:
        """What passes have chosen that the IR does not show."""
        for kernel in self.kernels.values():
            schedules = [*kernel.schedules, *filter(None, [kernel.cpu_schedule])]
            yield from (f"{kernel.function}: {schedule}" for schedule in schedules)
            if kernel.verdict:
                yield f"{kernel.function} needs no other checks if {kernel.verdict.is_proved}"

    def set_aside(self, original: Function, reason: str) -> None:
        """A launch of the kernel on this back end will raise."""
        self.unavailable[original] = reason
        del self.kernels[original]

    def rewrite(self, rewrite: Callable[[Module], Module]) -> None:
        """Applies a pass over whole modules, which must keep the functions' order."""
        before = self.functions()
        after = dict(zip(before, rewrite(Module(before)).functions, strict=True))
        for kernel in self.kernels.values():
            kernel.function = after[kernel.function]

    def remarks(self) -> Iterable[Remark]:
        place = "on CUDA" if self.target == "cuda" else "on the CPU"
        return [Remark(each.function.name, place, note) for each in self.kernels.values() for note in each.notes]
