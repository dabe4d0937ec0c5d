"""Checks a source file and its imports, and returns a module of IR."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kbuild.compiler.budget import STEPS, Budget, spending
from kbuild.compiler.check import reachability
from kbuild.compiler.check.built_ins import built_in_types, custom_derivatives, intrinsics
from kbuild.compiler.check.built_ins.library import Library
from kbuild.compiler.check.context import Context, Program
from kbuild.compiler.check.declarations import declarations
from kbuild.compiler.check.dispatch import branches
from kbuild.compiler.check.modules import load_modules
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.check.statements import zero_initialise
from kbuild.compiler.files import Files
from kbuild.compiler.ir.nodes import Function, Module
from kbuild.compiler.options import Options
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, UserError


def check_program(path: Path, options: Options, files: Files) -> tuple[Module, tuple[Diagnostic, ...]]:
    """The module and the warnings. Raises UserError with every error that it found."""
    library = Library(built_in_types.NAMES | intrinsics.names(), intrinsics.library_names())
    program = Program(library, options)
    module = Module()
    fatal: tuple[Diagnostic, ...] = ()
    try:
        with _collector_paused(), spending(Budget(STEPS)):
            module = _check(program, path, files)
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


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would take half of the time, since nearly all that is made stays alive."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check(program: Program, path: Path, files: Files) -> Module:
    scopes = load_modules(program, path, files)
    for scope in scopes:
        declarations.survey(program, scope)
    for symbol in program.derivatives_of:
        cx = Context(program, symbol.scope)
        with cx.recovering():
            custom_derivatives.register(cx, symbol)
    entry_points: list[tuple[tree.Function, Function]] = []
    for scope in scopes:
        declarations.check_scope(program, scope, entry_points)
    branches.complete(program)
    if program.errors:
        return Module()
    for symbol, span in program.unclaimed.items():
        if not symbol.declaration.prefix.generics and not _names_generic(program, symbol):
            message = f"the signature of `{symbol.declaration.name}` fits no function that this attribute names"
            program.report(Diagnostic(message, span))
    if program.errors:
        return Module()
    module = reachability.link(program, entry_points)
    if not program.errors:
        zero_initialise.clear_unset_variables(program.functions)
    return module


def _names_generic(program: Program, symbol: Symbol) -> bool:
    """Whether a derivative names a generic function as its primal, in which case no instance may have needed it."""
    primals = [
        primal for primal, named in program.named_primals.items() if any(symbol in each for each in named.values())
    ]
    return any(primal.prefix.generics for primal in primals)
