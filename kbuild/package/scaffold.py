"""`kbuild init`."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from kbuild.build.workspace import KBUILD_FOLDER
from kbuild.diagnostics import error
from kbuild.manifest.project import import_name_of, is_package_name

_TAKEN = frozenset({"torch", "kbuild", "pytest", "numpy", "tests", "kernels", "dist", *sys.stdlib_module_names})


def create_project(folder: Path, template: str, name: str | None) -> str:
    """Writes all of the template's files, or none. Gives the package's name."""
    name = name or _name_after(folder)
    if not is_package_name(name) or import_name_of(name) in _TAKEN:
        raise error(f"`{name}` cannot be the name of the package", help="choose another with --name")
    files = _template_files(template, name)
    if existing := [path for path in files if os.path.lexists(folder / path)]:
        raise error(f"{folder} already has {', '.join(existing)}", help="kbuild init never overwrites a file")
    written = []
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with (folder / path).open("x", encoding="utf-8") as file:
                written.append(folder / path)
                file.write(text)
    except OSError:
        for partial in written:
            partial.unlink()
        raise
    return name


def _name_after(folder: Path) -> str:
    name = re.sub(r"[^a-z0-9_]+", "-", folder.resolve().name.lower()).strip("-_")
    usable = is_package_name(name) and import_name_of(name) not in _TAKEN
    return name if usable else f"my-{name[:90] or 'kernels'}".rstrip("-_")


def _template_files(template: str, name: str) -> dict[str, str]:
    installed = KBUILD_FOLDER / "templates"
    root = (installed if installed.is_dir() else KBUILD_FOLDER.parent / "templates") / template
    files = {}
    for path in sorted(root.rglob("*.in")):
        text = path.read_text(encoding="utf-8").replace("@NAME@", name).replace("@PACKAGE@", import_name_of(name))
        files[str(path.relative_to(root).with_suffix("")).replace("dot-", ".")] = text
    return files
