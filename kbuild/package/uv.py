"""What the build back end does for uv, which decides by pyproject.toml alone what to install and when to rebuild."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli
from packaging.markers import Marker
from packaging.version import Version

from kbuild.manifest.package import PYPROJECT

LOCK = "uv.lock"


def running_uv() -> str | None:
    """The uv that started this process, if one did."""
    return os.environ.get("UV") or None


def find_lock(root: Path) -> Path | None:
    """The project's lock file, or that of the workspace that holds it."""
    return next((folder / LOCK for folder in (root, *root.parents) if (folder / LOCK).is_file()), None)


def locked_torch(root: Path) -> str | None:
    """The release of torch that uv installs for this Python, or None if the lock file does not settle that."""
    lock = find_lock(root)
    if lock is None or not running_uv():
        return None
    versions = set()
    with suppress(ValueError, KeyError):  # a lock file of another format
        for package in tomli.loads(lock.read_text(encoding="utf-8"))["package"]:
            markers = package.get("resolution-markers", ())
            if package["name"] == "torch" and (not markers or any(Marker(each).evaluate() for each in markers)):
                versions.add(Version(package["version"]).public)
    return versions.pop() if len(versions) == 1 else None


def expire_cached_wheel(root: Path, inputs: Collection[Path]) -> None:
    """Makes uv ask for the wheel again next time, unless the project's cache keys cover all of its inputs.

    uv reuses a wheel until the status of a file in `tool.uv.cache-keys` changes, which by default means
    pyproject.toml and no source. Setting a file's times to what they are changes its status and nothing else.
    """
    keys = _cache_keys(root)
    if not keys or {path.resolve() for path in inputs} <= keys:
        return
    key = root / PYPROJECT if (root / PYPROJECT).resolve() in keys else min(keys)
    with suppress(OSError):  # files that cannot be changed are not being edited either
        status = key.stat()
        try:
            os.utime(key, ns=(status.st_atime_ns, status.st_mtime_ns))
        except PermissionError:
            os.utime(key)  # anyone who may write to the file may do this


def _cache_keys(root: Path) -> set[Path]:
    settings: Any = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        settings = dict(tomli.loads((root / PYPROJECT).read_text(encoding="utf-8-sig"))["tool"]["uv"])
    keys = settings.get("cache-keys", [PYPROJECT])
    patterns = [key.get("file") if isinstance(key, dict) else key for key in keys] if isinstance(keys, list) else []
    found = set()
    for pattern in patterns:
        if isinstance(pattern, str):
            names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 - it may lead out of the project
            found |= {(root / name).resolve() for name in names if (root / name).is_file()}
    return found
