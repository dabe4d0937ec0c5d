"""The compiler as a step of ninja's. Runs in the workspace, with only the standard library and kbuild in reach."""

from __future__ import annotations

import os
import pickle
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from kbuild.build.plain_paths import plain_folder
from kbuild.build.requests import Bind, Translate
from kbuild.build.steps import Report, depfile, flags_file
from kbuild.build.writing import write_if_changed
from kbuild.compiler.files import Files
from kbuild.diagnostics import Diagnostic, UserError

_FOREIGN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b(?![ \t]*[<"]kbuild/)', re.M)


def main() -> NoReturn:
    request_path, report_path = map(Path, sys.argv[-2:])
    request: Translate | Bind = pickle.loads(request_path.read_bytes())
    try:
        report = _translate(request) if isinstance(request, Translate) else _bind(request)
    except UserError as problem:
        report = Report(problem.diagnostics)
    except OSError as problem:
        report = Report((Diagnostic(f"{problem.strerror}: {problem.filename}"),))
    report_path.write_bytes(pickle.dumps(report))
    os._exit(any(found.severity == "error" for found in report.diagnostics))  # freeing the IR would take longer


def _translate(request: Translate) -> Report:
    from kbuild.compiler.pipeline import compile_source

    files = Files(Path(request.root))
    try:
        unit = compile_source(Path(request.source), request.options, files, request.symbol)
    except UserError as problem:
        return _report(problem.diagnostics, files)
    folders = list(dict.fromkeys([*(str(path.parent) for path in files.read), *request.options.include_dirs]))
    for path, text in ((request.cuda, unit.cuda), (request.cpu, unit.cpu), (request.host, unit.host)):
        write_if_changed(Path(path), (text or "").encode(errors="surrogateescape"))
        # Tracking headers costs nvcc a second pass of the preprocessor, so only code that has some pays for it.
        flags = _header_flags(path, folders) if _FOREIGN_INCLUDE.search(text or "") else []
        write_if_changed(Path(flags_file(path)), " ".join(flags).encode() + b"\n")
    write_if_changed(Path(request.interface), pickle.dumps(unit.interface))
    return _report(unit.warnings, files)


def _report(diagnostics: Sequence[Diagnostic], files: Files) -> Report:
    return Report(tuple(diagnostics), tuple(map(str, files.read)), tuple(sorted(map(str, files.absent))))


def _header_flags(source: str, folders: list[str]) -> list[str]:
    return [*(f"-I{plain_folder(folder, Path())}" for folder in folders), "-MD", "-MF", depfile(source)]


def _bind(request: Bind) -> Report:
    from kbuild.compiler.binding import bind_module

    interfaces = [pickle.loads(Path(path).read_bytes()) for path in request.interfaces]
    binding = bind_module(request.name, interfaces, request.entry_points, request.defines, request.varied)
    for path, text in zip(request.outputs, binding, strict=True):
        write_if_changed(Path(path), text.encode(errors="surrogateescape"))
    return Report()
