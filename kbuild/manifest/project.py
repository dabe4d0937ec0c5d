"""A project's manifest as a whole."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kbuild import runtime
from kbuild.compiler.options import BACKENDS, BoundsChecks
from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.manifest.conditions import read_features
from kbuild.manifest.document import Node, in_order, read_document
from kbuild.manifest.modules import Module, read_module
from kbuild.manifest.native import read_archs
from kbuild.manifest.package import is_taken, read_package
from kbuild.manifest.python import Python, read_python
from kbuild.manifest.version import version_file
from kbuild.plan.conditions import Choices, holds
from kbuild.plan.extension import MATRIX_LAYOUTS, Config, Extension
from kbuild.toolchain.cuda_versions import parse_cuda_version

MANIFEST = "kbuild.toml"
FORMAT = 1
MAX_LIBRARIES = 1024  # modules, with each variant counted

_KEYS = ("manifest-version", "package", "version", "python", "features", "build", "modules")
_BUILD_KEYS = (
    "backends",
    "cuda-archs",
    "cuda-version",
    "fast-math",
    "line-info",
    "optimise",
    "bounds-checks",
    "matrix-layout",
    "launcher",
)


class Project(NamedTuple):
    root: Path
    package: Node  # PEP 621's table
    python: Python
    config: Config
    modules: tuple[Module, ...]
    features: dict[str, bool]  # whether each is on by default
    version_file: Path | None

    @property
    def import_name(self) -> str:
        return self.python.import_name

    @property
    def extensions(self) -> list[Extension]:
        return [variant.extension for module in self.modules for variant in module.variants]

    @property
    def needs_torch(self) -> bool:
        """Whether building it needs torch to be installed."""
        return any(extension.needs_torch for extension in self.extensions)

    @property
    def is_pinned(self) -> bool:
        """Whether its wheel serves only the Python and the torch that built it."""
        return any(extension.abi == "torch" for extension in self.extensions)

    @property
    def oldest_torch(self) -> tuple[int, int]:
        return max((extension.oldest_torch for extension in self.extensions), default=runtime.OLDEST_TORCH)

    def selected(self, choices: Choices) -> Project:
        """The project without the modules and the groups whose conditions do not hold."""
        modules = [module.selected(choices) for module in self.modules if holds(module.when, choices)]
        if "cuda" not in choices.backends:
            modules = [module for module in modules if not module.needs_cuda]
        return self._replace(modules=tuple(modules))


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
    python = read_python(document.child("python"), package, root)
    features = read_features(document.child("features"))
    config = _config(document.child("build"))
    tables = document.child("modules")
    if tables.value in (None, {}):
        tables.add_error("the manifest has no modules", 'add [modules.ops] with sources = ["kernels/*.slang"]')
    modules = _modules(tables, python, root, features)
    if errors:
        raise UserError(*in_order(errors))
    return Project(root, package, python, config, modules, features, version_file(document.child("version"), root))


def _modules(tables: Node, python: Python, root: Path, features: Collection[str]) -> tuple[Module, ...]:
    operators: set[str] = set()
    modules, libraries = [], 0
    for table in tables.entries():
        module = read_module(table, python.import_name, root, operators, features)
        modules.append(module)
        if module.is_top_level and (is_taken(module.name.text) or module.name.text in python.places):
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
    backends = table.child("backends")
    if backends.value == []:
        backends.add_error("`backends` needs at least one of them", 'use "cuda", "cpu" or both')
    chosen = [item.choice(BACKENDS) for item in backends.one_or_more()] or BACKENDS
    version, cuda_version = table.child("cuda-version"), None
    if version.has(str, int):
        with version.collecting_errors():
            cuda_version = parse_cuda_version(str(version.value), version.span)
    launcher = table.child("launcher")
    return Config(
        backends=tuple(backend for backend in BACKENDS if backend in chosen),
        cuda_archs=read_archs(table.child("cuda-archs")),
        cuda_version=cuda_version,
        fast_math=table.child("fast-math").get(False),
        line_info=table.child("line-info").get(False),
        optimise=table.child("optimise").get(True),
        bounds_checks=_bounds_checks(table.child("bounds-checks")),
        matrix_layout=table.child("matrix-layout").choice(MATRIX_LAYOUTS),
        launcher=tuple(item.value for item in launcher.words() if item.value),
    )


def _bounds_checks(node: Node) -> BoundsChecks:
    return node.choice(("warn",)) if isinstance(node.value, str) else node.get(True)
