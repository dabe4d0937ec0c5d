"""Writes that a reader, or the build after a killed one, never sees half done."""

from __future__ import annotations

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    partial = _partial(path)
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as problem:
        problem.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_if_changed(path: Path, data: bytes) -> None:
    if not path.is_file() or path.read_bytes() != data:
        write_atomically(path, data)


def link_atomically(path: Path, target: str) -> None:
    if not path.is_symlink() or str(path.readlink()) != target:
        partial = _partial(path)
        partial.symlink_to(target)
        partial.replace(path)


def _partial(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{os.urandom(8).hex()}.partial")
