"""A build system and Slang compiler for PyTorch kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kbuild.diagnostics import UserError
from kbuild.version import __version__

if TYPE_CHECKING:
    from kbuild.loading import load

__all__ = ["UserError", "__version__", "load"]


def __getattr__(name: str) -> object:
    """Keeps `import kbuild` light: every command and compiler process starts with it."""
    if name == "load":
        from kbuild.loading import load

        return load
    raise AttributeError(f"module 'kbuild' has no attribute {name!r}")
