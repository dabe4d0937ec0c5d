"""`[package]`, or pyproject.toml's `[project]`. Its text must stay text in the wheel's metadata."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from kbuild.manifest.document import Node, read_document
from kbuild.manifest.modules import is_importable
from kbuild.manifest.paths import DIST
from kbuild.manifest.version import read_version

PYPROJECT = "pyproject.toml"
MAX_VERSION_LENGTH = 64  # it is part of a file's name

_KEYS = (
    *("name", "version", "description", "readme", "requires-python", "license", "license-files", "authors"),
    *("maintainers", "keywords", "classifiers", "urls", "scripts", "gui-scripts", "entry-points", "dependencies"),
    *("optional-dependencies", "import-names", "import-namespaces", "dynamic"),
)
_DYNAMIC = ("dependencies", "requires-python")  # kbuild adds the needs of the ABI to them
_IN_TORCH_OPS = ("aten", "prim", "prims", "higher_order", "import_module", "load_library", "loaded_libraries")
_TAKEN = frozenset({"torch", "kbuild", DIST, *_IN_TORCH_OPS, *sys.stdlib_module_names})
# Python compiles these on first use, which most manifests never come to.
_CONTROL = r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]"
_SCRIPT_NAME = r"\w[\w.+-]*"
_ENTRY_NAME = r"[^=\[\s#;]([^=]*[^=\s])?"
_OBJECT = r"\w+(\.\w+)*( *: *\w+(\.\w+)*)?( *\[[\w, .-]*\])?"
_EXTRA = r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?"


def import_name_of(name: str) -> str:
    return re.sub(r"[-.]", "_", name)


def is_package_name(name: str) -> bool:
    """Whether both pip and `import` can use it."""
    return bool(re.fullmatch(r"[A-Za-z](?:[\w.-]{0,98}[A-Za-z0-9])?", name)) and is_importable(import_name_of(name))


def is_taken(import_name: str) -> bool:
    """Whether it would be hidden by another module, overwrite one, or be mistaken for an output folder."""
    return import_name in _TAKEN


def python_packages(root: Path, name: str) -> list[Path]:
    return [folder for folder in (root / name, root / "src" / name) if folder.is_dir()]


def read_package(document: Node, root: Path) -> Node:
    table = document.child("package")
    if table.value is None and (root / PYPROJECT).is_file():
        table = read_document(root / PYPROJECT, document.errors).child("project")
    if table.value is None:
        document.add_error("the package has no name or version", "add [package] here, or [project] to pyproject.toml")
    if document.child("version").has(dict) and isinstance(table.value, dict):
        table = _with_version(table, document.child("version"), root)
    table.allow(_KEYS)
    version = table.require("version", 'such as version = "0.1.0"')
    if version.has(str) and len(version.value) > MAX_VERSION_LENGTH:
        version.add_error(f"a version may have up to {MAX_VERSION_LENGTH} characters")
    for key in table.child("dynamic").strings():
        if key.value not in _DYNAMIC:
            key.add_error(
                f"kbuild cannot work out `{key.value}`, so it cannot be `dynamic`",
                "give it its value" + (", or add [version] to kbuild.toml" if key.value == "version" else ""),
            )
    _require_single_lines(table)
    _require_names(table)
    return table


def _with_version(package: Node, source: Node, root: Path) -> Node:
    """The table with the version that `[version]` leads to, which is then no longer dynamic."""
    if "version" in package.value:
        source.add_error("the package has a version already", "remove one of them", source.key.span)
    values = package.value | {"version": "0"}
    with source.collecting_errors():
        values["version"] = read_version(source, root)
    if isinstance(values.get("dynamic"), list):
        values["dynamic"] = [key for key in values["dynamic"] if key != "version"]
    return package._replace(value=values)


def read_import_name(package: Node, chosen: Node) -> str:
    """The name that the package is imported by. `chosen` is `import-name` in [python]."""
    name = package.require("name")
    if not name.has(str):
        return ""
    for each in (name, chosen) if chosen.has(str) else (name,):
        if not is_package_name(each.value) or (each is chosen and not is_importable(each.value)):
            advice = "use letters, digits, `-` and `_`, starting with a letter, and no Python keyword"
            each.add_error(f"`{each.value}` cannot be the name of a package", advice)
            return ""
        if is_taken(import_name_of(each.value)):
            advice = "Python, torch or kbuild has a use for that name"
            each.add_error(f"`{each.value}` cannot be the name of a package", advice)
    return import_name_of(chosen.value if isinstance(chosen.value, str) else name.value)


def _breaks_line(text: str) -> bool:
    return not text.isprintable() and re.search(_CONTROL, text) is not None


def _require_single_lines(node: Node) -> None:
    """Reports every line break in a key or a value, since it would start another field of the metadata."""
    if isinstance(node.value, str) and node.path[1:] not in (("readme", "text"), ("license", "text")):
        if _breaks_line(node.value):
            node.add_error(f"`{node.name}` must be one line of text")
    for member in node.entries() if isinstance(node.value, dict) else ():
        if _breaks_line(member.name):
            member.add_error("a key must be one line of text", span=member.key.span)
        _require_single_lines(member)
    for member in node.items() if isinstance(node.value, list) else ():
        _require_single_lines(member)


def _require_names(table: Node) -> None:
    scripts = [*table.child("scripts").entries(), *table.child("gui-scripts").entries()]
    plugins = [entry for group in table.child("entry-points").entries() for entry in group.entries()]
    extras = table.child("optional-dependencies").entries()
    named = {
        "a script": (scripts, _SCRIPT_NAME),
        "an entry point": (plugins, _ENTRY_NAME),
        "an extra": (extras, _EXTRA),
    }
    for what, (entries, pattern) in named.items():
        for entry in entries:
            if not re.fullmatch(pattern, entry.name):
                entry.add_error(f"`{entry.name}` cannot be the name of {what}", span=entry.key.span)
    for entry in scripts + plugins:
        if entry.has(str) and not re.fullmatch(_OBJECT, entry.value):
            entry.add_error(f"`{entry.value}` does not name a Python object", "write it as `package.module:function`")
