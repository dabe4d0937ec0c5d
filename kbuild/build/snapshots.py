"""What a build's sources held, so that more can be built from them after they have been edited or removed."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kbuild.build.extension import Extension
from kbuild.build.workspace import Workspace


class Snapshot(NamedTuple):
    files: dict[str, bytes | None]  # of Slang; None where one was looked for in vain
    headers: dict[str, bytes | None]  # of C++, in the same folders; which are read depends on the back end

    @staticmethod
    def of(workspace: Workspace, extension: Extension) -> Snapshot:
        reports = [workspace.last_report(step) for step in workspace.steps]
        files = {path: _contents(path) for report in reports for path in (*report.read, *report.absent)}
        folders = {*(str(Path(path).parent) for path, text in files.items() if text), *extension.include_dirs}
        starts = tuple(f"{folder}/" for folder in folders)
        read = (_unlinked(workspace, path) for path, digest in workspace.sources().items() if digest)
        headers = {path: _contents(path) for path in read if path.startswith(starts) and path not in files}
        return Snapshot(files, headers)

    @property
    def texts(self) -> list[bytes]:
        return [text for text in self.files.values() if text is not None]

    @contextmanager
    def restored(self) -> Iterator[str]:
        """What to put before each path: nothing if no file has changed, or else a folder that holds copies."""
        everything = self.files | self.headers
        if all(_contents(path) == text for path, text in everything.items()):
            yield ""
            return
        with tempfile.TemporaryDirectory() as folder:
            for path, text in everything.items():
                copy = Path(folder + path)
                if text is not None and copy.resolve().is_relative_to(Path(folder).resolve()):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(text)
            yield folder


def _unlinked(workspace: Workspace, path: str) -> str:
    """Compilers reach some folders through links in the workspace."""
    return os.path.realpath(path) if path.startswith(f"{workspace.folder}/") else path


def _contents(path: str) -> bytes | None:
    with suppress(OSError):
        return Path(path).read_bytes()
    return None
