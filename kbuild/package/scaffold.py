"""`kbuild init`."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

from kbuild.diagnostics import error
from kbuild.engine.workspace import KBUILD_FOLDER
from kbuild.manifest.package import import_name_of, is_package_name, is_taken
from kbuild.version import __version__

_INSTALLED_TEMPLATES = KBUILD_FOLDER / "templates"  # in a checkout, they lie beside the package
_URL_PUNCTUATION = "%/:@+#=&?[]"  # none of it ends a string in TOML or YAML
_TAKEN_BY_TEMPLATES = ("pytest", "numpy", "tests", "kernels")


def create_project(folder: Path, template: str, name: str | None, ci: str | None, kbuild_url: str | None) -> str:
    """Writes all of the template's files, or none. Returns the package's name.

    Isolated builds and CI get kbuild from `kbuild_url`, or else from their index.
    """
    name = name or _name_after(folder)
    if not _is_usable(name):
        raise error(f"`{name}` cannot be the name of the package", help="choose another with --name")
    source = f" @ {quote(kbuild_url, safe=_URL_PUNCTUATION)}" if kbuild_url else f"~={__version__}"
    words = {"@NAME@": name, "@PACKAGE@": import_name_of(name), "@SOURCE@": source}
    files = _template_files("common", words) | _template_files(template, words)
    files |= _template_files(f"ci/{ci}", words) if ci else {}
    existing = [path for path in files if os.path.lexists(folder / path)]
    if existing:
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


def _is_usable(name: str) -> bool:
    return is_package_name(name) and not is_taken(import_name_of(name)) and name not in _TAKEN_BY_TEMPLATES


def _name_after(folder: Path) -> str:
    name = re.sub(r"[^a-z0-9_]+", "-", folder.resolve().name.lower()).strip("-_")
    return name if _is_usable(name) else f"my-{name[:90] or 'kernels'}".rstrip("-_")


def own_url() -> str | None:
    """Where this kbuild came from, unless that was an index. Installers record it without passwords."""
    from importlib.metadata import distributions

    if not _INSTALLED_TEMPLATES.is_dir():
        return KBUILD_FOLDER.parent.as_uri()
    for installed in distributions(name="kbuild", path=[str(KBUILD_FOLDER.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if origin:
            vcs, inner = origin.get("vcs_info"), origin.get("subdirectory")
            url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else str(origin["url"])
            return f"{url}#subdirectory={inner}" if inner else url
    return None


def _template_files(template: str, words: dict[str, str]) -> dict[str, str]:
    root = (_INSTALLED_TEMPLATES if _INSTALLED_TEMPLATES.is_dir() else KBUILD_FOLDER.parent / "templates") / template
    files = {}
    for path in sorted(root.rglob("*.in")):
        text = re.sub("|".join(words), lambda found: words[found[0]], path.read_text(encoding="utf-8"))
        files[str(path.relative_to(root).with_suffix("")).replace("dot-", ".")] = text
    return files
