"""The passes that only the CPU needs."""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.lowering.program import DeviceProgram
from kbuild.compiler.optimise.cpu import vectorise as vectoriser
from kbuild.compiler.optimise.cpu.native import NotVectorised
from kbuild.compiler.passes.fission import cooperates, fission
from kbuild.diagnostics import Note

MAX_GROUPS = 128  # in a block whose threads cooperate: its 1,024 threads, by eights


def vectorise(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if not kernel.flat:
            continue
        try:
            kernel.vectorised = vectoriser.vectorise(kernel.flat)
            kernel.notes += kernel.vectorised.remarks
        except NotVectorised as obstacle:
            kernel.notes.append(Note(f"not vectorised: {obstacle.reason}", obstacle.span))
        kernel.flat = None


def split_at_barriers(program: DeviceProgram) -> None:
    has_cooperation = OpSearch(cooperates)
    for kernel in program.kernels.values():
        if has_cooperation(kernel.function):
            kernel.schedule = fission(kernel.function)
        if kernel.vectorised and has_cooperation(kernel.vectorised.function):
            kernel.vector_schedule = fission(kernel.vectorised.function, MAX_GROUPS + 1)
