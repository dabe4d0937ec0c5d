"""Which files a project's wheel holds."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kbuild import runtime
from kbuild.build.digests import digest_of
from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.manifest.modules import Module, Variant
from kbuild.manifest.project import Project

_GLUE = "_kbuild"
_OPEN_STUB = "from typing import Any\n\ndef __getattr__(name: str) -> Any: ...\n"


class Contents(NamedTuple):
    """By their names inside the package."""

    copied: dict[str, str]  # from an absolute path
    libraries: dict[str, str]  # from a path in the workspace
    bound: dict[str, str]  # Python and stubs, likewise
    generated: dict[str, str]  # as text
    top_level: dict[str, str]  # likewise, but beside the package


def wheel_contents(project: Project, torch_version: str | None) -> Contents:
    folder = project.python_package
    copied = {str(path.relative_to(folder or "")): str(path) for path in package_files(project)}
    libraries: dict[str, str] = {}
    bound: dict[str, str] = {}
    generated, top_level, clashes = {}, {}, []
    for module in project.modules:
        names = [_library_name(module, variant) for variant in module.variants]
        libraries |= {name: variant.extension.library for name, variant in zip(names, module.variants, strict=True)}
        variants = [(each.values, name) for name, each in zip(names, module.variants, strict=True) if each.values]
        pinned = torch_version if module.variants[0].extension.abi == "torch" else None
        operators = {}
        for name, variant in zip(names, module.variants, strict=True):
            if variant.extension.entry_points:
                operators[name] = f"{_GLUE}_{name.partition('.')[0].removeprefix('lib-').replace('-', '_')}"
                bound[f"{operators[name]}.py"] = variant.extension.operators
        if module.is_top_level:
            top_level[f"{module.name.text}.py"] = runtime.top_level_text(project.import_name, names[0], pinned or "")
            continue
        if (stub := f"{module.name.text}.pyi") not in copied:
            if module.variants[0].extension.is_bound:
                bound[stub] = module.variants[0].extension.stub
            else:
                generated[stub] = _OPEN_STUB
        generated[f"{module.name.text}.py"] = runtime.module_text(names[0], variants, pinned, operators)
        for name in copied:
            if name in names or _imported_as(name) == module.name.text:
                message = f"the module `{module.name.text}` clashes with {os.path.relpath(copied[name], project.root)}"
                clashes.append(Diagnostic(message, module.name.span, "rename one of them"))
    for name, path in copied.items():
        if name in bound or name.startswith((f"{_GLUE}.", f"{_GLUE}/")):
            clashes.append(Diagnostic(f"{os.path.relpath(path, project.root)} has a name that kbuild needs"))
    if clashes:
        raise UserError(*clashes)
    generated |= {name: "" for name in ("__init__.py", "py.typed") if name not in copied}
    glue = {f"{_GLUE}/{path.name}": str(path) for path in sorted(runtime.GLUE.glob("*.py"))}
    return Contents(copied | glue, libraries, bound, generated, top_level)


def package_files(project: Project) -> list[Path]:
    """The user's own."""
    return list(_files(folder, project.root)) if (folder := project.python_package) else []


def _library_name(module: Module, variant: Variant) -> str:
    """The hyphen keeps `import` from taking it for a module: the glue opens it by its path."""
    distinction = f"-{digest_of(variant.values)[:8]}" if variant.values else ""
    return f"lib-{module.name.text}{distinction}{'.abi3' * (variant.extension.abi == 'stable')}.so"


def _imported_as(name: str) -> str | None:
    if name.count("/") == 1 and name.endswith("/__init__.py"):
        return name.partition("/")[0]
    return name.partition(".")[0] if "/" not in name and name.endswith((".py", ".so")) else None


def _files(folder: Path, root: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without caches and hidden files. Links are followed, but not out of the project, lest a secret be shipped."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or path.suffix in (".pyc", ".pyo"):
            continue
        shown = os.path.relpath(path, root)
        if not path.name.isprintable():
            raise error(f"a wheel cannot hold a file named {shown!a}")
        if path.is_symlink():
            target = Path(os.path.realpath(path))
            if (
                not target.exists()
                or target in above
                or not (target.is_relative_to(root) or target.is_relative_to(above[0]))
            ):
                raise error(f"{shown} is a link that is broken, loops or leaves the project", help="copy the file in")
        if path.is_dir():
            yield from _files(path, root, above)
        elif path.is_file():
            yield path
