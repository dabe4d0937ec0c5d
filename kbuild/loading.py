"""`kbuild.load`: Slang code or a project, built in the cache and imported."""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from kbuild.compiler.options import BACKENDS, Backend, BoundsChecks, EntryPoint
from kbuild.diagnostics import UserError, error, os_diagnostic
from kbuild.engine.atomic_files import write_if_changed
from kbuild.engine.cache import mark_used, note_growth, private_folder
from kbuild.engine.digests import digest_of
from kbuild.engine.lock import locked, remove_locked
from kbuild.engine.messages import Messages
from kbuild.engine.workspace import Workspace, open_workspace
from kbuild.plan.context import Context
from kbuild.plan.defines import DefineValue, define_text, require_define_name
from kbuild.plan.extension import ABIS, MATRIX_LAYOUTS, Abi, Config, Extension, require_slang
from kbuild.plan.plan import build_extensions
from kbuild.plan.snapshots import Snapshot
from kbuild.runtime import glue
from kbuild.runtime.glue import borrow_cpu_code, open_module
from kbuild.runtime.glue.driver import driver_shortfall
from kbuild.runtime.glue.origins import Reduced
from kbuild.toolchain.archs import Arch, parse_archs, visible_gpus
from kbuild.toolchain.cuda import Nvcc
from kbuild.toolchain.cuda_versions import oldest_driver
from kbuild.toolchain.processors import own_instruction_sets

StrPath = str | os.PathLike[str]

_NAMESPACE = "kbuild"  # of loaded operators, in `torch.ops`

_modules: dict[Path, ModuleType] = {}
_pickled: dict[str, ModuleType] = {}  # by the names that their pickles hold


class _Settings(NamedTuple):
    """The keywords of `load` that decide what is built, as plain values. A module's pickle holds them all."""

    entry_points: dict[str, dict[str, Any]] | None = None
    defines: dict[str, str] | None = None
    include_dirs: tuple[str, ...] = ()
    fast_math: bool = False
    abi: Abi = "stable"
    checked: bool = False
    line_info: bool = False
    optimise: bool = True
    bounds_checks: BoundsChecks = True
    matrix_layout: str = MATRIX_LAYOUTS[0]
    backends: tuple[Backend, ...] | None = None
    cuda_archs: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()

    @property
    def archs(self) -> tuple[Arch, ...]:
        return tuple(parse_archs(" ".join(self.cuda_archs)))

    def gpus(self) -> tuple[Arch, ...]:
        return tuple(visible_gpus()) if "cuda" in (self.backends or BACKENDS) else ()


def load(
    path: StrPath | None = None,
    *,
    source: str | None = None,
    entry_points: Mapping[str, Mapping[str, Any]] | None = None,
    defines: Mapping[str, DefineValue] | None = None,
    include_dirs: Iterable[StrPath] | None = None,
    fast_math: bool = False,
    abi: Abi = "stable",
    checked: bool = False,
    line_info: bool = False,
    optimise: bool = True,
    bounds_checks: BoundsChecks = True,
    matrix_layout: str = MATRIX_LAYOUTS[0],
    backends: Sequence[Backend] | None = None,
    cuda_archs: Sequence[str] | None = None,
    nvcc_flags: Sequence[str] = (),
    verbose: bool = False,
) -> ModuleType:
    """Builds a Slang file or `source` text, unless the cache has it as it now stands, and returns its module.

    `entry_points` has the manifest's table for each. For a folder with a manifest, this returns the project's package.
    By default it is built for this machine's GPUs, and for the CPU if there are none or once it is first run there.
    An error in the file or the toolchain raises `kbuild.UserError`, which is a RuntimeError.
    """
    lists = {"include_dirs": include_dirs, "backends": backends, "cuda_archs": cuda_archs, "nvcc_flags": nvcc_flags}
    for name, value in lists.items():
        if isinstance(value, str | os.PathLike):
            raise TypeError(f"{name} must be a list, such as [{value!r}]")
    if abi not in ABIS:
        raise ValueError(f"abi must be one of {ABIS}, not {abi!r}")
    if matrix_layout not in MATRIX_LAYOUTS:
        raise ValueError(f"matrix_layout must be one of {MATRIX_LAYOUTS}, not {matrix_layout!r}")
    if bounds_checks not in (True, False, "warn"):
        raise ValueError(f'bounds_checks must be True, False or "warn", not {bounds_checks!r}')
    if backends is not None and (not backends or not set(backends) <= set(BACKENDS)):
        raise ValueError(f"backends must be chosen from {BACKENDS}, not {backends!r}")
    if (path is None) == (source is None):
        raise TypeError("load takes either a path or `source`")
    for name in defines or {}:
        require_define_name(name)

    settings = _Settings(
        entry_points=_plain_tables(entry_points) if entry_points else None,
        defines={name: define_text(defines[name]) for name in sorted(defines)} if defines else None,
        include_dirs=tuple(str(Path(folder).absolute()) for folder in include_dirs or ()),
        fast_math=bool(fast_math),
        abi=abi,
        checked=bool(checked),
        line_info=bool(line_info),
        optimise=bool(optimise),
        bounds_checks=bounds_checks,
        matrix_layout=matrix_layout,
        backends=tuple(backends) if backends else None,
        cuda_archs=tuple(cuda_archs or ()),
        nvcc_flags=tuple(nvcc_flags or ()),
    )
    place, messages = _source_file(source or "") if path is None else Path(path).absolute(), Messages(verbose)
    module = _load_project(place, settings, messages) if place.is_dir() else _load_file(place, settings, messages)
    for diagnostic in messages.warnings:
        warnings.warn(str(diagnostic), stacklevel=2)
    return module


def _load_file(file: Path, settings: _Settings, messages: Messages) -> ModuleType:
    require_slang(file)
    gpus = settings.gpus()
    extension = Extension(
        name=f"{_NAMESPACE}.{file.stem}",
        label=file.stem,
        sources=(file,),
        defines=tuple((settings.defines or {}).items()),
        include_dirs=settings.include_dirs,
        abi=settings.abi,
        entry_points=_read_entry_points(settings.entry_points or {}),
    )
    config = Config(
        backends=tuple(each for each in BACKENDS if each in (settings.backends or ["cuda" if gpus else "cpu"])),
        cuda_archs=settings.archs,
        gpus=gpus,
        fast_math=settings.fast_math,
        checked=settings.checked,
        line_info=settings.line_info,
        optimise=settings.optimise,
        bounds_checks=settings.bounds_checks,
        matrix_layout=settings.matrix_layout,
        instruction_sets=own_instruction_sets(),
        nvcc_flags=settings.nvcc_flags,
    )
    with _built(extension, config, messages) as workspace:
        snapshot = Snapshot.of(workspace, extension)
        cpu_later = settings.backends is None and "cpu" not in config.backends
        module = _import(workspace, extension, snapshot, settings, snapshot.texts if cpu_later else ())
        if cpu_later:
            borrow_cpu_code(module, partial(_for_the_cpu, extension, config, snapshot, settings, messages.verbose))
    return module


def _source_file(text: str) -> Path:
    with _cache_entry(digest_of(text)) as folder:
        write_if_changed(folder / "source.slang", text.encode())
    return folder / "source.slang"


def _plain_tables(entry_points: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The tables with only what TOML can hold. A dtype and a function go by their names."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if isinstance(value, FunctionType):
            return f"{value.__module__}:{value.__qualname__}"
        if not isinstance(value, str | int | float):
            raise TypeError(f"entry_points holds what a manifest does, and not {value!r}")
        return value

    if not (isinstance(entry_points, Mapping) and all(isinstance(table, Mapping) for table in entry_points.values())):
        raise TypeError('entry_points must have a dict for each name, as in {"gelu": {}}')
    return {name: plain(table) for name, table in entry_points.items()}


def _read_entry_points(tables: Mapping[str, Mapping[str, Any]]) -> tuple[EntryPoint, ...]:
    if not tables:
        return ()
    from kbuild.manifest.entry_points import from_tables  # raw kernels need not import the manifest's reader

    return from_tables(tables)


def _load_project(root: Path, settings: _Settings, messages: Messages) -> ModuleType:
    from kbuild.package.building import Overrides
    from kbuild.package.importing import import_project

    if settings != _Settings(backends=settings.backends, cuda_archs=settings.cuda_archs, checked=settings.checked):
        raise TypeError("a project's manifest has its settings: load takes only `backends`, `cuda_archs` and `checked`")
    gpus = settings.gpus()
    overrides = Overrides(settings.backends or (() if gpus else ("cpu",)), settings.archs, settings.checked, gpus=gpus)
    try:
        return import_project(root, overrides, messages)
    except OSError as problem:
        raise UserError(os_diagnostic(problem)) from None


def _for_the_cpu(
    extension: Extension, config: Config, snapshot: Snapshot, settings: _Settings, verbose: bool
) -> ModuleType:
    config = config._replace(backends=("cpu",), cuda_archs=(), gpus=(), nvcc_flags=())
    with snapshot.restored() as root:
        sources = tuple(Path(f"{root}{source}") for source in extension.sources)
        same = extension._replace(sources=sources, include_dirs=tuple(root + each for each in extension.include_dirs))
        with _built(same, config, Messages(verbose)) as workspace:
            if Snapshot.of(workspace, same).texts != snapshot.texts:
                raise error(f"a file that {extension.sources[0].name} needs has changed", help="load it again")
            return _import(workspace, same._replace(entry_points=()), snapshot, settings)


def load_pickled(name: str, path: str, options: dict[str, Any], files: dict[str, bytes | None]) -> ModuleType:
    """The module that was pickled: the same one, or else one that is built from the sources as they were."""
    if name not in _pickled:
        with Snapshot(files).restored() as root:
            options = dict(options)
            options["include_dirs"] = [root + folder for folder in options["include_dirs"]]
            _pickled[name] = load(root + path, **options)
    return _pickled[name]


@contextmanager
def _cache_entry(key: str) -> Iterator[Path]:
    """Yields a folder of the cache, and then marks it as used. An OSError becomes an error with advice."""
    try:
        folder = private_folder("load") / key
        try:
            yield folder
        finally:
            mark_used(folder)
    except OSError as problem:
        help = "kbuild.load builds in its cache, which KBUILD_CACHE_DIR moves"
        raise UserError(os_diagnostic(problem)._replace(help=help)) from None


@contextmanager
def _built(extension: Extension, config: Config, messages: Messages) -> Iterator[Workspace]:
    names = [each.name.text for each in extension.entry_points]
    key = digest_of(extension._replace(entry_points=()), names, config, sys.prefix)
    with _cache_entry(key) as folder, open_workspace(folder, extension.sources[0].parent, messages) as workspace:
        try:
            context = Context(workspace, config, 'backends=["cpu"]')
            if context.nvcc and config.gpus:
                _require_driver_for(context.nvcc)
            build_extensions(context, [extension])
            yield workspace
        finally:
            if workspace.has_run:
                note_growth(folder)


def _require_driver_for(nvcc: Nvcc) -> None:
    with suppress(OSError):  # a build needs no driver
        shortfall = driver_shortfall(*nvcc.release, oldest_driver(nvcc.version))
        if shortfall:
            raise error(f"{nvcc.program} belongs to {shortfall}")


def _import(
    workspace: Workspace, extension: Extension, snapshot: Snapshot, settings: _Settings, texts: Sequence[bytes] = ()
) -> ModuleType:
    """Imports the built library from a path of its own, since the dynamic linker knows a library by its path.

    `texts` are sources that more will be built from, which the library therefore does not stand for.
    """
    operators = (workspace.folder / extension.operators).read_text(encoding="utf-8") if extension.entry_points else ""
    name = digest_of(workspace.digests.file(extension.library), texts, operators)
    path = workspace.folder / "loaded" / f"{name}.so"
    if path in _modules:
        for entry_point in extension.entry_points:
            getattr(_modules[path], entry_point.name.text)._operator.take_name()
        return _modules[path]

    def reduce() -> Reduced:
        known_as = digest_of(path.parts[-3:], settings)
        _pickled[known_as] = module
        return load_pickled, (known_as, str(extension.sources[0]), settings._asdict(), snapshot.files)

    write_if_changed(path, (workspace.folder / extension.library).read_bytes())
    for older in path.parent.iterdir():
        if older != path:
            older.unlink()
    generated = _import_operators(path.with_suffix(".py"), operators) if operators else None
    module = _modules[path] = open_module(extension.label, str(path), reduce, generated)
    return module


def _import_operators(path: Path, text: str) -> ModuleType:
    """Imports the description of a library's operators. A wheel has its own copy of the glue, and this has kbuild's."""
    write_if_changed(path, text.replace("\nfrom ._kbuild", f"\nfrom {glue.__name__}").encode())
    spec = importlib.util.spec_from_file_location(f"_kbuild_operators_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def forget_modules() -> None:
    _modules.clear()


def clear_cache() -> None:
    for folder in private_folder("load").iterdir():
        with locked(folder, Messages(verbose=False)):
            remove_locked(folder)
