"""An editable install's import hook. A copy lies in site-packages, where kbuild itself may be absent.

The package's Python files are used where they are, and its compiled modules from the project's build folder.
Python runs this at every start, so all else is imported only when the package is.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from pathlib import Path
    from types import ModuleType
    from typing import Any

STAMP = "made-from.json"


def install(package: str, root: str, folder: str, options: dict[str, Any]) -> None:
    sys.meta_path.insert(0, _Finder(package, root, folder, options))


def file_digest(path: Path) -> str | None:
    """As the build takes it. None if there is no such file."""
    import hashlib

    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    except OSError:
        return None


class _Finder:
    def __init__(self, package: str, root: str, folder: str, options: dict[str, Any]) -> None:
        self.package = package
        self.root = root
        self.folder = folder
        self.options = options

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if package != self.package:
            return None
        from importlib.util import spec_from_file_location
        from pathlib import Path

        root, built = Path(self.root), Path(self.folder, *inner)
        if inner:
            if not built.is_dir():  # only a subpackage with compiled modules lies in two places
                return None
        elif not root.is_dir():
            raise ImportError(f"{name} is an editable install of {root}, which is gone", name=name)
        elif reason := _why_stale(root, built):
            self._rebuild(reason)
        own = Path(package, *inner)
        folders = [*(folder for folder in (root / own, root / "src" / own) if folder.is_dir()), built]
        start = next(folder / "__init__.py" for folder in folders if (folder / "__init__.py").is_file())
        return spec_from_file_location(name, start, submodule_search_locations=list(map(str, folders)))

    def _rebuild(self, reason: str) -> None:
        from importlib.util import find_spec

        if find_spec("kbuild") is None:
            raise ImportError(
                f"{self.package} is out of date, since {reason}: run `pip install -e {self.root}` again, "
                "or install kbuild in this environment, and imports will rebuild it",
                name=self.package,
            )
        from kbuild.package.editable import rebuild

        print(f"kbuild: rebuilding {self.package}, since {reason}", file=sys.stderr)
        rebuild(self.package, self.root, self.folder, self.options)


def _why_stale(root: Path, built: Path) -> str | None:
    import glob
    import json

    try:
        stamp = json.loads((built / STAMP).read_bytes())
    except (OSError, ValueError):
        return "its build is gone"
    for name, digest in stamp["files"].items():
        if file_digest(root / name) != digest:
            return f"{name} changed"
    for pattern, names in stamp["patterns"].items():
        if sorted(glob.glob(pattern, root_dir=root, recursive=True)) != names:  # noqa: PTH207 - as in the manifest
            return f"other files now match {pattern}"
    return None
