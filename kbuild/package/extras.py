"""The packages that only some commands need."""

from __future__ import annotations

import os
from importlib.util import find_spec

from kbuild.diagnostics import error


def require_installed(command: str, *packages: str) -> None:
    missing = [package for package in packages if find_spec(package) is None]
    if missing:
        install = "uv add --dev" if os.environ.get("UV") else "pip install"
        raise error(f"`kbuild {command}` needs {' and '.join(missing)}", help=f"run `{install} {' '.join(missing)}`")
