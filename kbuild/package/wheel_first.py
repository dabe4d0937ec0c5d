"""A pytest plugin, copied beside an unpacked wheel: its package wins, whatever pytest puts on sys.path."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_SITE = str(Path(__file__).absolute().parent)


class _WheelFirst:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_SITE]) if path is None else None


sys.meta_path.insert(0, _WheelFirst())
