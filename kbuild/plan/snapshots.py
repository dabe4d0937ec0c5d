"""What a build's sources held, so that more can be built from them after they have been edited or removed."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kbuild.engine.workspace import Workspace
from kbuild.plan.extension import Extension

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*\\?["<]([^">\\\n\0]+)')  # also within a `__requirePrelude`'s string


class Snapshot(NamedTuple):
    files: dict[str, bytes | None]  # None where one was looked for in vain

    @staticmethod
    def of(workspace: Workspace, extension: Extension) -> Snapshot:
        """A snapshot of the sources that a build read, and of the C++ headers in their folders.

        The headers are found by name, as another back end may read others.
        """
        reports = [workspace.last_report(step) for step in workspace.steps]
        files = {path: _contents(path) for report in reports for path in (*report.read, *report.absent)}
        pending = [path for path, text in files.items() if text]
        folders = [*(Path(path).parent for path in pending), *map(Path, extension.include_dirs)]
        for path in pending:
            for name in map(os.fsdecode, _INCLUDE.findall(files[path] or b"")):
                for header in (os.path.normpath(folder / name) for folder in (Path(path).parent, *folders)):
                    if header not in files and not name.startswith("/"):
                        files[header] = _contents(header)
                        pending.append(header)
        return Snapshot(files)

    @property
    def texts(self) -> list[bytes]:
        return [text for text in self.files.values() if text is not None]

    @contextmanager
    def restored(self) -> Iterator[str]:
        """Yields a prefix for the sources' paths: empty if no file has changed, or else a folder that holds copies."""
        if all(_contents(path) == text for path, text in self.files.items()):
            yield ""
            return
        with tempfile.TemporaryDirectory() as folder:
            for path, text in self.files.items():
                copy = Path(folder + path)
                if text is not None and copy.resolve().is_relative_to(Path(folder).resolve()):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(text)
            yield folder


def _contents(path: str) -> bytes | None:
    with suppress(OSError):
        return Path(path).read_bytes()
    return None
