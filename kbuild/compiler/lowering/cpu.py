"""The passes that only the CPU needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.lowering.program import DeviceProgram, Kernel
from kbuild.compiler.optimise.cpu import schedule
from kbuild.compiler.optimise.cpu import vectorise as vectoriser
from kbuild.compiler.optimise.cpu.native import NotVectorised
from kbuild.compiler.options import is_forward_mode
from kbuild.compiler.passes.fission import cooperates, fission
from kbuild.diagnostics import Note

MAX_GROUPS = 128  # in a block whose threads cooperate: its 1,024 threads, by eights


def choose_schedule(program: DeviceProgram) -> None:
    for original, kernel in program.kernels.items():
        # Loops over tiles take long to compile, and their time is not in what further copies would speed up.
        if (form := kernel.spread or kernel.form) and not (kernel.had_tiles and original in program.stand_ins):
            with _noting_obstacles(kernel):
                chosen = schedule.choose_schedule(form)
                if kernel.had_tiles:
                    chosen = chosen.with_one_copy()._replace(shortest_row=0)
                elif original in program.stand_ins or is_forward_mode(original.name):  # these seldom run
                    chosen = chosen.with_one_copy()
                kernel.cpu_schedule = chosen


def vectorise(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if kernel.cpu_schedule:
            with _noting_obstacles(kernel):
                kernel.vectorised = vectoriser.vectorise(kernel.cpu_schedule)
                kernel.notes += kernel.vectorised.remarks
        kernel.form = kernel.spread = None


@contextmanager
def _noting_obstacles(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except NotVectorised as obstacle:
        kernel.notes.append(Note(f"not vectorised: {obstacle.reason}", obstacle.span))


def split_at_barriers(program: DeviceProgram) -> None:
    has_cooperation = OpSearch(cooperates)
    for kernel in program.kernels.values():
        if has_cooperation(kernel.function):
            kernel.block_program = fission(kernel.function)
        if kernel.vectorised and has_cooperation(kernel.vectorised.function):
            kernel.vector_program = fission(kernel.vectorised.function, MAX_GROUPS + 1)
