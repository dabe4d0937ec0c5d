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


def install(
    package: str, root: str, folder: str, options: dict[str, Any], uv: list[str], places: dict[str, str]
) -> None:
    """Adds the import hook. If uv made the install, `uv` is that program and the settings that it was given.

    `places` has the folder or the file of each of the user's own packages and modules.
    """
    sys.meta_path.insert(0, _Finder(package, root, folder, options, uv, places))


def file_digest(path: Path) -> str | None:
    """A file's digest, as the build computes it, or None if there is no such file."""
    import hashlib

    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    except IsADirectoryError:
        return "folder"
    except OSError:
        return None


class _Finder:
    def __init__(
        self, package: str, root: str, folder: str, options: dict[str, Any], uv: list[str], places: dict[str, str]
    ) -> None:
        self.places = places
        self.package = package
        self.root = root
        self.folder = folder
        self.options = options
        self.uv = uv

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if package != self.package:
            return _spec_in_place(name, self.places[name]) if name in self.places else None
        from importlib.util import find_spec, spec_from_file_location
        from pathlib import Path

        root, built = Path(self.root), Path(self.folder, *inner)
        if inner:
            if not built.is_dir():  # only a subpackage with compiled modules lies in two places
                return None
        elif not root.is_dir():
            raise ImportError(f"{name} is an editable install of {root}, which is gone", name=name)
        elif self.uv and find_spec("torch") is None:
            message = f"{name} needs torch, which uv installs only if pyproject.toml lists it: run `uv add torch`"
            raise ModuleNotFoundError(message, name="torch")
        elif reason := _why_stale(root, built):
            self._rebuild(reason)
        homes = [Path(self.places[package])] if package in self.places else [root / package, root / "src" / package]
        folders = [*(folder for home in homes if (folder := home.joinpath(*inner)).is_dir()), built]
        start = next(folder / "__init__.py" for folder in folders if (folder / "__init__.py").is_file())
        return spec_from_file_location(name, start, submodule_search_locations=list(map(str, folders)))

    def _rebuild(self, reason: str) -> None:
        from importlib.util import find_spec

        has_kbuild = find_spec("kbuild") is not None
        if not has_kbuild and not self.uv:
            raise ImportError(
                f"{self.package} is out of date, since {reason}: run `pip install -e {self.root}` again, "
                "or install kbuild in this environment, and imports will rebuild it",
                name=self.package,
            )
        print(f"kbuild: rebuilding {self.package}, since {reason}", file=sys.stderr)
        if has_kbuild:
            from kbuild.package.editable import rebuild

            rebuild(self.package, self.root, self.folder, self.options)
            return
        problem = self._rebuild_with_uv()
        if problem:
            raise ImportError(
                f"{self.package} is out of date, and did not build:\n{problem}\n"
                f"If no source is at fault, run `uv sync --reinstall-package {self.package}`",
                name=self.package,
            )

    def _rebuild_with_uv(self) -> str | None:
        """Runs the isolated build again, from uv's cache alone and into no environment. Returns what went wrong."""
        import os
        import shutil
        import subprocess
        import tempfile
        from pathlib import Path

        program, *settings = self.uv
        uv = shutil.which(program) or shutil.which(os.environ.get("UV") or "uv")
        if uv is None:
            return "uv is not on PATH"
        with tempfile.TemporaryDirectory() as scratch:
            command = [uv, "pip", "install", "--offline", "--no-deps", "--python", sys.executable, "--target", scratch]
            done = subprocess.run(
                [*command, *settings, "--editable", "."],
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,
            )
        if done.returncode:
            return done.stderr.decode(errors="replace").strip()
        return _why_stale(Path(self.root), Path(self.folder))


def _spec_in_place(name: str, path: str) -> ModuleSpec | None:
    """The spec of one of the user's packages or modules that holds nothing compiled."""
    from importlib.machinery import ModuleSpec
    from importlib.util import spec_from_file_location
    from pathlib import Path

    place = Path(path)
    start = place / "__init__.py" if place.is_dir() else place
    if start.is_file():
        return spec_from_file_location(name, start)
    if not place.is_dir():
        return None
    namespace = ModuleSpec(name, None)
    namespace.submodule_search_locations = [path]
    return namespace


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
    built_for = stamp.get("torch")
    if built_for:
        from importlib.metadata import distributions

        torch = next(iter(distributions(name="torch")), None)
        if torch and torch.version.partition("+")[0] != built_for:
            return f"torch is no longer {built_for}"
    return None
