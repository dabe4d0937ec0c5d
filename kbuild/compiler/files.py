"""The compiler's only contact with the file system."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from kbuild.diagnostics import Source, Span, error

MAX_FILE_BYTES = 16 << 20


class Files:
    """Reads sources, and remembers what a result depends on."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = Path(os.path.abspath(root or ""))  # noqa: PTH100 - messages name files relative to it
        self.read: dict[Path, Source] = {}
        self.absent: set[Path] = set()  # looked for in vain: creating one may change the result

    def find(self, candidates: Iterable[Path]) -> Path | None:
        for path in candidates:
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
                return path
            self.absent.add(path)
        return None

    def source(self, path: Path, named_at: Span | None = None) -> Source:
        if path not in self.read:
            name = os.path.relpath(path, self.root) if path.is_relative_to(self.root) else str(path)
            try:
                if path.stat().st_size > MAX_FILE_BYTES:
                    raise error(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", named_at)
                self.read[path] = Source(name, path.read_text(encoding="utf-8-sig", errors="replace"))
            except OSError as problem:
                raise error(f"cannot read {name}: {problem.strerror}", named_at) from None
        return self.read[path]
