"""The passes that only CUDA needs."""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.lowering.program import DeviceProgram
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.optimise.cuda import choose, shared_memory, shared_sums
from kbuild.compiler.optimise.cuda import reconverge_loops as reconverging
from kbuild.compiler.optimise.cuda.bundles import bundled
from kbuild.compiler.optimise.cuda.choose_rows import row_schedules
from kbuild.compiler.optimise.cuda.divisions import with_host_divisors, with_multipliers
from kbuild.compiler.optimise.cuda.matrices import with_matrix_helpers
from kbuild.compiler.optimise.cuda.thread_replicas import with_thread_replicas
from kbuild.compiler.optimise.cuda.variants import Variant, apply_schedule
from kbuild.compiler.passes import lane_masks, unswitch
from kbuild.compiler.passes.counted_loops import FindStridedLoops
from kbuild.compiler.passes.sliding_grid import may_slide, with_window
from kbuild.diagnostics import Diagnostic, Note, error


def limit_shared_memory(program: DeviceProgram) -> None:
    shared, most = SharedVariables(), shared_memory.MAX_DYNAMIC_BYTES
    for original, kernel in list(program.kernels.items()):
        variables = shared.of(kernel.function)
        if (needed := shared_memory.dynamic_bytes(variables)) > most:
            limit = f"no GPU allows more than {most:,}"
            refuse_shared_memory(program, original, kernel.function.name, needed, limit)


def refuse_shared_memory(program: DeviceProgram, original: Function, name: str, needed: int, limit: str) -> None:
    """Raises, unless the kernel is a derivative. That is only set aside, since the user may never call it."""
    function, excess = program.kernels[original].function, f"uses {needed:,} bytes of groupshared memory, and {limit}"
    variables = SharedVariables().of(function)
    notes = tuple(Note(f"`{each.name}` takes {shared_memory.size_of(each):,}", each.span) for each in variables)
    if "." not in name:
        raise error(f"`{name}` {excess}", function.span, None, *notes)
    message = f"`{name}` cannot run on CUDA: it {excess}"
    program.warnings.append(Diagnostic(message, function.span, None, notes, "warning"))
    program.set_aside(original, f"it {excess}")


def choose_row_schedules(program: DeviceProgram) -> None:
    for original, kernel in program.kernels.items():
        if kernel.form and kernel.form.uses and not (kernel.spread or choose.uses_tiles(kernel.form)):
            kernel.schedules, notes = row_schedules(kernel.form, is_rare=original in program.stand_ins)
            kernel.notes += notes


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
    for original, kernel in program.kernels.items():
        if kernel.form and kernel.form.uses:
            schedules, notes = choose.choose_schedules(kernel.form, kernel.spread)
            kernel.notes += [] if kernel.schedules else notes
            if any(each.team for each in kernel.schedules):  # these then get only the shortest rows
                kept = [
                    each for each in schedules if original not in program.stand_ins and each.sharing and not each.tiling
                ]
                schedules = [replace(each, loads_ahead=False) for each in kept]
            kernel.schedules += [each for each in schedules if not (each.has_layers and original in program.stand_ins)]


def make_variants(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.variants = list(map(apply_schedule, kernel.schedules))
        kernel.notes += dict.fromkeys(remark for variant in kernel.variants for remark in variant.remarks)
        kernel.form = kernel.spread = None


def lower_matrices(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.rewrite_with_variants(with_matrix_helpers)


def unswitch_optionals(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.rewrite_variants(unswitch.unswitch_optionals)


def multiply_to_divide(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if positions := positions_of(kernel.function):
            kernel.rewrite_with_variants(with_multipliers)
        for at, variant in enumerate(kernel.variants if not positions or positions.has_views else ()):
            function, divisors = with_host_divisors(variant.kernel, kernel.parameter_count)
            kernel.variants[at] = variant._replace(kernel=function, divisors=divisors)


def bundle_calls(program: DeviceProgram) -> None:
    """Only functions of values gain, since calls with views of different shapes could not share a launch."""
    for kernel in program.kernels.values():
        positions, variant = positions_of(kernel.function), next(iter(kernel.variants), None)
        if positions and not positions.has_views and "." not in kernel.function.name and variant:
            if variant.schedule.tiling and not variant.schedule.persistent:
                kernel.variants[0] = variant._replace(bundle=bundled(variant.kernel, list(variant.schedule.layouts)))


def sum_shared_adds(program: DeviceProgram) -> None:
    for kernel in program.kernels.values() if program.options.optimises else ():
        kernel.function = shared_sums.sum_shared_adds(kernel.function)
        kernel.variants = [
            each._replace(kernel=shared_sums.sum_shared_adds(each.kernel, each.schedule.rows is not None))
            for each in kernel.variants
        ]


def add_lane_masks(program: DeviceProgram) -> None:
    has_waves = OpSearch(lane_masks.is_wave_op)

    def masked(function: Function, has_whole_warps: bool = False) -> Function:
        return lane_masks.add_lane_masks(function, has_whole_warps) if has_waves(function) else function

    for kernel in program.kernels.values():
        kernel.function = masked(kernel.function)
        kernel.variants = [
            each._replace(kernel=masked(each.kernel, each.schedule.has_whole_warps)) for each in kernel.variants
        ]


def add_thread_replicas(program: DeviceProgram) -> None:
    for original, kernel in program.kernels.items():
        is_backward = original.name.rpartition(".")[2] in ("bwd", "plain_bwd", "backward")
        if is_backward and may_slide(original, program.options) and (moved := with_thread_replicas(kernel.function)):
            kernel.function, kernel.has_thread_replicas = moved, True


def slide_grid(program: DeviceProgram) -> None:
    for original, kernel in program.kernels.items():
        if may_slide(original, program.options):
            kernel.function = with_window(kernel.function, kernel.has_thread_replicas) or kernel.function


def place_shared_memory(program: DeviceProgram) -> None:
    """It comes last, since other passes know shared variables only by their own op."""
    shared = SharedVariables()
    for kernel in program.kernels.values():
        variables = shared.of(kernel.function)
        if shared_memory.static_bytes(variables) > shared_memory.MAX_STATIC_BYTES:
            kernel.function = shared_memory.in_dynamic_memory(kernel.function, shared)
            kernel.shared_bytes = shared_memory.dynamic_bytes(variables)
        fitted = (_fitted(variant, kernel.shared_bytes, shared) for variant in kernel.variants)
        kernel.variants = [variant for variant in fitted if variant]


def _fitted(variant: Variant, room: int, shared: SharedVariables) -> Variant | None:
    """None if some GPU could run the kernel, which has `room` bytes of dynamic shared memory, but not the variant."""
    if variant.room.needed or variant.room.for_each_warp:  # the host sees whether that fits
        return None if room or variant.shared_bytes else variant
    variables = shared.of(variant.kernel)
    if shared_memory.static_bytes(variables) + variant.shared_bytes <= shared_memory.MAX_STATIC_BYTES:
        return variant
    needed = shared_memory.dynamic_bytes(variables)
    if needed > room or variant.shared_bytes:  # staged rows take all the dynamic memory that a launch has
        return None
    return variant._replace(kernel=shared_memory.in_dynamic_memory(variant.kernel, shared), shared_bytes=needed)
