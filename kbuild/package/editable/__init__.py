"""Editable installs. Hooks that are already installed import `rebuild` from here, so that name must stay."""

from kbuild.package.editable.rebuilding import rebuild

__all__ = ["rebuild"]
