"""Kernels as CUDA."""

from __future__ import annotations

from kbuild.compiler.indices.ranges import MAX_BLOCK
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import ConstantAggregate, Function, Op, SharedVariable, Value, Zero
from kbuild.compiler.ir.types import Type
from kbuild.compiler.lowering.program import DeviceProgram, Kernel
from kbuild.compiler.optimise.cuda.gpu_ops import MAP_FRAGMENTS, Helper, Instance
from kbuild.compiler.optimise.cuda.shared_memory import shared_alignment
from kbuild.compiler.passes.device_ops import CHECK_INDEX
from kbuild.compiler.passes.lane_masks import is_wave_op
from kbuild.compiler.targets.cfamily.device import DeviceCode, DeviceKernel
from kbuild.compiler.targets.cfamily.device_printer import DevicePrinter
from kbuild.compiler.targets.cfamily.printer import Context
from kbuild.compiler.targets.cfamily.syntax import Expression, address_of, call
from kbuild.compiler.targets.gpu.variants import describe_variant

_MAX_ASSIGNED_CONSTANTS = 1024  # nvcc makes a store of each, in quadratic time
_LAUNCH = {
    ops.THREAD_INDEX: "threadIdx",
    ops.BLOCK_INDEX: "blockIdx",
    ops.BLOCK_SIZE: "blockDim",
    ops.GRID_SIZE: "gridDim",
}
_INTRINSICS = {ops.BARRIER: "__syncthreads", ops.WAVE_SYNC: "__syncwarp", ops.WAVE_BALLOT: "__ballot_sync"}
_HELPER_HEADERS = {"own_replica": "cuda/replicas.h", "draws_for": "common/random.h", "dynamic_shared": "cuda/shared.h"}
_HELPER_HEADERS |= dict.fromkeys(["over_team", "over_teams", "team_barrier"], "cuda/teams.h")
_HELPER_HEADERS |= {"quotients": "cuda/quotients.h", "in_thread_replica": "cuda/replicas.h"}
_HELPER_HEADERS |= dict.fromkeys(
    ["multiply", "flip", "read_tile", "write_tile", "read_array", "fetch_tile"], "cuda/matrices.h"
)
_HELPER_HEADERS |= {"clear_workspace": "cuda/layers.h"}


def emit_cuda(program: DeviceProgram, symbol: str) -> DeviceCode:
    return CudaPrinter(program).emit(symbol)


class CudaPrinter(DevicePrinter):
    context = Context("void*", "faults")
    # Nothing else is linked with a fatbin, and nvcc would name an unnamed namespace after the file's path.
    namespace = ("namespace slang {", "}  // namespace slang")
    math_prefix = "::"
    signed_overflow_wraps = False
    table_qualifier = "__device__ const"

    def __init__(self, program: DeviceProgram) -> None:
        super().__init__(program)
        self._shared: dict[SharedVariable, Expression] = {}

    def type(self, type: Type) -> str:
        if isinstance(type, Instance):
            return self.instantiated(f"kb::{type.template}", type.arguments)
        return super().type(type)

    def value(self, value: Value) -> Expression:
        is_nothing = isinstance(value, Zero) and isinstance(value.type, Instance)
        return Expression(f"{self.type(value.type)}{{}}") if is_nothing else super().value(value)

    def unroll_pragma(self, count: int) -> str:
        return f"#pragma unroll {count}" if count else "#pragma unroll"

    def kernel(self, kernel: Kernel, symbol: str) -> DeviceKernel:
        count, has_checks = kernel.parameter_count, self.needs_context(kernel.function)
        # Checks take registers. They must not make a block too large for the kernel that all variants fall back on.
        bounds = f"__launch_bounds__({MAX_BLOCK}) " if has_checks and kernel.variants else ""
        takes_more = has_checks or len(kernel.function.parameters) > count
        self._global_function(kernel.function, bounds + symbol, count if takes_more else None)
        described = []
        for variant in kernel.variants:
            described.append(describe_variant(variant, f"{variant.schedule.name}_{symbol}"))
            bounds = f"__launch_bounds__({most}) " if (most := variant.schedule.most_threads) else ""
            self._global_function(variant.kernel, bounds + described[-1].symbol, count)
            if variant.bundle:
                self._global_function(variant.bundle.kernel, f"{bounds}bundled_{described[-1].symbol}", count)
        return DeviceKernel(symbol, kernel.verdict, tuple(described), kernel.shared_bytes, kernel.has_thread_replicas)

    def _global_function(self, kernel: Function, symbol: str, faults_at: int | None) -> None:
        """`faults_at` is the position of the pointer for its faults, if it takes one."""
        self.define_callees(kernel)
        # Without __grid_constant__, a reference to a parameter makes each thread copy it.
        parameters = self.begin(kernel, large="const __grid_constant__ {}")
        if faults_at is not None:
            parameters.insert(faults_at, " ".join(self.context))
        self.kernel_lines += self.finish(kernel, f'extern "C" __global__ void {symbol}', parameters)

    def _shared_place(self, variable: SharedVariable) -> Expression:
        if variable not in self._shared:
            type, name = self.type(variable.type), self.declarations.names.claim(variable.name)
            self.declarations.lines += [f"__shared__ __align__({shared_alignment(variable)}) {type} {name};", ""]
            self._shared[variable] = Expression(f"slang::{name}")
        return self._shared[variable]

    def uses_context(self, op: Op) -> bool:
        return op.kind is CHECK_INDEX

    def expression(self, op: Op) -> Expression:
        if op.kind is CHECK_INDEX:
            self.include("cuda/checks.h")
            stopping = "record_index" if self.program.options.checked else "check_index"
            function = stopping if op.attribute.stops else "tolerate_index"
            return call(f"kb::{function}", ["faults", str(op.attribute.site), *self.operands(op)])
        if op.kind is ops.SHARED:
            return address_of(self._shared_place(op.attribute))
        if op.kind in _LAUNCH:
            return Expression(f"{_LAUNCH[op.kind]}.{'xyz'[op.attribute]}")
        if op.kind in _INTRINSICS:
            return call(_INTRINSICS[op.kind], self.operands(op))
        if op.kind is MAP_FRAGMENTS:
            return self.mapping(op)
        if op.kind is ops.WHOLE_WARP:
            return call("__all_sync", ["~0u", *self.operands(op)])
        if isinstance(op.attribute, Helper):
            self.include(_HELPER_HEADERS.get(op.attribute.name, "cuda/sums.h"))
            return call(self.instantiated(f"kb::{op.attribute.name}", op.attribute.arguments), self.operands(op))
        if op.kind is ops.STORE and isinstance(op.operands[1], ConstantAggregate):
            if op.operands[1].leaves > _MAX_ASSIGNED_CONSTANTS:
                place, source = self.operands(op)
                return call("::memcpy", [place, address_of(source), f"sizeof({source})"])
        if op.kind is ops.FENCE:
            return call("__threadfence_block" if op.attribute == "block" else "__threadfence", [])
        if is_wave_op(op):
            self.include("cuda/waves.h")
            return call(self.wave_function(f"kb::{op.kind.name}", op.attribute), self.operands(op))
        return super().expression(op)
