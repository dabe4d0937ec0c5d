"""Which of a project's files git ignores."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from kbuild.diagnostics import error
from kbuild.engine.probes import ask, which
from kbuild.manifest.project import MANIFEST


def ignored_files(root: Path, names: Collection[Path]) -> set[Path]:
    """Those of `names` that git ignores. They are relative to the project, and pass through no link."""
    if not which("git"):
        if any((root / folder / ".gitignore").exists() for name in names for folder in name.parents):
            raise error("kbuild needs git to tell which files .gitignore lists", help="install git")
        return set()
    found = _check(root, {*names, Path(MANIFEST)})
    if found is None or Path(MANIFEST) in found:  # no repository, or one that the project is no part of
        with tempfile.TemporaryDirectory() as stand_in:
            ask("git", f"--git-dir={stand_in}", "init", "--quiet")
            found = _check(root, names, f"--git-dir={stand_in}", "--work-tree=.")
    if found is None:
        raise error("git cannot tell which files are ignored")
    return found


def _check(root: Path, names: Collection[Path], *options: str) -> set[Path] | None:
    listed = b"".join(os.fsencode(f"./{name}") + b"\0" for name in names)  # a leading colon would be magic
    command = ["git", *options, "check-ignore", "--no-index", "--stdin", "-z"]
    done = subprocess.run(command, cwd=root, input=listed, capture_output=True, check=False)
    return {Path(os.fsdecode(name)) for name in done.stdout.split(b"\0") if name} if done.returncode < 2 else None
