"""Finds and parses a file's imports, and gives each module its scope."""

from __future__ import annotations

from collections import deque
from pathlib import Path

from kbuild.compiler.check.context import Program
from kbuild.compiler.check.scopes import ModuleScope
from kbuild.compiler.files import Files
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.parser import parse_file
from kbuild.compiler.syntax.preprocessor import search
from kbuild.diagnostics import Diagnostic, Span, suggest


def load_modules(program: Program, path: Path, files: Files) -> list[ModuleScope]:
    """The file's module and those that it imports; none if some text is missing, since checking would mislead."""
    first = ModuleScope(program.library)
    modules = {path.resolve(): first}
    pending: deque[tuple[Path, Span | None, ModuleScope]] = deque([(path, None, first)])
    included = {(path.resolve(), first)}
    complete = True
    by_name: dict[str, ModuleScope] = {}
    missed: list[tuple[tree.Import, Path, ModuleScope]] = []
    while pending:
        path, named_at, module = pending.popleft()
        parsed = parse_file(path, program.options, files, named_at)
        complete &= parsed.complete
        for diagnostic in parsed.diagnostics:
            program.report(diagnostic)
        module.declare_all(parsed.declarations)
        for declaration in parsed.declarations:
            if not isinstance(declaration, tree.Import) or declaration.keyword == "implementing":
                continue
            if declaration.keyword == "module":
                module.hides_by_default = True
                continue
            importer = parsed.paths[declaration.span.source]
            found = search(_file_names(declaration.name), importer, program.options, files)
            if found is None:
                missed.append((declaration, importer, module))
                continue
            target = module
            if declaration.keyword == "import":
                target = modules.setdefault(found.resolve(), ModuleScope(program.library))
                by_name.setdefault(declaration.name, target)
                _import(module, target, declaration)
            if (found.resolve(), target) not in included:
                included.add((found.resolve(), target))
                pending.append((found, declaration.span, target))
    for declaration, importer, module in missed:
        # slangc knows a module by its name once any file has imported it, and projects rely on that.
        if declaration.keyword == "import" and declaration.name in by_name:
            _import(module, by_name[declaration.name], declaration)
        else:
            program.report(_not_found(declaration, importer))
            complete = False
    return list(modules.values()) if complete else []


def _import(module: ModuleScope, target: ModuleScope, declaration: tree.Import) -> None:
    module.imports.append(target)
    if "__exported" in declaration.prefix.modifiers:
        module.exports.append(target)


def _file_names(name: str) -> list[str]:
    if name.endswith(".slang"):
        return [name]
    return list(dict.fromkeys([f"{name}.slang", f"{name.replace('_', '-')}.slang"]))


def _not_found(declaration: tree.Import, importer: Path) -> Diagnostic:
    neighbours = [path.stem.replace("-", "_") for path in importer.parent.glob("*.slang")]
    where = f"kbuild looks for {_file_names(declaration.name)[0]} beside this file, then in the include folders"
    return Diagnostic(
        f"cannot find module `{declaration.name}`", declaration.span, suggest(declaration.name, neighbours) or where
    )
