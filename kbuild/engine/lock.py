"""One build at a time in a folder."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kbuild.engine.atomic_files import partial_beside
from kbuild.engine.steps import Observer


@contextmanager
def locked(folder: Path, observer: Observer) -> Iterator[int]:
    """Locks a folder, and yields the lock's descriptor. The lock dies with the last process that holds it."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            file = (folder / "lock").open("a+b")
        except FileNotFoundError:
            if folder.exists() and (folder / "lock").is_symlink():
                raise
            continue  # the folder was removed just now
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                observer.waiting(str(folder))
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.fstat(file.fileno()).st_nlink:  # or else the folder was removed while we waited
                    yield file.fileno()
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)


def remove_locked(folder: Path) -> None:
    """Removes a folder whose lock the caller holds, first moving it out of the way of a build that starts meanwhile."""
    aside = partial_beside(folder)
    folder.rename(aside)
    shutil.rmtree(aside)


def remove_unless_locked(folder: Path) -> None:
    """Removes a folder, or raises BlockingIOError if a build holds its lock."""
    with (folder / "lock").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_locked(folder)
