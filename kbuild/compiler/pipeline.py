"""The compiler from top to bottom. Every function here raises UserError for faults in the user's files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from kbuild.compiler.check.program import check_program
from kbuild.compiler.deep_stack import on_deep_stack
from kbuild.compiler.files import Files
from kbuild.compiler.interface import Interface, describe
from kbuild.compiler.ir.nodes import Function, Module
from kbuild.compiler.ir.printer import print_module
from kbuild.compiler.ir.verifier import is_verifying, verify
from kbuild.compiler.lowering import bounds, common, cpu, cuda, device, scatters
from kbuild.compiler.lowering.program import DeviceProgram, Program
from kbuild.compiler.options import BACKENDS, Backend, BlockOptions, Options
from kbuild.compiler.passes.targets import pick_target
from kbuild.compiler.syntax.dump import dump
from kbuild.compiler.syntax.parser import parse_file
from kbuild.compiler.targets.cfamily.device import DeviceCode
from kbuild.compiler.targets.cpu.kernels import emit_cpu
from kbuild.compiler.targets.gpu.cuda import emit_cuda
from kbuild.compiler.targets.host.printer import emit_host
from kbuild.diagnostics import Diagnostic, Remark, UserError, error

# The passes, in order. A source goes through MODULE_PASSES once, and then through DEVICE_PASSES for each back end.

ELABORATIONS = (
    common.add_plain_kernels,
    scatters.make_scatters_atomic,
    common.differentiate,
    scatters.retry_scatters,
    common.measure_views,
)
SIMPLIFICATIONS = (
    common.localise_statics,
    common.keep_primal,
    common.promote_variables,
    common.find_counted_loops,
    common.remove_dead_zeros,
)
MODULE_PASSES = (
    *ELABORATIONS,
    common.add_plain_backwards,
    *SIMPLIFICATIONS,
    common.add_shortcuts,
    common.find_hazards,
    common.find_covers,
    bounds.find_row_extents,
)

_FOR_ANY_DEVICE = (
    device.pick_target,
    device.specialise_text,
    device.check_warps,
    device.loop_over_tiles,
    device.lower_collectives,
    device.inline_cooperation,
    device.limit_local_memory,
    device.canonicalise,
    device.spread_strided_loops,
    bounds.prove_subscripts,
    device.shorten_subscripts,
    device.loop_over_layers,
    device.watch_races,
    bounds.check_subscripts,
    device.batch_positions,
    device.spread_parallel_loops,
)
DEVICE_PASSES = {
    "cuda": (
        *_FOR_ANY_DEVICE,
        cuda.limit_shared_memory,
        cuda.choose_row_schedules,
        cuda.count_strided_loops,
        cuda.reconverge_loops,
        cuda.choose_schedules,
        cuda.make_variants,
        cuda.lower_matrices,
        cuda.unswitch_optionals,
        cuda.multiply_to_divide,
        cuda.bundle_calls,
        cuda.sum_shared_adds,
        cuda.add_lane_masks,
        cuda.add_thread_replicas,
        cuda.slide_grid,
        cuda.place_shared_memory,
    ),
    "cpu": (*_FOR_ANY_DEVICE, cpu.choose_schedule, cpu.vectorise, cpu.split_at_barriers),
}
_PRINTERS = {"cuda": emit_cuda, "cpu": emit_cpu}

_State = TypeVar("_State", Program, DeviceProgram)


class Checked(NamedTuple):
    interface: Interface
    warnings: tuple[Diagnostic, ...]


class Unit(NamedTuple):
    """What one source becomes. A back end that was not asked for, or that has no kernels, is None."""

    cuda: str | None
    cpu: str | None
    host: str
    checks: str | None  # the source lines that faults name, apart so that moving a line rebuilds no kernel
    interface: Interface
    warnings: tuple[Diagnostic, ...]
    remarks: tuple[Remark, ...]


class Header(NamedTuple):
    text: str
    warnings: tuple[Diagnostic, ...]


def read_program(path: Path, options: Options, files: Files) -> Program:
    """The source as the checker makes it, before any pass."""
    module, warnings = check_program(path, options, files)
    return Program(module, options, list(warnings))


def run_passes(program: _State, passes: Sequence[Callable[[_State], None]]) -> _State:
    for run in passes:
        run(program)
        if is_verifying():
            verify(Module(program.functions()))
    return program


def device_code(program: Program, target: Backend, symbol: str) -> DeviceCode:
    return _PRINTERS[target](run_passes(device.for_device(program, target), DEVICE_PASSES[target]), symbol)


@on_deep_stack
def check_source(path: Path, options: Options, files: Files) -> Checked:
    program = run_passes(read_program(path, options, files), ELABORATIONS)
    return Checked(describe(program.module, "kb", {}), tuple(program.warnings))


@on_deep_stack
def compile_source(path: Path, options: Options, files: Files, symbol: str) -> Unit:
    """`symbol` is a C identifier that no other source of the module has; the unit's link names start with it."""
    program = run_passes(read_program(path, options, files), MODULE_PASSES)
    codes = [device_code(program, target, symbol) if target in options.backends else None for target in BACKENDS]
    on_cuda, on_cpu = codes
    shortcuts = [each.kernel for each in program.shortcuts.values()]
    module, interface = program.module, describe(program.module, symbol, program.covers, shortcuts)
    has_host_code = not all(routine.is_kernel for routine in interface.routines)
    on_host = pick_target(module, "cpu") if has_host_code else module
    host, checks = emit_host(program, on_host, interface, on_cuda, on_cpu)
    return Unit(
        on_cuda.text if on_cuda else None,
        on_cpu.text if on_cpu else None,
        host,
        checks,
        interface,
        tuple(program.warnings),
        (*program.remarks, *(remark for code in codes if code for remark in code.remarks)),
    )


@on_deep_stack
def kernels_of(path: Path, options: Options, files: Files) -> list[Function]:
    return run_passes(read_program(path, options, files), [*ELABORATIONS, *SIMPLIFICATIONS]).kernels()


@on_deep_stack
def compile_header(path: Path, options: Options, files: Files, name: str | None = None) -> Header:
    """Its `[CudaDeviceExport]` functions for hand-written CUDA, in `kbuild::<name>`; by default the file's stem."""
    from kbuild.compiler.lowering.exports import limit_entries, make_entries
    from kbuild.compiler.targets.header.printer import emit_header  # most builds need not import these

    options = options._replace(checked=False, optimise=False, bounds_checks=False, plain_functions=())
    program = read_program(path, options, files)
    exports = make_entries(program)
    run_passes(program, SIMPLIFICATIONS)
    entries = replace(device.for_device(program, "cuda"), is_called=True)
    run_passes(entries, [*_FOR_ANY_DEVICE, cuda.lower_matrices, cuda.add_lane_masks])
    limit_entries(entries, exports)
    return Header(emit_header(entries, exports, name or path.stem), tuple(program.warnings))


def _compile_block(program: Program, options: BlockOptions) -> str:
    from kbuild.compiler.targets.block.printer import emit_block  # builds need not import it

    run_passes(program, [common.differentiate])
    derivatives = {function.name for function in program.functions() if function.derived_from}
    return emit_block(pick_target(run_passes(program, SIMPLIFICATIONS).module, "cpu"), derivatives, options)


@on_deep_stack
def emit_stage(path: Path, stage: str, options: Options, files: Files, block: BlockOptions | None = None) -> str:
    """`stage` is one of `options.STAGES`."""
    if stage == "ast":
        parsed = parse_file(path, options, files)
        if any(diagnostic.severity == "error" for diagnostic in parsed.diagnostics):
            raise UserError(*parsed.diagnostics)
        return dump(parsed.declarations)
    if stage == "ir":
        return emit_ir(path, options, files, _name_of(SIMPLIFICATIONS[-1]))
    if stage == "header":
        return compile_header(path, options, files).text
    if stage == "block":
        return _compile_block(read_program(path, options._replace(plain_functions=()), files), block or BlockOptions())
    unit = compile_source(path, options, files, "kb")
    return {"cuda": unit.cuda, "cpu": unit.cpu, "torch": unit.host}[stage] or ""


@on_deep_stack
def emit_ir(path: Path, options: Options, files: Files, after: str) -> str:
    """The IR as the pass called `after` leaves it."""
    if after not in pass_names():
        raise error(f"there is no pass called `{after}`", None, f"the passes are, in order: {', '.join(pass_names())}")
    program = read_program(path, options, files)
    if after == "check":
        return print_module(program.module)
    for target in BACKENDS:
        if after.startswith(f"{target}."):
            kernels = device.for_device(run_passes(program, MODULE_PASSES), target)
            return _print(run_passes(kernels, list(_up_to(DEVICE_PASSES[target], after.removeprefix(f"{target}.")))))
    return _print(run_passes(program, list(_up_to(MODULE_PASSES, after))))


def _print(program: Program | DeviceProgram) -> str:
    return print_module(Module(program.functions())) + "".join(f"// {line}\n" for line in program.decisions())


def pass_names() -> list[str]:
    of_devices = [f"{target}.{_name_of(run)}" for target, passes in DEVICE_PASSES.items() for run in passes]
    return ["check", *map(_name_of, MODULE_PASSES), *of_devices]


def _name_of(run: Callable[..., None]) -> str:
    return run.__name__.replace("_", "-")


def _up_to(passes: Sequence[Callable[[_State], None]], last: str) -> Iterator[Callable[[_State], None]]:
    for run in passes:
        yield run
        if _name_of(run) == last:
            return
