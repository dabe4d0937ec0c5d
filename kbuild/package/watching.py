"""`kbuild build --watch`: waits until a build could turn out otherwise.

It polls, because sources may lie anywhere, and the network file systems of clusters send no events.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path

from kbuild.diagnostics import UserError
from kbuild.engine.digests import Digests
from kbuild.manifest.package import PYPROJECT
from kbuild.manifest.project import MANIFEST, read_project
from kbuild.package.wheel.contents import metadata_files, package_files

_PAUSE = 0.2


class Watch:
    """Waits for a project's files to change. It is made before a build, so that an edit during the build counts."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._digests = Digests(root, {})
        self._outline_before = self._outline()

    def wait(self, files: Mapping[str, str | None]) -> None:
        """Returns after a change. `files` are those that the build looked at, with their digests."""
        while self._outline() == self._outline_before:
            if any(self._digests.file(path) != digest for path, digest in files.items()):
                break
            time.sleep(_PAUSE)
        time.sleep(_PAUSE / 4)  # editors save in several steps

    def _outline(self) -> object:
        """The manifest, and the files that it now takes in."""
        manifests = [self._digests.file(name) for name in (MANIFEST, PYPROJECT)]
        try:
            project = read_project(self._root)
            matches = [module.matches for module in project.modules]
            return manifests, matches, package_files(project), metadata_files(project)
        except (UserError, OSError) as problem:
            return manifests, str(problem)
