"""Paths that nvcc can take: it pastes them into shell commands, and splits options at commas."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from kbuild.engine.digests import digest_of

LINKS = "links"


def is_plain(path: str) -> bool:
    return re.fullmatch(r"[\w/.+@-]+", path, re.ASCII) is not None


def plain_folder(folder: str, workspace: Path) -> str:
    """The folder itself if its path is plain, or else a link to it in the workspace."""
    if is_plain(folder):
        return folder
    name = f"{LINKS}/{digest_of(folder)[:12]}"
    link = workspace / name
    if not link.is_symlink():
        import shutil

        shutil.rmtree(link, ignore_errors=True)  # what a copy that followed the link left
        link.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):  # another worker made it
            link.symlink_to(folder)
    return name
