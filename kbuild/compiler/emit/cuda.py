"""Kernels as CUDA."""

from __future__ import annotations

from kbuild.compiler.analysis.holding import Holding
from kbuild.compiler.emit.c_expressions import combiner
from kbuild.compiler.emit.c_printer import Context
from kbuild.compiler.emit.c_syntax import Expression, address_of, call
from kbuild.compiler.emit.cuda_variants import describe_variant
from kbuild.compiler.emit.device import DeviceCode, DeviceVariant
from kbuild.compiler.emit.device_printer import DevicePrinter, verify_functions
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import ConstantAggregate, Function, Module, Op, SharedVariable
from kbuild.compiler.ir.types import Array, Type
from kbuild.compiler.optimise.cuda.geometry import WARPS
from kbuild.compiler.optimise.cuda.gpu_ops import WARP, Helper
from kbuild.compiler.optimise.cuda.variants import make_variants
from kbuild.compiler.options import Options
from kbuild.compiler.passes.device_ops import FaultSite
from kbuild.compiler.passes.lane_masks import add_lane_masks, is_wave_op
from kbuild.diagnostics import Note, error

MAX_SHARED_BYTES = 48 << 10

_MAX_ASSIGNED_CONSTANTS = 1024  # nvcc makes a store of each, in quadratic time
_LAUNCH = {
    ops.THREAD_INDEX: "threadIdx",
    ops.BLOCK_INDEX: "blockIdx",
    ops.BLOCK_SIZE: "blockDim",
    ops.GRID_SIZE: "gridDim",
}
_INTRINSICS = {ops.BARRIER: "__syncthreads", ops.WAVE_SYNC: "__syncwarp", ops.WAVE_BALLOT: "__ballot_sync"}


def emit_cuda(module: Module, options: Options, symbol: str) -> DeviceCode:
    return CudaPrinter(options, symbol).emit(module)


def _alignment(variable: SharedVariable) -> int:
    """Arrays get enough for wide loads, and for the matrix fragments that CUDA text may load from them."""
    size, natural, _ = types.layout(variable.type)
    return max(natural, min(size & -size, 32)) if isinstance(variable.type, Array) else natural


def _check_shared_memory(kernel: Function, variables: list[SharedVariable]) -> None:
    # ptxas picks their order, so allow for padding after each.
    alignment = max(map(_alignment, variables), default=1)
    sizes = [types.layout(variable.type).size for variable in variables]
    if (needed := sum(size + -size % alignment for size in sizes)) > MAX_SHARED_BYTES:
        raise error(
            f"`{kernel.name}` uses {needed:,} bytes of groupshared memory, and CUDA allows {MAX_SHARED_BYTES:,}",
            kernel.span,
            None,
            *(Note(f"`{each.name}` takes {size:,}", each.span) for each, size in zip(variables, sizes, strict=True)),
        )


class CudaPrinter(DevicePrinter):
    target = "cuda"
    place = "on CUDA"
    context = Context("kb::Fault*", "fault")
    # Nothing else is linked with a fatbin, and nvcc would name an unnamed namespace after the file's path.
    namespace = ("namespace slang {", "}  // namespace slang")
    math_prefix = "::"
    signed_overflow_wraps = False
    table_qualifier = "__device__ const"

    def __init__(self, options: Options, symbol: str) -> None:
        super().__init__(options, symbol)
        self._waves = Holding(is_wave_op)
        self._shared: dict[SharedVariable, Expression] = {}

    def needs_inlining(self, op: Op) -> bool:
        return is_wave_op(op)

    def unroll_pragma(self, count: int) -> str:
        return f"#pragma unroll {count}" if count else "#pragma unroll"

    def kernel(self, kernel: Function, symbol: str, sites: tuple[FaultSite, ...]) -> list[str]:
        _check_shared_memory(kernel, list(self.shared_variables(kernel)))
        return self._global_function(kernel, symbol, sites)

    def variants(self, kernel: Function, symbol: str, lines: list[str]) -> tuple[DeviceVariant, ...]:
        if kernel not in self.optimised:
            return ()
        variants, remarks = make_variants(kernel)
        self.remark(kernel, remarks)
        described = []
        for variant in variants:
            verify_functions([variant.kernel])
            described.append(describe_variant(variant, f"{variant.name}_{symbol}"))
            bounds = f"__launch_bounds__({WARP * WARPS}) " * bool(variant.tiling)
            lines += self._global_function(variant.kernel, bounds + described[-1].symbol, ())
        return tuple(described)

    def _global_function(self, kernel: Function, symbol: str, sites: tuple[FaultSite, ...]) -> list[str]:
        if self._waves(kernel):
            kernel = add_lane_masks(kernel)
            verify_functions([kernel])
        self.define_callees(kernel)
        # Without __grid_constant__, a reference to a parameter makes each thread copy it.
        parameters = self.begin(kernel, large="const __grid_constant__ {}")
        hidden = [" ".join(self.context)] if sites else []
        return self.finish(kernel, f'extern "C" __global__ void {symbol}', parameters + hidden)

    def shared_place(self, variable: SharedVariable) -> Expression:
        if variable not in self._shared:
            type, name = self.type(variable.type), self.declarations.names.claim(variable.name)
            self.declarations.lines += [f"__shared__ __align__({_alignment(variable)}) {type} {name};", ""]
            self._shared[variable] = Expression(f"slang::{name}")
        return self._shared[variable]

    def expression(self, op: Op) -> Expression:
        if op.kind in _LAUNCH:
            return Expression(f"{_LAUNCH[op.kind]}.{'xyz'[op.attribute]}")
        if op.kind in _INTRINSICS:
            return call(_INTRINSICS[op.kind], self.operands(op))
        if op.kind is ops.WHOLE_WARP:
            return call("__all_sync", ["~0u", *self.operands(op)])
        if isinstance(op.attribute, Helper):
            self.include("cuda_replicas.h" if op.attribute.name == "own_replica" else "cuda_sums.h")
            listed = ", ".join(
                self.type(each) if isinstance(each, Type) else str(each) for each in op.attribute.arguments
            )
            return call(f"kb::{op.attribute.name}{f'<{listed}>' * bool(listed)}", self.operands(op))
        if op.kind is ops.STORE and isinstance(table := op.operands[1], ConstantAggregate):
            if table.leaves > _MAX_ASSIGNED_CONSTANTS:
                place, source = self.operands(op)
                return call("::memcpy", [place, address_of(source), f"sizeof({source})"])
        if op.kind is ops.FENCE:
            return call("__threadfence_block" if op.attribute == "block" else "__threadfence", [])
        if is_wave_op(op):
            self.include("cuda_waves.h")
            arguments = f"<{combiner(op.attribute)}>" if op.attribute else ""
            return call(f"kb::{op.kind.name}{arguments}", self.operands(op))
        return super().expression(op)
