"""Libraries of the torch ABI, which may have a `PYBIND11_MODULE` or `TORCH_LIBRARY` of their own.

A top-level module runs this file by its path, so it imports nothing from the rest of the glue.
"""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

# What makes a module the one that was imported.
_IDENTITY = ("__name__", "__package__", "__loader__", "__spec__", "__file__")


def require_torch(name: str, version: str) -> None:
    if version.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"{name} was built for torch {version}, but this is torch {torch.__version__}: "
            'install that version, rebuild it, or build it with abi = "stable"'
        )


def has_module(name: str, path: Path) -> bool:
    """Whether a library defines the module. Loading it to find out also registers its operators."""
    try:
        return hasattr(ctypes.CDLL(str(path.absolute())), f"PyInit_{name.rpartition('.')[2]}")
    except OSError as problem:
        raise ImportError(str(problem), name=name, path=str(path)) from None


def run_module(name: str, path: Path) -> ModuleType:
    """Initialises a library's module. The last part of the name picks the init function."""
    loader = importlib.machinery.ExtensionFileLoader(name, str(path.absolute()))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=loader.path))
    loader.exec_module(module)
    return module


def own_members(name: str, path: Path) -> dict[str, Any]:
    """The members of the library's hand-written module, if it has one."""
    if not has_module(name, path):
        return {}
    importing = sys.modules.pop(name, None)  # an init function of the older kind puts its module there
    try:
        return {key: value for key, value in vars(run_module(name, path)).items() if key not in _IDENTITY}
    finally:
        sys.modules.pop(name, None)
        if importing:
            sys.modules[name] = importing
