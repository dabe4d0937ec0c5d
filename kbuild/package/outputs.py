"""Where a project's builds go, and removing them: `kbuild clean`."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kbuild.build.lock import locked
from kbuild.build.steps import Observer
from kbuild.build.writing import PARTIAL
from kbuild.diagnostics import UserError
from kbuild.manifest.project import Project, read_project

WORKSPACE, DIST = ".kbuild", "dist"
WHEEL_NAME = "package/wheel-name"  # in the workspace: the name of the last wheel in dist/


def _wheels_like(wheel: Path, any_version: bool = False) -> list[Path]:
    """kbuild's wheels beside it of the same package and, but for what follows a `+`, the same version."""
    from kbuild.package.wheel import made_by_kbuild

    def identity(path: Path) -> list[str]:
        return re.split(r"[-+]", path.name)[: 1 if any_version else 2]

    return [path for path in wheel.parent.glob("*.whl") if identity(path) == identity(wheel) and made_by_kbuild(path)]


def _wheels(root: Path, project: Project | None, any_version: bool) -> list[Path]:
    """A manifest that cannot be read leaves only the last build to say which wheels are the project's."""
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    names = []
    if any_version or project is None:
        with suppress(OSError, ValueError):
            names.append(Path((root / WORKSPACE / WHEEL_NAME).read_text()).name)
    if project:
        with suppress(InvalidVersion):
            name, version = (project.package.value[key] for key in ("name", "version"))
            names.append(f"{canonicalize_name(name).replace('-', '_')}-{Version(version)}")
    return sorted({path for name in names for path in _wheels_like(root / DIST / name, any_version)})


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def remove_superseded(wheel: Path, any_version: bool) -> None:
    """Other builds of the package beside it, and what a killed build left."""
    _remove([other for other in _wheels_like(wheel, any_version) if other != wheel])
    _remove(list(wheel.parent.glob(f".*{PARTIAL}")))


def remove_outdated(root: Path, project: Project | None) -> None:
    """After a failed build, an older wheel must not pass for its result."""
    with suppress(OSError):
        _remove(_wheels(root, project, any_version=False))


def clean(root: Path, observer: Observer) -> list[Path]:
    """Gives what it removed."""
    project = None
    with suppress(UserError):
        project = read_project(root)
    removed = [*_wheels(root, project, any_version=True), *(root / DIST).glob(f".*{PARTIAL}")]
    _remove(removed)
    if removed:
        with suppress(OSError):  # it holds the user's own files
            (root / DIST).rmdir()
    folder = root / WORKSPACE
    if folder.is_symlink():
        folder.unlink()
        removed.append(folder)
    elif folder.is_dir():
        with locked(folder, observer):
            shutil.rmtree(folder)
        removed.append(folder)
    return removed
