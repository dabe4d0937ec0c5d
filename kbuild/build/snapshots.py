"""What a build's sources held, so that more can be built from them after they have been edited or removed."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kbuild.build.extension import Extension
from kbuild.build.workspace import Workspace


class Snapshot(NamedTuple):
    files: dict[Path, bytes | None]  # None where one was looked for in vain

    @staticmethod
    def of(workspace: Workspace) -> Snapshot:
        reports = [workspace.last_report(step) for step in workspace.steps]
        paths = [Path(path) for report in reports for path in (*report.read, *report.absent)]
        return Snapshot({path: _contents(path) for path in paths})

    @property
    def texts(self) -> list[bytes]:
        return [text for text in self.files.values() if text is not None]

    @contextmanager
    def restored(self, extension: Extension) -> Iterator[Extension]:
        """The extension itself if nothing has changed, or else one that reads a copy."""
        if all(_contents(path) == text for path, text in self.files.items()):
            yield extension
            return
        with tempfile.TemporaryDirectory() as folder:

            def copy_of(path: Path | str) -> Path:
                return Path(folder, Path(path).relative_to("/"))

            for path, text in self.files.items():
                if text is not None and copy_of(path).resolve().is_relative_to(Path(folder).resolve()):
                    copy_of(path).parent.mkdir(parents=True, exist_ok=True)
                    copy_of(path).write_bytes(text)
            include_dirs = tuple(str(copy_of(each)) for each in extension.include_dirs)
            yield extension._replace(sources=tuple(map(copy_of, extension.sources)), include_dirs=include_dirs)


def _contents(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None
