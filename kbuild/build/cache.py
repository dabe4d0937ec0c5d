"""What kbuild keeps outside projects."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from kbuild.build.digests import digest
from kbuild.build.writing import write_atomically
from kbuild.diagnostics import error


def cache_folder() -> Path:
    chosen = os.environ.get("KBUILD_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kbuild")
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 - Path's raises when there is no home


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
    """None if it is absent or damaged. A project builds without a cache, so no fault of the cache is an error."""
    with suppress(OSError):
        expected, _, data = (private_folder("objects") / key).read_bytes().partition(b"\n")
        if digest(data).encode() == expected:
            return data
    return None


def store_object(key: str, data: bytes) -> None:
    with suppress(OSError):
        write_atomically(private_folder("objects") / key, digest(data).encode() + b"\n" + data)
