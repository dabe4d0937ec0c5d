"""A fresh wheel's contents, to be imported without installing it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kbuild.engine.steps import Observer
from kbuild.manifest.project import Project
from kbuild.package.building import Overrides, built_project
from kbuild.package.outputs import workspace_of
from kbuild.package.wheel.archive import members_of, write_members


@contextmanager
def unpacked_wheel(root: Path, overrides: Overrides, observer: Observer, prefix: str) -> Iterator[tuple[Project, str]]:
    """Builds the project, and yields it with a temporary folder from which its package can be imported."""
    folder = workspace_of(root)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True) as site:
        with built_project(root, overrides, observer) as built:
            write_members(Path(site), members_of(built.wheel))
        yield built.project, site
