"""The passes that kernels go through for either back end."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from kbuild.compiler.analysis.local_memory import LocalMemory
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.shared_variables import SharedVariables
from kbuild.compiler.bounds.shared_races import WatchRaces, may_access_shared_memory
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Module, OpKind, Value
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.rewriter import callees
from kbuild.compiler.ir.types import Pointer
from kbuild.compiler.lowering.program import DeviceProgram, Kernel, Program
from kbuild.compiler.optimise import budget
from kbuild.compiler.optimise.canonical import MAX_OPS, canonical
from kbuild.compiler.optimise.form import Form, form_of
from kbuild.compiler.optimise.narrowing import ShortenSubscripts, has_long_subscript
from kbuild.compiler.optimise.parallel_loops import with_loops_as_threads
from kbuild.compiler.optimise.strided_loops import spread_loops
from kbuild.compiler.options import Backend, is_forward_mode
from kbuild.compiler.passes import collectives, targets, tile_loops
from kbuild.compiler.passes.batching import batched, batched_term
from kbuild.compiler.passes.fission import cooperates
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.lane_masks import is_wave_op
from kbuild.compiler.passes.tidy import tidy
from kbuild.compiler.passes.whole_warps import with_whole_warps
from kbuild.diagnostics import Note


def for_device(program: Program, target: Backend) -> DeviceProgram:
    kernels = {each: Kernel(each, len(each.parameters)) for each in program.kernels()}
    summing = [each.summing for each in program.shortcuts.values() if each.summing and target != "cuda"]
    stand_ins = [each for each in program.shortcuts if positions_of(each) or each.name.endswith(".plain_bwd")]
    found = DeviceProgram(target, program.options, kernels, program.fault_sites, program.warnings, stand_ins=stand_ins)
    for kernel in summing:
        found.set_aside(kernel, "it is only for CUDA")
    return found


def pick_target(program: DeviceProgram) -> None:
    """Also sets aside the kernels that then cannot run."""
    program.rewrite(lambda module: targets.pick_target(module, program.target))
    obstacles = targets.Obstacles(program.target)
    for original, kernel in list(program.kernels.items()):
        if reason := obstacles.reason(kernel.function):
            program.set_aside(original, reason)


def specialise_text(program: DeviceProgram) -> None:
    """Inlines `__intrinsic_asm` where it can then see a constant as a literal, or what a pointer points to."""
    has_text = OpSearch(lambda op: op.kind is ops.TEXT)

    def gains(callee: Function, arguments: Sequence[Value]) -> bool:
        telling = any(isinstance(each, Constant) or isinstance(each.type, Pointer) for each in arguments)
        return telling and has_text(callee)

    def specialised(module: Module) -> Module:
        inliner = Inliner(gains)
        done: dict[Function, Function] = {}
        for function in module.functions:
            done[function] = inliner.inline(function, done) if has_text(function) else function
        return replace(module, functions=list(done.values()))

    program.rewrite(specialised)


def check_warps(program: DeviceProgram) -> None:
    has_matrices = OpSearch(lambda op: op.kind in ops.MATRIX_OPS)
    inliner = Inliner(lambda callee, arguments: has_matrices(callee))
    for kernel in program.kernels.values():
        if has_matrices(kernel.function):
            flat = tidy(inliner.inline(kernel.function))
            kernel.function = with_whole_warps(flat, program.is_called) if program.options.checks_bounds else flat


def loop_over_tiles(program: DeviceProgram) -> None:
    """Only for the CPU. CUDA keeps its tiles for the tensor cores."""
    if program.target == "cpu":
        _in_loops(list(program.kernels.values()), tile_loops.EVERY_KIND)


def loop_over_layers(program: DeviceProgram) -> None:
    """In the kernel as it was written, each thread works out its own products."""
    has_layers = OpSearch(lambda op: op.kind in ops.LAYER_OPS)
    _in_loops([each for each in program.kernels.values() if has_layers(each.function)], (ops.MAP, *ops.LAYER_OPS))


def _in_loops(kernels: list[Kernel], kinds: Collection[OpKind]) -> None:
    for kernel, function in zip(kernels, tile_loops.in_loops([each.function for each in kernels], kinds), strict=True):
        kernel.function, kernel.had_tiles = function, function is not kernel.function


def lower_collectives(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        kernel.function = collectives.lower_collectives(kernel.function, program.is_called)


def inline_cooperation(program: DeviceProgram) -> None:
    """Brings into each kernel's own body the ops that later passes must find there."""
    is_needed = is_wave_op if program.target == "cuda" else cooperates
    wanted = OpSearch(lambda op: is_needed(op) or (_watches_races(program) and may_access_shared_memory(op)))
    inliner = Inliner(lambda callee, arguments: wanted(callee))
    for kernel in program.kernels.values():
        if any(map(wanted, callees(kernel.function))):
            kernel.function = inliner.inline(kernel.function)


def _watches_races(program: DeviceProgram) -> bool:
    return program.options.checked and program.target == "cpu"


def limit_local_memory(program: DeviceProgram) -> None:
    memory = LocalMemory()
    for kernel in program.kernels.values():
        memory.check(kernel.function)


def canonicalise(program: DeviceProgram) -> None:
    """The kernels that get no canonical form stay as they were written."""
    options, on_cuda = program.options, program.target == "cuda"
    affordable = budget.within_budget(kernel.function for kernel in program.kernels.values())
    for kernel in program.kernels.values():
        function = kernel.function
        # Few use a `.fwd` on CUDA, and every build would pay for its variants.
        is_optimised = options.optimises and not (on_cuda and is_forward_mode(function.name))
        why = f"its file's kernels have more than {budget.MAX_OPS_A_FILE:,} operations, so split the file"
        if function in affordable and (is_optimised or options.checks_bounds):
            kernel.canonical = canonical(function, keep_returns=not (on_cuda and is_optimised))
            why = f"it has more than {MAX_OPS:,} operations"
        if kernel.canonical and is_optimised:
            kernel.form = form_of(kernel.canonical)
            why = "it reaches memory through pointers or CUDA text, or chooses among tensors at run time"
        if is_optimised and kernel.form is None:
            kernel.notes.append(Note(f"not optimised: {why}", function.span))


def spread_strided_loops(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if kernel.form:
            kernel.spread = spread_loops(kernel.form, keep_returns=program.target == "cpu")


def shorten_subscripts(program: DeviceProgram) -> None:
    def shortened(form: Form | None) -> Form | None:
        if form is None or not any(map(has_long_subscript, form.facts.sites)):
            return form
        flat = canonical(ShortenSubscripts(form.kernel, {}).run(), keep_returns=program.target == "cpu")
        return form.rewritten(flat.function).assuming(flat.condition) if flat else form

    for kernel in program.kernels.values():
        kernel.form, kernel.spread = shortened(kernel.form), shortened(kernel.spread)


def watch_races(program: DeviceProgram) -> None:
    shared = SharedVariables()
    for kernel in program.kernels.values():
        if _watches_races(program) and shared.of(kernel.function):
            kernel.function = WatchRaces(kernel.function, program.fault_sites).run()


def batch_positions(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if not (positions := positions_of(kernel.function)):
            continue
        kernel.function, kernel.spread = batched(kernel.function, with_replicas=True), None
        if one := kernel.form:
            flat = canonical(batched(one.kernel), keep_returns=program.target == "cpu")
            form = form_of(flat) if flat else None
            kernel.form = form and form.assuming(batched_term(one.condition, positions))


def spread_parallel_loops(program: DeviceProgram) -> None:
    for kernel in program.kernels.values():
        if kernel.form and positions_of(kernel.function):
            kernel.form = with_loops_as_threads(kernel.form, may_reorder=program.target == "cuda")
        if any(form and form.facts.threads for form in (kernel.form, kernel.spread)):
            kernel.notes.append(Note("each iteration of its outer loops runs as a thread", kernel.function.span))
