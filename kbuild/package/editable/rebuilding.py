"""Builds a project into the folder from which its editable install imports compiled modules."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kbuild.diagnostics import UserError, error
from kbuild.engine.atomic_files import write_atomically, write_if_changed
from kbuild.engine.digests import Digests
from kbuild.engine.messages import Messages
from kbuild.engine.steps import Observer
from kbuild.manifest.project import MANIFEST
from kbuild.package.building import Built, Overrides, built_project
from kbuild.package.wheel.archive import members_in, members_of
from kbuild.package.wheel.contents import named_package_files
from kbuild.toolchain.archs import parse_archs

_STAMP = "made-from.json"  # Installed hooks look for this name, so it cannot change.


def rebuild(package: str, root: str, folder: str, options: Mapping[str, Any]) -> None:
    """Rebuilds a stale editable install. Its hook calls this during `import`."""
    overrides = Overrides(
        options["backends"],
        parse_archs(options["cuda_archs"]),
        options["checked"],
        cuda_version=options.get("cuda_version"),
        features=options.get("features", ()),
    )
    messages = Messages(verbose=False)
    try:
        with built_into(Path(folder), Path(root), overrides, messages) as built:
            if built.project.import_name != package:
                (Path(folder) / _STAMP).unlink()
                raise error(f"the package is now named {built.project.import_name}", help="install it again")
    except (UserError, OSError) as problem:
        raise ImportError(f"{package} is out of date, and did not build:\n{problem}", name=package) from None
    for diagnostic in messages.warnings:
        warnings.warn(str(diagnostic), stacklevel=1)


@contextmanager
def built_into(folder: Path, root: Path, overrides: Overrides, observer: Observer) -> Iterator[Built]:
    """Leaves what the wheel adds to the user's package in `folder`, and a stamp that says what it was made from."""
    manifest = Digests(root, {}).file(MANIFEST)  # before it is read, so that an edit meanwhile counts
    with built_project(root, overrides, observer, in_dist=False) as built:
        stamp = folder / _STAMP
        stamp.unlink(missing_ok=True)
        _unpack(built, folder)
        files = {MANIFEST: manifest}
        files |= {built.context.workspace.shown(path): digest for path, digest in built.sources().items()}
        torch = built.context.torch.version.partition("+")[0] if built.project.is_pinned else None
        patterns = {pattern: names for module in built.project.modules for pattern, names in module.matches.items()}
        write_atomically(stamp, json.dumps({"files": files, "patterns": patterns, "torch": torch}).encode())
        yield built


def _unpack(built: Built, folder: Path) -> None:
    own = named_package_files(built.project)
    package = members_in(built.project.import_name, members_of(built.wheel))
    files = {"__init__.py": b""} | {name: member.data for name, member in package.items() if name not in own}
    for name, data in files.items():
        write_if_changed(folder / name, data)
    for path in sorted(folder.rglob("*"), reverse=True):  # `__pycache__` too, which goes by seconds and sizes
        if path.is_file() and str(path.relative_to(folder)) not in files:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
