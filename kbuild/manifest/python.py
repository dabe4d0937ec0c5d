"""`[python]`: the name that the package is imported by, and the Python code that goes into the wheel."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kbuild.diagnostics import Diagnostic
from kbuild.manifest.document import Node
from kbuild.manifest.modules import is_importable
from kbuild.manifest.package import is_taken, python_packages, read_import_name

# Folders that are often packages, and are not meant to be installed.
_NOT_SHIPPED = ("test", "tests", "testing", "benchmark", "benchmarks", "bench", "docs", "example", "examples", "build")


class Python(NamedTuple):
    import_name: str
    places: dict[str, Path]  # the folder of each package and the file of each module, by its name
    is_listed: bool  # whether the manifest says which they are

    def left_out(self, root: Path) -> Iterator[Diagnostic]:
        """A warning for each package in the project that the wheel lacks, unless the manifest lists its packages."""
        starts = [] if self.is_listed else [*root.glob("*/__init__.py"), *root.glob("src/*/__init__.py")]
        for folder in sorted(start.parent for start in starts):
            if is_importable(folder.name) and folder.name not in (*self.places, *_NOT_SHIPPED):
                shown = folder.relative_to(root)
                help = f'add [python] with packages = ["{shown}"]; or with packages = [], if that is meant'
                yield Diagnostic(f"the Python package {shown}/ is not in the wheel", None, help, severity="warning")


def read_python(table: Node, package: Node, root: Path) -> Python:
    table.allow(("import-name", "packages"))
    named, listed = table.child("import-name"), table.child("packages")
    import_name = read_import_name(package, named)
    places: dict[str, Path] = {}
    for item in listed.entries() if isinstance(listed.value, dict) else listed.one_or_more():
        if not item.has(str):
            continue
        path = Path(os.path.normpath(root / item.value))
        name = item.name if isinstance(listed.value, dict) else path.name.removesuffix(".py")
        # Unlike Path's methods, these do not raise on a name that is too long or has a null character.
        if not (os.path.isdir(path) or (path.suffix == ".py" and os.path.isfile(path))):  # noqa: PTH112, PTH113
            item.add_error(f"there is no folder or Python file `{item.value}`")
        elif not path.is_relative_to(root):
            item.add_error(f"`{item.value}` lies outside the project")
        elif not is_importable(name) or is_taken(name) or name in places or (name == import_name and path.is_file()):
            item.add_error(
                f"`{item.value}` cannot be installed as `{name}`", "give it a name in a table: { name = path }"
            )
        else:
            places[name] = path
    usual = python_packages(root, import_name) if import_name and import_name not in places else []
    if len(usual) > 1:
        message = f"both {import_name}/ and src/{import_name}/ could be the package"
        package.child("name").add_error(message, "keep one of them")
    if usual:
        places[import_name] = usual[0]
    return Python(import_name, places, listed.value is not None)
