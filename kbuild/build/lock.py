"""One build at a time in a folder."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kbuild.build.steps import Observer


@contextmanager
def locked(folder: Path, observer: Observer) -> Iterator[int]:
    """Gives the lock's descriptor. The lock dies with the last process that holds it."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                observer.waiting(str(folder))
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.fstat(file.fileno()).st_nlink:  # or else the folder was cleaned while we waited
                    yield file.fileno()
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
