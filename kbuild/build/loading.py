"""Where `load_pickled` used to be. Users' saved checkpoints name it, and cannot be upgraded."""

from kbuild.loading import load_pickled

__all__ = ["load_pickled"]
