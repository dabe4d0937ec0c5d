"""A project's manifest as a whole."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.manifest.document import Node, in_order, read_document
from kbuild.manifest.modules import Module, read_module
from kbuild.manifest.package import is_taken, python_packages, read_import_name, read_package
from kbuild.plan.extension import MATRIX_LAYOUTS, Config, Extension
from kbuild.toolchain.archs import Arch, parse_archs
from kbuild.toolchain.cuda_versions import parse_cuda_version

MANIFEST = "kbuild.toml"
FORMAT = 1
MAX_LIBRARIES = 1024  # modules, with each variant counted

_KEYS = ("manifest-version", "package", "build", "modules")
_BUILD_KEYS = (
    "backends",
    "cuda-archs",
    "cuda-version",
    "fast-math",
    "line-info",
    "optimise",
    "matrix-layout",
    "launcher",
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
        return next(iter(python_packages(self.root, self.import_name)), None)


def find_root(start: Path) -> Path | None:
    """The nearest folder at or above `start` that has a manifest."""
    start = start.resolve()
    return next((folder for folder in (start, *start.parents) if (folder / MANIFEST).is_file()), None)


def require_root(folder: Path | None) -> Path:
    """The project at or above `folder`, or the current one."""
    root = find_root(folder or Path())
    if root:
        return root
    help = "`kbuild init DIR` makes a project"
    raise error(f"there is no {MANIFEST} in {folder or Path.cwd()} or above it", help=help)


def read_project(root: Path) -> Project:
    errors: list[Diagnostic] = []
    document = read_document(root / MANIFEST, errors)
    version = document.child("manifest-version")
    if version.get(FORMAT) != FORMAT:  # nothing else can be trusted, so nothing else is reported
        message = f"this kbuild reads manifests of version {FORMAT}, not {version.value}"
        raise error(message, version.span, "a newer manifest needs a newer kbuild")
    document.allow(_KEYS)
    package = read_package(document, root)
    import_name = read_import_name(package, root)
    config = _config(document.child("build"))
    tables = document.child("modules")
    if tables.value in (None, {}):
        tables.add_error("the manifest has no modules", 'add [modules.ops] with sources = ["kernels/*.slang"]')
    modules = _modules(tables, import_name, root)
    if errors:
        raise UserError(*in_order(errors))
    return Project(root, package, import_name, config, modules)


def _modules(tables: Node, import_name: str, root: Path) -> tuple[Module, ...]:
    operators: set[str] = set()
    modules, libraries = [], 0
    for table in tables.entries():
        module = read_module(table, import_name, root, operators)
        modules.append(module)
        if module.is_top_level and is_taken(module.name.text):
            table.add_error(f"a top-level `{module.name.text}` would clash with another module", span=module.name.span)
        libraries += len(module.variants)
        if libraries > MAX_LIBRARIES:
            table.add_error(
                f"modules and their variants pass the limit of {MAX_LIBRARIES:,} here", span=module.name.span
            )
            break
    subpackages = {subpackage for module in modules for subpackage in module.subpackages}
    for name in (module.name for module in modules if module.name.text in subpackages):
        tables.add_error(f"the module `{name.text}` cannot hold another", "rename one of them", name.span)
    return tuple(modules)


def _config(table: Node) -> Config:
    table.allow(_BUILD_KEYS)
    backends, listed_archs = table.child("backends"), table.child("cuda-archs")
    if backends.value == []:
        backends.add_error("`backends` needs at least one of them", 'use "cuda", "cpu" or both')
    chosen = [item.choice(BACKENDS) for item in backends.one_or_more()] or BACKENDS
    archs: list[Arch] = []
    for item in listed_archs.strings():
        with item.collecting_errors():
            archs += parse_archs(item.value, item.span)
    version, cuda_version = table.child("cuda-version"), None
    if version.has(str, int):
        with version.collecting_errors():
            cuda_version = parse_cuda_version(str(version.value), version.span)
    launcher = table.child("launcher")
    return Config(
        backends=tuple(backend for backend in BACKENDS if backend in chosen),
        cuda_archs=tuple(archs),
        cuda_version=cuda_version,
        fast_math=table.child("fast-math").get(False),
        line_info=table.child("line-info").get(False),
        optimise=table.child("optimise").get(True),
        matrix_layout=table.child("matrix-layout").choice(MATRIX_LAYOUTS),
        launcher=tuple(item.value for item in launcher.words() if item.value),
    )
