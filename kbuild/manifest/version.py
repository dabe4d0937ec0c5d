"""`[version]`: a version that lies in another file, or in git's tags."""

from __future__ import annotations

import re
from pathlib import Path

from kbuild.diagnostics import UserError, error
from kbuild.engine.probes import ask
from kbuild.manifest.document import Node

_ASSIGNED = re.compile(r"""^(?:__version__|VERSION|version)\b[^=\n]*=[^"'\n]*["']([^"'\n]+)["']""", re.M)
_DESCRIBED = re.compile(r"v?(?P<tag>.+)-(?P<distance>\d+)-(?P<commit>g[0-9a-f]+)")


def version_file(table: Node, root: Path) -> Path | None:
    name = table.child("file").value
    return root / name if isinstance(name, str) else None


def read_version(table: Node, root: Path) -> str:
    table.allow(("file", "git"))
    path, from_git = version_file(table, root), table.child("git").get(False)
    if from_git == table.child("file").has(str):
        raise error("[version] needs either `file` or `git = true`", table.span)
    return _from_file(path, table.child("file")) if path else _from_git(root, table.child("git"))


def version_in(text: str) -> str | None:
    found = _ASSIGNED.search(text) or re.fullmatch(r"\s*(\S+)\s*", text)
    return found[1] if found else None


def _from_file(path: Path, named: Node) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, ValueError):
        raise error(f"cannot read `{named.value}`", named.span) from None
    found = version_in(text)
    if found is None:
        help = 'it needs a line such as __version__ = "1.0", or the version and nothing else'
        raise error(f"`{named.value}` has no version", named.span, help)
    return found


def _from_git(root: Path, named: Node) -> str:
    """The nearest tag, such as 1.2 for v1.2; or for the third commit after it, 1.2.post3+gabc1234."""
    if (root / "PKG-INFO").is_file():  # an sdist has no history
        recorded = re.search(r"^Version: (\S+)", (root / "PKG-INFO").read_text(errors="replace"), re.M)
        if recorded:
            return recorded[1]
    try:
        said = ask("git", "-C", str(root), "describe", "--tags", "--long", "--match=v[0-9]*", "--match=[0-9]*")
    except UserError as problem:
        help = "tag a release, as with `git tag v1.0`; a shallow clone needs `git fetch --tags --unshallow`"
        raise error(f"git gives no version: {problem.diagnostics[0].message}", named.span, help) from None
    found = _DESCRIBED.match(said)
    if found is None:
        raise error(f"git gives no version: it says `{said.strip()}`", named.span)
    return found["tag"] if found["distance"] == "0" else f"{found['tag']}.post{found['distance']}+{found['commit']}"
