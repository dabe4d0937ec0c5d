"""Content hashes of files."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Mapping
from pathlib import Path

_SECOND = 10**9


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of(*values: object) -> str:
    return digest(ascii(values).encode())


def signature(status: os.stat_result) -> str:
    """A summary of a file's status that changes with every write, since no program can set ctime back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class Digests:
    """Hashes files, but not again while their signatures stay the same."""

    def __init__(self, folder: Path, known: Mapping[str, list[str]]) -> None:
        self._folder = f"{folder}/"
        self.known = dict(known)  # path: [signature, digest]
        self.seen: dict[str, str | None] = {}  # each file that was asked about, as it first was

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(path if path.startswith("/") else self._folder + path)  # noqa: PTH116 - a no-op's hot loop
        except OSError:
            return None

    def file(self, path: str) -> str | None:
        """A file's digest, or None if there is no such file."""
        found = self._digest(path)
        self.seen.setdefault(path, found)
        return found

    def _digest(self, path: str) -> str | None:
        status = self.status(path)
        if status is None:
            return None
        if stat.S_ISDIR(status.st_mode):
            return "folder"  # so that one which was missing counts as new
        current = signature(status)
        known = self.known.get(path)
        if known and known[0] == current:
            return known[1]
        # A second write within one tick of the file system's clock would leave the signature as it is.
        tick = _SECOND // 50 if status.st_ctime_ns % _SECOND else 2 * _SECOND
        settled = time.time_ns() - status.st_ctime_ns > tick
        try:
            found = digest(Path(self._folder, path).read_bytes())
        except OSError:
            return None
        if settled:
            self.known[path] = [current, found]
        return found

    def tree(self, root: Path) -> str:
        found: list[tuple[str, str | None]] = []
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            found += [(name, self.file(f"{folder}/{name}")) for name in sorted(names)]
        return digest_of(found)
