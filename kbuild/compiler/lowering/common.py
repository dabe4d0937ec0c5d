"""The passes that a module goes through before any back end sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.indices import coverage
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.ir.rewriter import Rewriter, reachable, rewrite_module
from kbuild.compiler.lowering.program import Program
from kbuild.compiler.optimise import gradients, ordering
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.passes import dead_zeros, plain_backward, plain_functions, statics
from kbuild.compiler.passes.counted_loops import FindCountedLoops
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.primal import KeepPrimal
from kbuild.compiler.passes.promote import Promote
from kbuild.compiler.passes.tile_loops import in_loops


def add_plain_kernels(program: Program) -> None:
    program.module = plain_functions.add_kernels(program.module)


def differentiate(program: Program) -> None:
    module = program.module
    if module.differentiable or any(function.derived_from for function in module.functions):
        from kbuild.compiler.autodiff.differentiate import differentiate  # other sources need not import it

        program.module, warnings = differentiate(module, program.options.needs_derivative, program.options.second_order)
        program.warnings += warnings


def measure_views(program: Program) -> None:
    plain_functions.measure_views(program.module)


def add_plain_backwards(program: Program) -> None:
    program.module = plain_backward.add_plain_backwards(program.module, program.options.entry_kernels)
    if program.options.optimises:
        program.module = plain_backward.add_ordered_backwards(program.module, program.options.entry_kernels)


def localise_statics(program: Program) -> None:
    program.module = statics.localise_statics(program.module)


def keep_primal(program: Program) -> None:
    _rewrite(program, KeepPrimal)


def promote_variables(program: Program) -> None:
    _rewrite(program, Promote)


def find_counted_loops(program: Program) -> None:
    if any(op.kind is ops.LOOP for function in program.functions() for op in function.body.walk()):
        _rewrite(program, FindCountedLoops)


def remove_dead_zeros(program: Program) -> None:
    program.module = dead_zeros.remove_dead_zeros(program.module)


def add_shortcuts(program: Program) -> None:
    if program.options.optimises:
        entry_kernels = program.options.entry_kernels
        program.module, program.shortcuts, remarks = gradients.add_shortcuts(program.module, entry_kernels)
        program.remarks += remarks


def find_hazards(program: Program) -> None:
    program.hazards = {
        kernel: ordering.find_hazards(*in_loops([kernel], ops.LAYER_OPS)) for kernel in program.kernels()
    }


def find_covers(program: Program) -> None:
    for kernel in program.kernels():
        is_launched = "." not in kernel.name and program.options.is_entry_kernel(kernel.name)
        if is_launched and (flat := canonical(kernel, keep_returns=True)):
            program.covers[kernel] = coverage.find_covers(flat)


def _rewrite(program: Program, rewriter: Callable[[Function, dict[Function, Function]], Rewriter]) -> None:
    """Rewrites each function, and then removes what that left unused."""
    module, effects = rewrite_module(program.module, rewriter), Effects()
    for function in module.functions:
        remove_dead_code(function, effects)
    program.module = replace(module, functions=reachable(each for each in module.functions if each.exported))
