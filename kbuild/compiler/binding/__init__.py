"""Joins a module's sources and its manifest's entry points into what Python sees."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from kbuild.compiler.analysis.access import AccessAnalysis
from kbuild.compiler.binding.entry_points import build_entry_point
from kbuild.compiler.emit.host import HostPrinter
from kbuild.compiler.emit.names import string_literal
from kbuild.compiler.interface import Interface, Routine
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Region, Value
from kbuild.compiler.ir.types import VOID, Field
from kbuild.compiler.ir.verifier import verified
from kbuild.compiler.options import EntryPoint, Located
from kbuild.diagnostics import Diagnostic, UserError, error, suggest


def bind_module(
    name: str, interfaces: Iterable[Interface], entry_points: Sequence[EntryPoint], defines: Iterable[tuple[str, str]]
) -> str:
    """The module's one further C++ file: its entry points, and its table of exports."""
    interfaces = list(interfaces)
    by_name: dict[str, dict[tuple[str, str], Routine]] = {}
    for routine in (routine for interface in interfaces for routine in interface.routines):
        by_name.setdefault(routine.name, {}).setdefault((routine.file, routine.digest), routine)
    namesakes = {routine_name: list(distinct.values()) for routine_name, distinct in by_name.items()}
    exported = [routine for routines in namesakes.values() for routine in routines if routine.exported]
    problems = [problem for routines in namesakes.values() for problem in _clashes(name, routines)]

    kernels: dict[Function, Routine] = {}
    printer = HostPrinter(kernels)
    for index, entry_point in enumerate(entry_points):
        try:
            kernel = _kernel_for(entry_point, namesakes)
            stand_in = _declaration(kernel)
            function = build_entry_point(entry_point, kernel, stand_in, dict(defines))
        except UserError as problem:
            problems += problem.diagnostics
            continue
        kernels[stand_in] = kernel
        verified(Module([stand_in, function]))
        exported.append(
            kernel._replace(
                name=function.name,
                symbol=f"kb_entry_point_{index}",
                is_kernel=False,
                parameters=tuple(Field(value.name or "", value.type) for value in function.parameters),
                result=function.result,
                access=AccessAnalysis(Module([function])).of(function),
            )
        )
        printer.describe_function(function, exported[-1], refuses_gradients=True)
    if problems:
        raise UserError(*problems)
    return printer.text(*_exports(printer, exported, interfaces))


def _clashes(module: str, namesakes: list[Routine]) -> list[Diagnostic]:
    exported = [routine for routine in namesakes if routine.exported]
    if len(exported) < 2:
        return []
    files = " and ".join(dict.fromkeys(routine.file for routine in exported))
    message = (
        f"{module} would have {len(exported)} different kernels or functions named `{exported[0].name}`, from {files}"
    )
    return [Diagnostic(message, help="rename one, or put them in separate modules")]


def _kernel_for(entry_point: EntryPoint, namesakes: dict[str, list[Routine]]) -> Routine:
    def find(name: Located, is_kernel: bool) -> list[Routine]:
        return [routine for routine in namesakes.get(name.text, []) if routine.is_kernel == is_kernel]

    wanted = entry_point.kernel
    if taken := find(entry_point.name, is_kernel=False):
        message = f"`{taken[0].name}` is already a [TorchEntryPoint] function, in {taken[0].file}"
        raise error(message, entry_point.name.span, "give the entry point another name")
    found = find(wanted, is_kernel=True)
    if not found:
        known = [name for name, routines in namesakes.items() if any(routine.is_kernel for routine in routines)]
        listed = f"its kernels are {', '.join(known[:20])}" if known else "mark a function with [CUDAKernel]"
        raise error(f"the module has no kernel `{wanted.text}`", wanted.span, suggest(wanted.text, known) or listed)
    found = [routine for routine in found if routine.exported] or found
    if len(found) > 1:
        raise error(f"the module has {len(found)} different kernels named `{wanted.text}`", wanted.span)
    return found[0]


def _declaration(kernel: Routine) -> Function:
    """Stands in the IR for a kernel whose code is in another file."""
    body = Region(*(Value(parameter.type, parameter.name) for parameter in kernel.parameters))
    function = Function(kernel.name, body, kind=FunctionKind.KERNEL)
    Builder(function).op(ops.RETURN)
    return function


def _exports(printer: HostPrinter, exported: list[Routine], interfaces: list[Interface]) -> list[str]:
    kernels = [routine for routine in exported if routine.is_kernel]
    functions = [routine for routine in exported if not routine.is_kernel]
    structs: dict[str | None, list[str]] = {}
    for struct in (struct for interface in interfaces for struct in interface.structs):
        structs.setdefault(struct.python_name, [field.name for field in struct.fields])
    callables = [
        {
            "name": routine.name,
            "kernel": routine.is_kernel,
            "parameters": [[parameter.name, parameter.type.name] for parameter in routine.parameters],
            "result": "Launch" if routine.is_kernel else "None" if routine.result is VOID else routine.result.name,
            "doc": routine.doc,
        }
        for routine in kernels + functions
    ]
    description = json.dumps({"callables": callables, "structs": list(structs.items())})
    lines = []
    for kind, routines in (("Kernel", kernels), ("Function", functions)):
        rows = [f"    &{printer.descriptor(routine)},  // {string_literal(routine.name)}" for routine in routines]
        lines += [f"static const kb::host::{kind}* const {kind.lower()}s[] = {{", *rows, "    nullptr,", "};"]
    return [
        *lines,
        f"const kb::host::Exports kb::host::exports = {{{string_literal(description)}, ::kernels, ::functions}};",
    ]
