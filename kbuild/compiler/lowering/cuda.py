"""The passes that only CUDA needs."""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, SharedVariable
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.types import Array
from kbuild.compiler.lowering.program import DeviceProgram
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.optimise.cuda import choose
from kbuild.compiler.optimise.cuda import reconverge_loops as reconverging
from kbuild.compiler.optimise.cuda.bundles import bundled
from kbuild.compiler.optimise.cuda.divisions import with_multipliers
from kbuild.compiler.optimise.cuda.variants import apply_schedule
from kbuild.compiler.passes import lane_masks, unswitch
from kbuild.compiler.passes.counted_loops import FindStridedLoops
from kbuild.compiler.passes.sliding_grid import may_slide, with_window
from kbuild.diagnostics import Note, error

MAX_SHARED_BYTES = 48 << 10


def shared_alignment(variable: SharedVariable) -> int:
    """Arrays get enough for wide loads, and for the matrix fragments that CUDA text may load from them."""
    size, natural, _ = types.layout(variable.type)
    return max(natural, min(size & -size, 32)) if isinstance(variable.type, Array) else natural


def limit_shared_memory(program: DeviceProgram) -> None:
    shared = SharedVariables()
    for kernel in program.kernels.values():
        variables = shared.of(kernel.function)
        # ptxas picks their order, so allow for padding after each.
        alignment = max(map(shared_alignment, variables), default=1)
        sizes = {variable: types.layout(variable.type).size for variable in variables}
        needed = sum(size + -size % alignment for size in sizes.values())
        if needed > MAX_SHARED_BYTES:
            name, span = kernel.function.name, kernel.function.span
            message = f"`{name}` uses {needed:,} bytes of groupshared memory, and CUDA allows {MAX_SHARED_BYTES:,}"
            notes = [Note(f"`{variable.name}` takes {size:,}", variable.span) for variable, size in sizes.items()]
            raise error(message, span, None, *notes)


def count_strided_loops(program: DeviceProgram) -> None:
    """nvcc unrolls a loop only if it knows how many iterations there are."""
    for kernel in program.kernels.values():
        if kernel.form and any(op.kind is ops.LOOP for op in kernel.form.facts.sites):
            finder = FindStridedLoops(kernel.form.kernel)
            counted = finder.run()
            if finder.assumed and (flat := canonical(counted)):
                kernel.form = kernel.form.rewritten(flat.function).assuming(finder.condition & flat.condition)


def reconverge_loops(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.form, kernel.spread = (
            form and form.rewritten(reconverging.reconverge_loops(form.kernel)) for form in (kernel.form, kernel.spread)
        )


def choose_schedules(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if kernel.form and kernel.form.uses:
            kernel.schedules, notes = choose.choose_schedules(kernel.form, kernel.spread)
            kernel.notes += notes


def make_variants(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.variants = list(map(apply_schedule, kernel.schedules))
        kernel.notes += dict.fromkeys(remark for variant in kernel.variants for remark in variant.remarks)
        kernel.form = kernel.spread = None


def unswitch_optionals(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.variants = [each._replace(kernel=unswitch.unswitch_optionals(each.kernel)) for each in kernel.variants]


def multiply_to_divide(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if positions_of(kernel.function):
            kernel.function = with_multipliers(kernel.function)
            kernel.variants = [each._replace(kernel=with_multipliers(each.kernel)) for each in kernel.variants]


def bundle_calls(program: DeviceProgram) -> None:
    """Only functions of values gain, since calls with views of different shapes could not share a launch."""
    for kernel in program.kernels.values():
        positions, variant = positions_of(kernel.function), next(iter(kernel.variants), None)
        if positions and not positions.has_views and "." not in kernel.function.name and variant:
            if variant.schedule.tiling and not variant.schedule.persistent:
                kernel.variants[0] = variant._replace(bundle=bundled(variant.kernel, list(variant.schedule.layouts)))


def add_lane_masks(program: DeviceProgram) -> None:
    has_waves = OpSearch(lane_masks.is_wave_op)

    def masked(function: Function) -> Function:
        return lane_masks.add_lane_masks(function) if has_waves(function) else function

    for kernel in program.kernels.values():
        kernel.function = masked(kernel.function)
        kernel.variants = [variant._replace(kernel=masked(variant.kernel)) for variant in kernel.variants]


def slide_grid(program: DeviceProgram) -> None:
    for original, kernel in program.kernels.items():
        if may_slide(original, program.options):
            kernel.function = with_window(kernel.function) or kernel.function
