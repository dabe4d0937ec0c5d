"""Libraries that link to torch, which may have a `PYBIND11_MODULE` or `TORCH_LIBRARY` of their own.

A module's loader runs this file by its path, so it imports nothing from the rest of the glue.
"""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

# What makes a module the one that was imported.
_IDENTITY = ("__name__", "__package__", "__loader__", "__spec__", "__file__")


def require_torch(name: str, exactly: str | None = None, cuda: str = "", oldest: tuple[int, int] = (2, 10)) -> None:
    """Raises unless this torch can run the module. `exactly` and `cuda` are the versions that the torch ABI pins."""
    if exactly and exactly.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"{name} was built for torch {exactly}, but this is torch {torch.__version__}: "
            'install that version, rebuild it, or build it with abi = "stable"'
        )
    if cuda and cuda.partition(".")[0] != (torch.version.cuda or "").partition(".")[0]:
        found = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        raise ImportError(
            f"{name} was built for torch with CUDA {cuda}, but this torch has {found}: "
            'install that build of torch, rebuild it, or build it with abi = "stable"'
        )
    if not exactly and tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < oldest:
        raise ImportError(
            f"{name} was built for torch {oldest[0]}.{oldest[1]} or later, but this is torch "
            f'{torch.__version__}: upgrade torch, or build it with abi = "torch"'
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
