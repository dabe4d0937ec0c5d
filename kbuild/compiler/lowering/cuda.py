"""The passes that only CUDA needs."""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Function, SharedVariable
from kbuild.compiler.ir.types import Array
from kbuild.compiler.lowering.program import DeviceProgram
from kbuild.compiler.optimise.cuda import variants
from kbuild.compiler.passes import lane_masks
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


def make_variants(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if kernel.flat:
            kernel.variants, notes = variants.make_variants(kernel.flat)
            kernel.notes += notes
            kernel.flat = None


def add_lane_masks(program: DeviceProgram) -> None:
    has_waves = OpSearch(lane_masks.is_wave_op)

    def masked(function: Function) -> Function:
        return lane_masks.add_lane_masks(function) if has_waves(function) else function

    for kernel in program.kernels.values():
        kernel.function = masked(kernel.function)
        kernel.variants = [variant._replace(kernel=masked(variant.kernel)) for variant in kernel.variants]
