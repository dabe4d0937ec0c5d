"""Fits an image with 2-D Gaussians. kbuild adds the module `ops` to this package."""

from .model import Splats, fit
from .rendering import render

__all__ = ["Splats", "fit", "render"]
