"""Writes that a reader, or the build after a killed one, never sees half done."""

from __future__ import annotations

import os
from pathlib import Path

PARTIAL = ".kbuild-partial"


def partial_beside(path: Path) -> Path:
    return path.with_name(f".{os.urandom(8).hex()}{PARTIAL}")


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(path)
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
