"""From a source file to a module of IR."""

from __future__ import annotations

from pathlib import Path

from kbuild.compiler.check import built_in_types, declarations, intrinsics, reach
from kbuild.compiler.check.context import Program
from kbuild.compiler.check.library import Library
from kbuild.compiler.check.modules import load_modules
from kbuild.compiler.files import Files
from kbuild.compiler.ir.nodes import Function, Module
from kbuild.compiler.options import Options
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, UserError


def check_program(path: Path, options: Options, files: Files) -> tuple[Module, tuple[Diagnostic, ...]]:
    """The module and the warnings. Raises UserError with every error that it found."""
    program = Program(Library(built_in_types.NAMES | intrinsics.names(), built_in_types.numeric_type))
    module = Module()
    fatal: tuple[Diagnostic, ...] = ()
    try:
        module = _check(program, path, options, files)
    except UserError as problem:
        fatal = problem.diagnostics
    order = {source: index for index, source in enumerate(files.read.values())}
    found = sorted(
        program.diagnostics.values(),
        key=lambda each: (order.get(each.span.source, 0), each.span.start) if each.span else (0, 0),
    )
    if fatal or program.errors:
        raise UserError(*found, *fatal)
    return module, tuple(found)


def _check(program: Program, path: Path, options: Options, files: Files) -> Module:
    scopes = load_modules(program, path, options, files) or []
    for scope in scopes:
        declarations.survey(program, scope)
    entry_points: list[tuple[tree.Function, Function]] = []
    for scope in scopes:
        declarations.check_scope(program, scope, entry_points)
    while program.pending:
        program.pending.popleft()()
    return Module() if program.errors else reach.link(program, entry_points)
