"""Where a project's builds go, and removing them: `kbuild clean`."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kbuild.diagnostics import UserError, error
from kbuild.engine.atomic_files import PARTIAL
from kbuild.engine.lock import locked
from kbuild.engine.steps import Observer
from kbuild.manifest.paths import DIST, WORKSPACE
from kbuild.manifest.project import Project, read_project
from kbuild.toolchain.cxx import FREE_THREADED

WHEEL_NAME = "package/wheel-name"  # in the workspace: the name of the last wheel in dist/
HUB_REPOSITORY = f"{DIST}/kernels"  # what `--format kernels` writes
_OUTDATED = ".kbuild-outdated"


def workspace_of(root: Path) -> Path:
    """The project's build folder. It may be a link to another disk, but not to files that a build could overwrite."""
    folder = root / WORKSPACE
    if folder.is_symlink():
        names = os.listdir(folder) if folder.is_dir() else None  # noqa: PTH208
        if names is None or (names and "lock" not in names):
            message = f"{WORKSPACE} is a link to {folder.readlink()}, which is neither an empty folder nor kbuild's own"
            raise error(message, help="remove the link, or point it at an empty folder")
        if not names:
            (folder / "lock").touch()
    return folder


def _last_wheel(root: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return [Path((root / WORKSPACE / WHEEL_NAME).read_text()).name]
    return []


def _wheels_like(wheel: Path, any_version: bool = False) -> list[Path]:
    """kbuild's wheels beside it of the same package and, but for what follows a `+`, the same version.

    A folder that dist/ links to may be shared, so there only the last build's wheel counts.
    """
    from kbuild.package.wheel.archive import made_by_kbuild

    def identity(path: Path) -> list[str]:
        return re.split(r"[-+]", path.name)[: 1 if any_version else 2]

    folder = wheel.parent
    found = map(folder.joinpath, _last_wheel(folder.parent)) if folder.is_symlink() else folder.glob("*.whl")
    return [path for path in found if identity(path) == identity(wheel) and made_by_kbuild(path)]


def _leftovers(folder: Path) -> list[Path]:
    """The files that killed and failed builds left in a folder."""
    return [] if folder.is_symlink() else [*folder.glob(f".*{PARTIAL}"), *folder.glob(f".*{_OUTDATED}")]


def _wheels(root: Path, project: Project | None, any_version: bool) -> list[Path]:
    """The project's wheels in dist/. If the manifest cannot be read, only the last build says which those are."""
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    names = _last_wheel(root) if any_version or project is None else []
    if project:
        with suppress(InvalidVersion):
            name, version = (project.package.value[key] for key in ("name", "version"))
            names.append(f"{canonicalize_name(name).replace('-', '_')}-{Version(version)}")
    return sorted({path for name in names for path in _wheels_like(root / DIST / name, any_version)})


def _is_for(wheel: Path, machine: str) -> bool:
    """Whether a wheel is for this machine, and for this kind of Python: free-threaded or not."""
    return wheel.stem.endswith(f"_{machine}") and bool(re.search(r"-cp\d+td?-[^-]+$", wheel.stem)) == FREE_THREADED


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def remove_superseded(wheel: Path, machine: str, any_version: bool) -> None:
    """Removes the package's other wheels for the same machine beside it, and what killed and failed builds left."""
    _remove([other for other in _wheels_like(wheel, any_version) if other != wheel and _is_for(other, machine)])
    _remove(_leftovers(wheel.parent))


def set_aside_outdated(root: Path, project: Project | None, machine: str) -> None:
    """Hides the older wheels after a failed build, so that none passes for its result.

    They are renamed rather than deleted, so that a full disk does not cost the last good one.
    """
    with suppress(OSError):
        for wheel in _wheels(root, project, any_version=False):
            if _is_for(wheel, machine):
                wheel.replace(wheel.with_name(f".{wheel.name}{_OUTDATED}"))


def hub_variants(root: Path, machine: str = "*") -> list[Path]:
    """The folders that kbuild wrote in the repository for `kernels`, which may hold the user's files too."""
    folders = [glue.parent for glue in (root / HUB_REPOSITORY).glob(f"build/*-{machine}-linux/_kbuild")]
    return sorted(folder for folder in folders if not folder.is_symlink())


def clean(root: Path, observer: Observer) -> list[Path]:
    """Removes what kbuild built, and returns the paths."""
    project = None
    with suppress(UserError):
        project = read_project(root)
    removed = [*_wheels(root, project, any_version=True), *_leftovers(root / DIST)]
    _remove(removed)
    for variant in hub_variants(root):
        shutil.rmtree(variant)
        removed.append(variant)
    for emptied in (f"{HUB_REPOSITORY}/build", HUB_REPOSITORY, DIST) if removed else ():
        with suppress(OSError):  # it holds the user's own files
            (root / emptied).rmdir()
    folder = root / WORKSPACE
    if folder.is_symlink():
        folder.unlink()
        removed.append(folder)
    elif folder.is_dir():
        with locked(folder, observer):
            shutil.rmtree(folder)
        removed.append(folder)
    return removed
