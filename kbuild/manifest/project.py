"""A project's manifest as a whole."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from kbuild.build.archs import Arch, parse_archs
from kbuild.build.extension import Config, Extension
from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.manifest.document import Node, read_document
from kbuild.manifest.modules import Module, is_importable, read_module

MANIFEST, PYPROJECT = "kbuild.toml", "pyproject.toml"
FORMAT = 1

_KEYS = ("manifest-version", "package", "build", "modules")
_BUILD_KEYS = ("backends", "cuda-archs", "fast-math", "line-info", "optimise", "launcher")
_PACKAGE_KEYS = (
    *("name", "version", "description", "readme", "requires-python", "license", "license-files", "authors"),
    *("maintainers", "keywords", "classifiers", "urls", "scripts", "gui-scripts", "entry-points", "dependencies"),
    *("optional-dependencies", "import-names", "import-namespaces", "dynamic"),
)


class Project(NamedTuple):
    root: Path
    package: Node  # PEP 621's table
    import_name: str
    config: Config
    modules: tuple[Module, ...]

    @property
    def extensions(self) -> list[Extension]:
        return [variant.extension for module in self.modules for variant in module.variants]

    @property
    def needs_torch(self) -> bool:
        return any(extension.abi == "torch" for extension in self.extensions)

    @property
    def python_package(self) -> Path | None:
        return next(iter(_python_packages(self.root, self.import_name)), None)


def find_root(start: Path) -> Path | None:
    """The nearest folder at or above `start` that has a manifest."""
    start = start.resolve()
    return next((folder for folder in (start, *start.parents) if (folder / MANIFEST).is_file()), None)


def import_name_of(name: str) -> str:
    return re.sub(r"[-.]", "_", name)


def is_package_name(name: str) -> bool:
    """Whether both pip and `import` can use it."""
    return bool(re.fullmatch(r"[A-Za-z](?:[\w.-]{0,98}[A-Za-z0-9])?", name)) and is_importable(import_name_of(name))


def require_root(folder: Path | None) -> Path:
    """The project at or above `folder`, or the current one."""
    if root := find_root(folder or Path()):
        return root
    help = "`kbuild init DIR` makes a project"
    raise error(f"there is no {MANIFEST} in {folder or Path.cwd()} or above it", help=help)


def read_project(root: Path) -> Project:
    faults: list[Diagnostic] = []
    document = read_document(root / MANIFEST, faults)
    version = document.child("manifest-version")
    if version.get(FORMAT) != FORMAT:  # nothing else can be trusted, so nothing else is reported
        message = f"this kbuild reads manifests of version {FORMAT}, not {version.value}"
        raise error(message, version.span, "a newer manifest needs a newer kbuild")
    document.allow(_KEYS)
    package = _package(document, root)
    import_name = _import_name(package, root)
    config = _config(document.child("build"))
    tables = document.child("modules")
    if tables.value in (None, {}):
        tables.fault("the manifest has no modules", 'add [modules.ops] with sources = ["kernels/*.slang"]')
    operators: set[str] = set()
    modules = tuple(read_module(table, import_name, root, operators) for table in tables.entries())
    subpackages = {subpackage for module in modules for subpackage in module.subpackages}
    for name in (module.name for module in modules if module.name.text in subpackages):
        tables.fault(f"the module `{name.text}` cannot hold another", "rename one of them", name.span)
    if faults:
        raise UserError(*sorted(faults, key=_place))
    return Project(root, package, import_name, config, modules)


def _place(fault: Diagnostic) -> tuple[str, int]:
    return (fault.span.source.name, fault.span.start) if fault.span else ("", 0)


def _package(document: Node, root: Path) -> Node:
    table = document.child("package")
    if table.value is None and (root / PYPROJECT).is_file():
        table = read_document(root / PYPROJECT, document.faults).child("project")
    if table.value is None:
        document.fault("the package has no name or version", "add [package] here, or [project] to pyproject.toml")
    table.allow(_PACKAGE_KEYS)
    table.require("version", 'such as version = "0.1.0"').has(str)
    if (dynamic := table.child("dynamic")).value:
        dynamic.fault("kbuild works out no metadata, so no key can be `dynamic`", "give each its value")
    return table


def _import_name(package: Node, root: Path) -> str:
    name = package.require("name")
    if not name.has(str):
        return ""
    if not is_package_name(name.value):
        advice = "use letters, digits, `-` and `_`, starting with a letter, and no Python keyword"
        name.fault(f"`{name.value}` cannot be the name of a package", advice)
        return ""
    import_name = import_name_of(name.value)
    if len(_python_packages(root, import_name)) > 1:
        name.fault(f"both {import_name}/ and src/{import_name}/ could be the package", "keep one of them")
    return import_name


def _python_packages(root: Path, name: str) -> list[Path]:
    return [folder for folder in (root / name, root / "src" / name) if folder.is_dir()]


def _config(table: Node) -> Config:
    table.allow(_BUILD_KEYS)
    backends, listed_archs = table.child("backends"), table.child("cuda-archs")
    if backends.value == []:
        backends.fault("`backends` needs at least one of them", 'use "cuda", "cpu" or both')
    chosen = [item.choice(BACKENDS) for item in backends.one_or_more()] or BACKENDS
    archs: list[Arch] = []
    for item in listed_archs.strings():
        with item.noting_faults():
            archs += parse_archs(item.value, item.span)
    launcher = table.child("launcher")
    return Config(
        backends=tuple(backend for backend in BACKENDS if backend in chosen),
        cuda_archs=tuple(archs),
        fast_math=table.child("fast-math").get(False),
        line_info=table.child("line-info").get(False),
        optimise=table.child("optimise").get(True),
        launcher=tuple(item.value for item in launcher.strings() if item.value),
    )
