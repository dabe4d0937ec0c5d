"""Turns the rest of `setup()`'s arguments into the manifest's `[package]`, `[version]` and `[python]`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import tomli

from kbuild.diagnostics import error
from kbuild.manifest.package import PYPROJECT, import_name_of
from kbuild.manifest.version import version_in
from kbuild.package.setup_py.extensions import Table

_RENAMED = {"description": "description", "python_requires": "requires-python", "classifiers": "classifiers"}
CARRIED = (
    *(*_RENAMED, "name", "version", "install_requires", "extras_require", "keywords", "author", "author_email", "url"),
    *("project_urls", "license", "long_description", "entry_points", "use_scm_version"),
    *("packages", "package_dir", "py_modules"),
)
_VERSION_FILES = ("__init__.py", "version.py", "_version.py", "__about__.py", "version.txt", "VERSION")


def package_tables(root: Path, arguments: Table, extensions: Sequence[str], notes: list[str]) -> dict[str, Table]:
    """The three tables, any of which may be empty. `extensions` has the extensions' whole names."""
    project = _pyproject(root).get("project")
    name = (project or arguments).get("name") or root.name
    places = _places(root, arguments)
    homes = [each.partition(".")[0] for each in extensions if "." in each]
    packages = [each for each, place in places.items() if (root / place).is_dir()]
    # The libraries need a package to lie in, which must not hide a module or a folder that setup.py does not install.
    usual = import_name_of(name)
    import_name = [*homes, *sorted(packages, key=lambda each: each != usual), f"{usual}_libraries"][0]
    python: Table = {} if import_name == usual else {"import-name": import_name}
    is_named_by_path = all(Path(place).stem == each for each, place in places.items())
    python["packages"] = list(places.values()) if is_named_by_path else places
    version = {} if project and "version" in project else _version_source(root, arguments, list(places.values()))
    if project is None:
        return {"package": _package(root, name, arguments, not version, notes), "version": version, "python": python}
    dynamic = set(project.get("dynamic", ())) - ({"version"} if version else set())
    if not dynamic:
        return {"version": version, "python": python}
    notes.append(f"{PYPROJECT} leaves {', '.join(sorted(dynamic))} to setup.py, so [package] stands in for [project]")
    given = {key: value for key, value in _package(root, name, arguments, True, notes).items() if key in dynamic}
    static = {key: value for key, value in project.items() if key != "dynamic"}
    return {"package": static | given, "version": version, "python": python}


def _pyproject(root: Path) -> Table:
    try:
        return tomli.loads((root / PYPROJECT).read_text(encoding="utf-8")) if (root / PYPROJECT).is_file() else {}
    except ValueError as problem:
        raise error(f"cannot read {PYPROJECT}: {problem}") from None


def _places(root: Path, arguments: Table) -> dict[str, str]:
    """The path of each top-level package and module."""
    folders, places = arguments.get("package_dir", {}), {}
    for name in dict.fromkeys(each.partition(".")[0] for each in arguments.get("packages", ())):
        places[name] = root / folders.get(name, Path(folders.get("", ""), name))
    for name in arguments.get("py_modules", ()):
        places[name] = root / folders.get("", "") / f"{name}.py"
    return {name: os.path.relpath(path, root) for name, path in places.items() if path.exists()}


def _version_source(root: Path, arguments: Table, folders: Sequence[str]) -> Table:
    """`[version]`, if the version comes from git or from a file other than setup.py."""
    if arguments.get("use_scm_version"):
        return {"git": True}
    version = str(arguments.get("version", "")).partition("+")[0]
    if version and version not in (root / "setup.py").read_text(errors="replace"):
        for path in (root / folder / name for folder in (*folders, ".") for name in _VERSION_FILES):
            if path.is_file() and version_in(path.read_text(errors="replace")) == version:
                return {"file": os.path.relpath(path, root)}
    return {}


def _package(root: Path, name: str, arguments: Table, has_version: bool, notes: list[str]) -> Table:
    table: Table = {"name": name}
    if has_version:
        table["version"] = str(arguments.get("version", "0.0.0")).partition("+")[0]
    table |= {key: arguments.get(old) for old, key in _RENAMED.items()}
    table["description"] = " ".join((table["description"] or "").split())
    readmes = [path for path in root.glob("README.*") if path.suffix in (".md", ".rst")]
    same = [path.name for path in readmes if path.read_text(errors="replace") == arguments.get("long_description")]
    table["readme"] = same[0] if same else None
    if "long_description" in arguments and not same:
        notes.append("`long_description` is not the text of a README: name its file in `readme`")
    table["license"] = {"text": arguments["license"]} if "license" in arguments else None
    author = {key: arguments[old] for old, key in (("author", "name"), ("author_email", "email")) if old in arguments}
    table["authors"] = [author] if author else None
    keywords = arguments.get("keywords", [])
    table["keywords"] = re.findall(r"[^,\s]+", keywords) if isinstance(keywords, str) else keywords
    table["urls"] = ({"Homepage": arguments["url"]} if "url" in arguments else {}) | arguments.get("project_urls", {})
    table["dependencies"] = _lines(arguments.get("install_requires", ()))
    table["optional-dependencies"] = {
        extra: _lines(each) for extra, each in arguments.get("extras_require", {}).items()
    }
    groups = arguments.get("entry_points", {})
    if isinstance(groups, dict):
        pairs = {group: [line.partition("=") for line in _lines(lines)] for group, lines in groups.items()}
        entries = {group: {key.strip(): value.strip() for key, _, value in each} for group, each in pairs.items()}
        table["scripts"], table["gui-scripts"] = entries.pop("console_scripts", None), entries.pop("gui_scripts", None)
        table["entry-points"] = entries
    else:
        notes.append("`entry_points` is text: list them in `scripts` and `entry-points` of [package]")
    return {key: value for key, value in table.items() if value}


def _lines(value: str | Sequence[str]) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value
    return [line.strip() for line in lines if line.strip() and not line.strip().startswith("#")]
