"""The compiler from top to bottom. Every function here raises UserError for faults in the user's files."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from kbuild.compiler.check.program import check_program
from kbuild.compiler.deep_stack import on_deep_stack
from kbuild.compiler.emit.cpu import emit_cpu
from kbuild.compiler.emit.cuda import emit_cuda
from kbuild.compiler.emit.host import emit_host
from kbuild.compiler.files import Files
from kbuild.compiler.interface import Interface, describe
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module
from kbuild.compiler.ir.printer import print_module
from kbuild.compiler.optimise.gradients import add_shortcuts
from kbuild.compiler.optimise.ordering import find_hazards
from kbuild.compiler.options import BlockOptions, Options
from kbuild.compiler.passes.plain_backward import add_plain_backwards
from kbuild.compiler.passes.simplify import simplify
from kbuild.compiler.syntax.dump import dump
from kbuild.compiler.syntax.parser import parse_file
from kbuild.diagnostics import Diagnostic, Remark, UserError


class Checked(NamedTuple):
    interface: Interface
    warnings: tuple[Diagnostic, ...]


class Unit(NamedTuple):
    """What one source becomes. A back end that was not asked for, or that has no kernels, is None."""

    cuda: str | None
    cpu: str | None
    host: str
    interface: Interface
    warnings: tuple[Diagnostic, ...]
    remarks: tuple[Remark, ...]


class Header(NamedTuple):
    text: str
    warnings: tuple[Diagnostic, ...]


@on_deep_stack
def check_source(path: Path, options: Options, files: Files) -> Checked:
    module, warnings = _lower(path, options, files)
    return Checked(describe(module, "kb"), warnings)


@on_deep_stack
def compile_source(path: Path, options: Options, files: Files, symbol: str) -> Unit:
    """`symbol` is a C identifier that no other source of the module has; the unit's link names start with it."""
    module, warnings = _lower(path, options, files)
    module = simplify(add_plain_backwards(module, options.entry_kernels))
    module, shortcuts, remarks = add_shortcuts(module, options.entry_kernels if options.optimises else ())
    cuda = emit_cuda(module, options, symbol) if "cuda" in options.backends else None
    cpu = emit_cpu(module, options, symbol) if "cpu" in options.backends else None
    interface = describe(module, symbol)
    host = emit_host(module, interface, cuda, cpu, shortcuts, find_hazards)
    remarks += [remark for code in (cuda, cpu) if code for remark in code.remarks]
    return Unit(cuda.text if cuda else None, cpu.text if cpu else None, host, interface, warnings, tuple(remarks))


@on_deep_stack
def kernels_of(path: Path, options: Options, files: Files) -> list[Function]:
    functions = simplify(_lower(path, options, files)[0]).functions
    return [function for function in functions if function.kind is FunctionKind.KERNEL]


@on_deep_stack
def compile_header(path: Path, options: Options, files: Files, name: str | None = None) -> Header:
    """Its `[CudaDeviceExport]` functions for hand-written CUDA, in `kbuild::<name>`; by default the file's stem."""
    from kbuild.compiler.emit.header import emit_header  # most builds need not import it

    module, warnings = check_program(path, options, files)
    text, more = emit_header(module, options, name or path.stem)
    return Header(text, (*warnings, *more))


@on_deep_stack
def emit_stage(path: Path, stage: str, options: Options, files: Files, block: BlockOptions | None = None) -> str:
    """`stage` is one of `options.STAGES`."""
    if stage == "ast":
        parsed = parse_file(path, options, files)
        if any(diagnostic.severity == "error" for diagnostic in parsed.diagnostics):
            raise UserError(*parsed.diagnostics)
        return dump(parsed.declarations)
    if stage == "ir":
        return print_module(simplify(_lower(path, options, files)[0]))
    if stage == "header":
        return compile_header(path, options, files).text
    if stage == "block":
        from kbuild.compiler.emit.block import emit_block  # builds need not import it

        return emit_block(_lower(path, options, files)[0], block or BlockOptions())
    unit = compile_source(path, options, files, "kb")
    return {"cuda": unit.cuda, "cpu": unit.cpu, "torch": unit.host}[stage] or ""


def _lower(path: Path, options: Options, files: Files) -> tuple[Module, tuple[Diagnostic, ...]]:
    module, warnings = check_program(path, options, files)
    if module.differentiable or any(function.derived_from for function in module.functions):
        from kbuild.compiler.autodiff.differentiate import differentiate  # other sources need not import it

        module, more = differentiate(module)
        warnings += tuple(more)
    return module, warnings
