"""The cache of objects and loaded modules that kbuild keeps outside projects."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from kbuild.diagnostics import error
from kbuild.engine.atomic_files import PARTIAL, write_atomically
from kbuild.engine.digests import digest
from kbuild.engine.lock import remove_unless_locked

_DEFAULT_LIMIT = "2G"
_TRIMMED = ("objects", "load")
_ENTRY = re.compile(rf"[0-9a-f]{{32}}|\..*{re.escape(PARTIAL)}")


def cache_folder() -> Path:
    chosen = os.environ.get("KBUILD_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kbuild")
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 - Path's raises when there is no home


def size_limit() -> int:
    text = os.environ.get("KBUILD_CACHE_SIZE") or _DEFAULT_LIMIT
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", text, re.I | re.ASCII)
    if found:
        return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))
    raise error(f"KBUILD_CACHE_SIZE is `{text}`, which is not a size", help="write one as 500M or 10G")


def private_folder(name: str) -> Path:
    """A folder of the cache that only this user can reach, since code is loaded from it."""
    folder = cache_folder() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise error(f"the cache {folder} belongs to another user", help="set KBUILD_CACHE_DIR to a folder of your own")
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)
    return folder


def fetch_object(key: str) -> bytes | None:
    """A cached object, or None if it is absent or damaged. A project builds without a cache, so this never fails."""
    with suppress(OSError):
        path = private_folder("objects") / key
        expected, _, data = path.read_bytes().partition(b"\n")
        if digest(data).encode() == expected:
            mark_used(path)
            return data
    return None


def store_object(key: str, data: bytes) -> None:
    with suppress(OSError):
        path = private_folder("objects") / key
        write_atomically(path, digest(data).encode() + b"\n" + data)
        note_growth(path)


def mark_used(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)


def note_growth(entry: Path) -> None:
    """Keeps the cache within its limit. Measuring it is slow, so that waits until a tenth of the limit was added."""
    limit = size_limit()
    with suppress(OSError):
        growth = private_folder("usage") / "added"
        with growth.open("ab") as file:
            file.write(b"%d\n" % _size(entry))
        if sum(map(int, re.findall(rb"\d{1,18}", growth.read_bytes()))) > limit // 10:
            growth.unlink()
            _trim(limit - limit // 10)


def _trim(target: int) -> None:
    """Removes the entries that were used longest ago."""
    entries = []
    for name in _TRIMMED:
        for path in private_folder(name).iterdir():
            if _ENTRY.fullmatch(path.name):
                with suppress(OSError):  # another process is trimming too
                    entries.append((path.stat().st_mtime_ns, _size(path), path))
    excess = sum(size for _, size, _ in entries) - target
    for _, size, path in sorted(entries):
        if excess <= 0:
            return
        with suppress(OSError):
            if path.is_dir():
                remove_unless_locked(path)
            else:
                path.unlink()
            excess -= size


def _size(entry: Path) -> int:
    return sum(path.lstat().st_size for path in (entry, *entry.rglob("*")))
