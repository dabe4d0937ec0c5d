"""Wraps each `[CudaDeviceExport]` function, and each of its derivatives, in a kernel that the passes can take."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.autodiff.differentiate import differentiate
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.aggregates import converted
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, FunctionKind, Module, Region, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import VOID, Type
from kbuild.compiler.lowering.cuda import refuse_shared_memory
from kbuild.compiler.lowering.program import DeviceProgram, Program
from kbuild.compiler.optimise.cuda.shared_memory import MAX_STATIC_BYTES, static_bytes
from kbuild.diagnostics import error

DIRECTIONS: tuple[Direction, ...] = ("fwd", "bwd")
_UNEXPORTABLE = {
    ops.STATIC: "use a `static` variable, which only a Slang kernel can hold",
    **dict.fromkeys([ops.ALLOCATE, ops.ALLOCATE_LIKE, ops.DISPATCH], "do the work of host code"),
}


class _Parameter(NamedTuple):
    name: str
    type: Type
    mode: str  # "in", "out" or "inout"


class Export(NamedTuple):
    """`entry` takes the parameters, by address where they are not `in`, and then the address of any result."""

    primal: Function
    direction: Direction | None
    parameters: list[_Parameter]
    result: Type
    entry: Function


def make_entries(program: Program) -> list[Export]:
    """Replaces the module, as the checker made it, by a differentiated one whose kernels are the exports' entries."""
    unexportable = OpSearch(lambda op: op.kind in _UNEXPORTABLE)
    exports: list[Export] = []
    for function in program.module.device_exports:
        if op := unexportable.first(function):
            raise error(f"`{function.name}` is a `[CudaDeviceExport]`, so it cannot {_UNEXPORTABLE[op.kind]}", op.span)
        for direction in (None, *DIRECTIONS) if calculus.calculus_of(function).differentiable else (None,):
            exports.append(_export(function, direction, f"entry_{len(exports)}"))
    primals, forwards, backwards = (
        [each.entry for each in exports if each.direction == d] for d in (None, *DIRECTIONS)
    )
    program.module, warnings = differentiate(Module(reachable(primals)), lambda name: True, (), forwards, backwards)
    program.warnings += warnings
    return exports


def limit_entries(entries: DeviceProgram, exports: list[Export]) -> None:
    """Their shared memory stays static, since the dynamic kind belongs to the hand-written kernel and its launch."""
    shared, by_entry = SharedVariables(), {each.entry.name: each for each in exports}
    for original, kernel in list(entries.kernels.items()):
        if (needed := static_bytes(shared.of(kernel.function))) > MAX_STATIC_BYTES:
            export = by_entry[original.name]
            name = f"{export.primal.name}.{export.direction}" if export.direction else export.primal.name
            refuse_shared_memory(entries, original, name, needed, f"a header allows {MAX_STATIC_BYTES:,}")


def _parameters(function: Function, direction: Direction | None) -> dict[tuple[int | None, bool], _Parameter]:
    """By the primal's parameter, None for its result, and whether this is the derivative of it."""
    ports = {port.parameter: port for port in (*calculus.inputs(function), *calculus.outputs(function))}
    found: dict[tuple[int | None, bool], _Parameter] = {}
    for index, mode in (*enumerate(calculus.calculus_of(function).modes), (None, "out")):
        port = ports.get(index)
        if port and index is not None and not (direction == "bwd" and mode == "out"):
            found[index, False] = _Parameter(port.name or "unnamed", port.type, "in" if direction == "bwd" else mode)
        if port and port.active and direction:
            flow = {"in": "out", "out": "in"}.get(mode, mode) if direction == "bwd" else mode
            found[index, True] = _Parameter(f"d_{port.name}", port.type, flow)
    return found


def _export(function: Function, direction: Direction | None, symbol: str) -> Export:
    parameters = _parameters(function, direction)
    result = VOID if direction == "bwd" else function.result
    taken = parameters | ({} if result is VOID else {(None, False): _Parameter("result", result, "out")})
    values = {
        key: Value(each.type if each.mode == "in" else types.pointer(each.type), each.name)
        for key, each in taken.items()
    }
    entry = Function(symbol, Region(*values.values()), VOID, FunctionKind.KERNEL, True, function.span)
    builder = Builder(entry)
    if direction is None:
        for returned in builder.call(function, *entry.parameters[: len(parameters)]):
            builder.store(values[None, False], returned)
    else:
        inputs, outputs = calculus.inputs(function), calculus.outputs(function)
        seeded, derived = (inputs, outputs) if direction == "fwd" else (outputs, inputs)
        read = [(port.parameter, False) for port in inputs] + [
            (port.parameter, True) for port in calculus.active(seeded)
        ]
        written = [(port.parameter, False) for port in outputs if direction == "fwd"]
        written += [(port.parameter, True) for port in calculus.active(derived)]
        arguments = [values[key] if taken[key].mode == "in" else builder.load(values[key]) for key in read]
        arguments[len(inputs) :] = [calculus.widened(builder, seed) for seed in arguments[len(inputs) :]]
        for key, value in zip(written, calculus.call_derivative(builder, function, direction, arguments), strict=True):
            builder.store(values[key], converted(builder, value, taken[key].type))
    builder.op(ops.RETURN)
    return Export(function, direction, list(parameters.values()), result, entry)
