"""Source distributions. Files get in by being of use to a build or its tests, not by lying in the folder."""

from __future__ import annotations

import gzip
import io
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from kbuild.compiler.files import Files
from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.engine.atomic_files import write_atomically
from kbuild.engine.steps import Observer
from kbuild.manifest.package import PYPROJECT
from kbuild.manifest.paths import DIST
from kbuild.manifest.project import MANIFEST, Project, read_project
from kbuild.package.checking import Additions, check_project
from kbuild.package.ignored import ignored_files
from kbuild.package.secrets import looks_secret
from kbuild.package.wheel.contents import is_program, metadata_files, package_files
from kbuild.package.wheel.metadata import sdist_metadata

# Only a C++ compiler could say which headers are used.
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc")
_USUAL = re.compile(r"(README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG)(\.(md|rst|txt))?|Makefile|conftest\.py|tests?/.*")
_DATE = 1577836800  # 2020: zip files, which a wheel is, know no date before 1980


def write_sdist(root: Path, folder: Path, observer: Observer) -> Path:
    project = read_project(root)
    if not (root / PYPROJECT).is_file():
        raise error(
            f"an sdist needs a {PYPROJECT}", help='give it [build-system] with build-backend = "kbuild.backend"'
        )
    stem, metadata = sdist_metadata(project)
    include_dirs = {
        _name(root, Path(path))
        for extension in project.extensions
        for path in (*extension.include_dirs, *extension.native.for_source(None).include_dirs)
    }
    archive = io.BytesIO()
    with gzip.GzipFile(fileobj=archive, mode="wb", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
        _add(tar, Path(stem, "PKG-INFO"), metadata, 0o644)
        for name in sorted(name for name in include_dirs if name and name.parts):  # they must exist, even if empty
            _add(tar, stem / name, None, 0o755)
        for name in _chosen_files(project, observer):
            path = root / name
            _add(tar, stem / name, path.read_bytes(), 0o755 if is_program(path) else 0o644)
    sdist = folder / f"{stem}.tar.gz"
    write_atomically(sdist, archive.getvalue())
    return sdist


def _add(tar: tarfile.TarFile, name: Path, data: bytes | None, mode: int) -> None:
    entry = tarfile.TarInfo(str(name))
    entry.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
    entry.size, entry.mode, entry.mtime = len(data or b""), mode, _DATE
    tar.addfile(entry, io.BytesIO(data or b""))


def _chosen_files(project: Project, observer: Observer) -> list[Path]:
    root = project.root
    needed = set(_needed_files(project))
    shipped = {path.relative_to(root) for path in package_files(project)}
    targets = {name: _name(root, (root / name).resolve()) for name in {*needed, *shipped, *_usual_files(root)}}
    ignored = ignored_files(root, set(filter(None, targets.values())))
    chosen = []
    for name, target in sorted(targets.items()):
        if target is None:
            reason = "it leads out of the project"
        elif target in ignored:
            reason = "git ignores it"
        elif looks_secret(root / target) or (target.name.startswith(".") and name not in needed):
            reason = "it looks like a secret"
        else:
            chosen.append(name)
            continue
        if name in needed:
            raise error(f"the build needs {name}, but an sdist cannot hold it: {reason}")
        if name in shipped:
            observer.warning(Diagnostic(f"{name} is left out of the sdist: {reason}", severity="warning"))
    return chosen


def _needed_files(project: Project) -> Iterator[Path]:
    files = Files(project.root)
    errors = [each for each in check_project(project.root, Additions(), files) if each.severity == "error"]
    if errors:
        raise UserError(*errors)
    sources = [*files.read, *(source for extension in project.extensions for source in extension.native.sources)]
    for path in (project.root / MANIFEST, project.root / PYPROJECT, *map(Path, metadata_files(project)), *sources):
        name = _name(project.root, path)
        if name is None:
            raise error(f"the build needs {path}, but an sdist cannot hold it: it lies outside the project")
        yield name


def _usual_files(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if _may_hold_sources(Path(folder, name), root)]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            name = path.relative_to(root)
            if (path.suffix in _HEADERS or _USUAL.fullmatch(str(name))) and path.is_file():
                yield name


def _may_hold_sources(folder: Path, root: Path) -> bool:
    is_environment = any(os.path.lexists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name == "__pycache__" or folder == root / DIST or is_environment)


def _name(root: Path, path: Path) -> Path | None:
    """The path relative to the project, or None if it lies outside."""
    name = Path(os.path.relpath(path, root))
    return None if ".." in name.parts else name
