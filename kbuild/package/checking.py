"""`kbuild check` and `kbuild emit`: the front end alone, with no toolchain."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.compiler.files import Files
from kbuild.compiler.interface import kernel_names
from kbuild.compiler.options import BACKENDS, BlockOptions
from kbuild.compiler.pipeline import check_source, emit_ir, emit_stage
from kbuild.diagnostics import Diagnostic, UserError
from kbuild.manifest.project import MANIFEST, find_root, read_project, require_root
from kbuild.plan.extension import Config, Extension, require_slang


class Additions(NamedTuple):
    """The defines and include folders that -D and -I add."""

    defines: Sequence[tuple[str, str]] = ()
    include_dirs: Sequence[Path] = ()

    def applied_to(self, extension: Extension) -> Extension:
        return extension._replace(
            defines=tuple((dict(extension.defines) | dict(self.defines)).items()),
            include_dirs=(*(str(folder.absolute()) for folder in self.include_dirs), *extension.include_dirs),
        )


def check_paths(paths: Sequence[Path], additions: Additions) -> list[Diagnostic]:
    """The diagnostics for some files and projects. A folder or a manifest stands for its project."""
    found = _Findings()
    for path in paths:
        with found:
            if path.is_dir() or path.name == MANIFEST:
                found.add(check_project(require_root(path if path.is_dir() else path.parent), additions))
            else:
                found.add(_check_file(path, additions))
    return found.diagnostics


def check_project(root: Path, additions: Additions, files: Files | None = None) -> list[Diagnostic]:
    """The diagnostics for every source under every variant, the entry points, and what the wheel would hold."""
    from kbuild.compiler.binding.module import bind_module
    from kbuild.package.wheel.contents import wheel_contents
    from kbuild.package.wheel.metadata import read_metadata

    project, files = read_project(root), files or Files(root)
    found = _Findings()
    with found:
        read_metadata(project)
    with found:
        wheel_contents(project, None)
    found.add(list(project.python.left_out(root)))
    for extension in map(additions.applied_to, project.extensions):
        interfaces = []
        for source in extension.sources:
            with found:
                checked = check_source(source, extension.options(project.config), files)
                found.add(checked.warnings)
                interfaces.append(checked.interface)
        if len(interfaces) == len(extension.sources):
            # Only a C++ compiler can check the entry point of a hand-written kernel.
            names, is_all_slang = kernel_names(interfaces), not extension.native.sources
            entry_points = [each for each in extension.entry_points if is_all_slang or each.kernel.text in names]
            with found:
                bind_module(extension.name, interfaces, entry_points, extension.defines)
    return found.diagnostics


def _check_file(path: Path, additions: Additions) -> list[Diagnostic]:
    found = _Findings()
    with found:
        config, extensions = _uses(path, additions)
        for extension in extensions:
            with found:
                found.add(check_source(path.absolute(), extension.options(config), Files()).warnings)
    return found.diagnostics


def emit_file(
    path: Path, stage: str, additions: Additions, checked: bool, block: BlockOptions, after: str | None
) -> str:
    config, extensions = _uses(path, additions)
    options = extensions[0].options(config._replace(backends=BACKENDS, checked=checked))
    if after is not None:
        return emit_ir(path.absolute(), options, Files(), after)
    return emit_stage(path.absolute(), stage, options, Files(), block)


def _uses(path: Path, additions: Additions) -> tuple[Config, list[Extension]]:
    """The extensions that a file is a source of; failing that, those that could import it."""
    require_slang(path)
    config, extensions = Config(), []
    root = find_root(path.absolute().parent)
    if root:
        project, real = read_project(root), path.resolve()
        config = project.config
        extensions = [each for each in project.extensions if real in map(Path.resolve, each.sources)]
        extensions = extensions or [each for each in project.extensions if _is_in_reach(real, each)]
    return config, [additions.applied_to(each) for each in extensions or [Extension(path.stem, path.stem, (path,))]]


def _is_in_reach(path: Path, extension: Extension) -> bool:
    folders = [*map(Path, extension.include_dirs), *(source.parent for source in extension.sources)]
    return any(path.is_relative_to(folder.resolve()) for folder in folders)


class _Findings:
    """A set of distinct diagnostics. As a context manager, it takes those of a UserError and lets the work go on."""

    def __init__(self) -> None:
        self._by_text: dict[str, Diagnostic] = {}

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return list(self._by_text.values())

    def add(self, diagnostics: Sequence[Diagnostic]) -> None:
        self._by_text |= {str(diagnostic): diagnostic for diagnostic in diagnostics}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, problem: BaseException | None, traceback: object) -> bool:
        if isinstance(problem, UserError):
            self.add(problem.diagnostics)
        return isinstance(problem, UserError)
