"""The compiler as a step of ninja's. Runs in the workspace, with only the standard library and kbuild in reach."""

from __future__ import annotations

import os
import pickle
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from kbuild.compiler.files import Files
from kbuild.diagnostics import Diagnostic, UserError, os_diagnostic
from kbuild.engine.atomic_files import write_atomically, write_if_changed
from kbuild.engine.plain_paths import plain_folder
from kbuild.engine.steps import Report, flags_file
from kbuild.plan.requests import (
    Bind,
    Describe,
    Export,
    ListKernels,
    Precompile,
    Request,
    Translate,
    WriteBaseline,
    WriteDriverStub,
)

_FOREIGN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b(?![ \t]*[<"]kbuild/)', re.M)


def main() -> NoReturn:
    request_path, report_path = map(Path, sys.argv[-2:])
    request: Request = pickle.loads(request_path.read_bytes())
    try:
        report = _serve(request)
    except UserError as problem:
        report = Report(problem.diagnostics)
    except OSError as problem:
        report = Report((os_diagnostic(problem),))
    write_atomically(report_path, pickle.dumps(report))
    os._exit(any(found.severity == "error" for found in report.diagnostics))  # freeing the IR would take longer


def _serve(request: Request) -> Report:
    match request:
        case Translate():
            return _translate(request)
        case Bind():
            return _bind(request)
        case Export():
            return _export(request)
        case ListKernels():
            from kbuild.compiler.interface import kernel_names

            known = kernel_names(_unpickled(request.interfaces))
            write_if_changed(Path(request.output), pickle.dumps([name for name in request.names if name in known]))
        case Describe():
            from kbuild.plan.signature_probe import describe

            describe(request)
        case Precompile():
            from kbuild.plan.precompiled import precompile

            precompile(request)
        case WriteBaseline():
            from kbuild.toolchain.glibc import write_baseline

            write_baseline(request.cxx, Path(request.folder))
        case WriteDriverStub():
            from kbuild.toolchain.stubs import write_driver_stub

            write_driver_stub(request.cxx, Path(request.path), Path(request.toolkit))
    return Report()


def _unpickled(paths: Sequence[str]) -> list[Any]:
    return [pickle.loads(Path(path).read_bytes()) for path in paths]


def _export(request: Export) -> Report:
    from kbuild.compiler.pipeline import compile_header

    files = Files(Path(request.root))
    try:
        header = compile_header(Path(request.source), request.options, files)
    except UserError as problem:
        return _report(problem.diagnostics, files)
    write_if_changed(Path(request.header), header.text.encode(errors="surrogateescape"))
    return _report(header.warnings, files)


def _translate(request: Translate) -> Report:
    from kbuild.compiler.pipeline import compile_source

    files = Files(Path(request.root))
    try:
        unit = compile_source(Path(request.source), request.options, files, request.symbol)
    except UserError as problem:
        return _report(problem.diagnostics, files)
    folders = list(dict.fromkeys([*(str(path.parent) for path in files.read), *request.options.include_dirs]))
    texts = {request.cuda: unit.cuda, request.cpu: unit.cpu, request.host: unit.host, request.checks: unit.checks}
    for path, text in texts.items():
        write_if_changed(Path(path), (text or "").encode(errors="surrogateescape"))
        # Tracking headers costs nvcc a second pass of the preprocessor, so only code that has some pays for it.
        flags = _header_flags(folders) if _FOREIGN_INCLUDE.search(text or "") else []
        write_if_changed(Path(flags_file(path)), " ".join(flags).encode() + b"\n")
    write_if_changed(Path(request.interface), pickle.dumps(unit.interface))
    return _report(unit.warnings, files)._replace(remarks=unit.remarks)


def _report(diagnostics: Sequence[Diagnostic], files: Files) -> Report:
    return Report(tuple(diagnostics), tuple(map(str, files.read)), tuple(sorted(map(str, files.absent))))


def _header_flags(folders: list[str]) -> list[str]:
    return [f"-I{plain_folder(folder, Path())}" for folder in folders]


def _bind(request: Bind) -> Report:
    from kbuild.compiler.binding.module import bind_module

    interfaces = _unpickled(request.interfaces)
    native = None if request.descriptions is None else _unpickled(request.descriptions)
    binding = bind_module(
        request.name, interfaces, request.entry_points, request.defines, request.varied, native, request.backends
    )
    if request.has_own_module:
        binding = binding._replace(stub=f"{binding.stub}\ndef __getattr__(name: _builtins.str) -> _typing.Any: ...\n")
    for path, text in zip(request.outputs, binding, strict=True):
        write_if_changed(Path(path), text.encode(errors="surrogateescape"))
    return Report()
