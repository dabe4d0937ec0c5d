"""The table by which the runtime finds a module's kernels, functions, structs and defines."""

from __future__ import annotations

import json

from kbuild.compiler.binding.defines import define_number
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir.types import VOID, Struct
from kbuild.compiler.targets.cfamily.names import string_literal
from kbuild.compiler.targets.host.printer import HostPrinter


def export_lines(
    printer: HostPrinter,
    exported: list[Routine],
    every: list[Routine],
    structs: dict[str, Struct],
    defines: dict[str, str],
) -> list[str]:
    kernels = [routine for routine in exported if routine.is_kernel]
    functions = [routine for routine in exported if not routine.is_kernel]
    fields = [[name, [field.name for field in struct.fields]] for name, struct in structs.items()]
    callables = [
        {
            "name": routine.name,
            "kernel": routine.is_kernel,
            "plain": routine.positions is not None,
            "parameters": [[parameter.name, parameter.type.name] for parameter in routine.parameters],
            "result": "Launch" if routine.is_kernel else "None" if routine.result is VOID else routine.result.name,
            "doc": routine.doc,
        }
        for routine in kernels + functions
    ]
    numbers = {name: define_number(text) for name, text in defines.items()}
    values = {name: defines[name] if number is None else number for name, number in numbers.items()}
    description = json.dumps({"callables": callables, "structs": fields, "defines": values})
    lines = []
    lists = {"kernels": kernels, "functions": functions, "all_kernels": [each for each in every if each.is_kernel]}
    for name, routines in lists.items():
        kind = "Function" if routines is functions else "Kernel"
        rows = [f"    &{printer.descriptor(routine)},  // {string_literal(routine.name)}" for routine in routines]
        lines += [f"static const kb::host::{kind}* const {name}[] = {{", *rows, "    nullptr,", "};"]
    members = ", ".join([string_literal(description), *(f"::{name}" for name in lists)])
    return [*lines, f"const kb::host::Exports kb::host::exports = {{{members}}};"]
