"""The manifest's folders, files and globs."""

from __future__ import annotations

import glob
import os
import re
from itertools import islice
from pathlib import Path

from kbuild.diagnostics import suggest
from kbuild.manifest.document import Node

WORKSPACE, DIST = ".kbuild", "dist"
MAX_MATCHES = 10_000  # of one glob; links that loop give no end of them


def is_output(name: str | Path) -> bool:
    """Whether a path from the project's folder leads into what kbuild writes."""
    return os.path.normpath(name).partition("/")[0] in (WORKSPACE, DIST)


def read_folders(node: Node, root: Path) -> tuple[str, ...]:
    items = _paths(node)
    for item in items:
        if not os.path.isdir(root / item.value):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            item.add_error(f"there is no folder `{item.value}`", _near_path(root, item.value))
    return tuple(str(root / item.value) for item in items)


def read_sources(node: Node, root: Path) -> tuple[tuple[Path, ...], dict[str, list[str]]]:
    """The source files, each once, and what each pattern matched."""
    if node.value == []:
        node.add_error("`sources` needs at least one file")
    sources: dict[tuple[int, int], Path] = {}
    matches = {}
    for item in _paths(node):
        is_literal = os.path.isfile(root / item.value)  # noqa: PTH113 - as above
        pattern = glob.escape(item.value) if is_literal else re.sub(r"(?<![^/])(\*\*/)+", "**/", item.value)
        # Path.glob takes no absolute pattern, and enters hidden folders.
        found = glob.iglob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        names = matches[pattern] = sorted(islice(found, MAX_MATCHES + 1))
        if len(names) > MAX_MATCHES:
            item.add_error(f"`{item.value}` matches more than {MAX_MATCHES:,} paths", "a link to a folder may loop")
            continue
        paths = [root / name for name in names if is_literal or not is_output(name)]
        paths = list(filter(os.path.isfile, paths))
        if not paths:
            item.add_error(f"no file matches `{item.value}`", _near_path(root, item.value))
        for path in paths:
            if path.suffix in (".h", ".hpp", ".cuh"):
                item.add_error(f"{path.name} is a header, not a source", "leave it out: kbuild follows includes")
            status = path.stat()
            sources.setdefault((status.st_dev, status.st_ino), path)
    return tuple(sources.values()), matches


def _paths(node: Node) -> list[Node]:
    items = node.strings()
    for item in items:
        if "\0" in item.value:
            item.add_error("a path cannot hold a null character")
    return [item for item in items if "\0" not in item.value]


def _near_path(root: Path, text: str) -> str | None:
    """A spelling suggestion for the first part of the path that does not exist."""
    parts = Path(text).parts
    for index, part in enumerate(parts):
        names = glob.glob("*", root_dir=root.joinpath(*parts[:index]))  # noqa: PTH207 - it hides unreadable folders
        near = None if part in names else suggest(part, names)
        if near:
            return near
    return None
