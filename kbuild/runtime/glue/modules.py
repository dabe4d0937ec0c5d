"""Turns a built library into the module that users import."""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from . import bridge, driver, errors, faults, forks, hand_written
from .descriptions import TANGENT
from .members import DiffTensorView, complete_type, describe, struct_class
from .origins import Origin, Reduced

_EXTENSION = "_kbuild_extension"  # the name of the module in every library
LOADED_MARK = "_kbuild_loaded"  # a file in a package that `kbuild.load` has unpacked
_connecting = threading.Lock()  # since a library keeps the objects that it first makes


def open_module(
    name: str, path: str | os.PathLike[str], reduce: Callable[[], Reduced] | None = None, operators: Any = None
) -> ModuleType:
    """The extension at `path` as a module. A process can load only one version of each path.

    `reduce` gives the call that opens the module in another process; by default, from the same path. `operators` is
    the module that was generated for its entry points.
    """
    origin = Origin(name, reduce or (lambda: (open_module, (name, Path(path).absolute()))), name)
    return _new_module(origin, Path(path), _exports(origin, Path(path), operators, is_loaded=True))


def _new_module(origin: Origin, path: Path, members: dict[str, Any]) -> ModuleType:
    module = ModuleType(origin.name)
    vars(module).update(members | origin.module_members(lambda: module), __file__=str(path))
    return module


def borrow_cpu_code(module: ModuleType, build: Callable[[], ModuleType]) -> None:
    """Makes the module call `build`, at its first launch on the CPU, for another that has the same kernels."""

    def extension_of(opened: ModuleType) -> ModuleType:
        return hand_written.run_module(_EXTENSION, Path(opened.__file__ or ""))

    extension_of(module).borrow_cpu_code(lambda: extension_of(build()).exports_address())


def fill_module(
    namespace: dict[str, Any],
    extension: str,
    variants: Sequence[tuple[dict[str, Any], str]],
    needs: dict[str, Any],
    operators: dict[str, str],
) -> None:
    """Fills a wheel's module from its extension, which lies at the top of the package.

    `needs` has the arguments of `require_torch`, and is empty unless the extension links to torch.
    """
    name, folder = namespace["__name__"], Path(__file__).parent.parent
    if needs:
        hand_written.require_torch(name, **needs)

    def members(origin: Origin, imported_as: str, file_name: str) -> dict[str, Any]:
        path = folder / file_name
        own = hand_written.own_members(imported_as, path) if needs else {}
        if needs and not hand_written.has_module(_EXTENSION, path):
            return own
        generated = file_name in operators and importlib.import_module(f"..{operators[file_name]}", __package__)
        exports = _exports(origin, path, generated, is_loaded=(folder / LOADED_MARK).exists())
        public = [key for key in own if not key.startswith("_")]
        return {**exports, **own, "__all__": sorted({*exports["__all__"], *public})}

    origin = Origin(name, lambda: (importlib.import_module, (name,)), name)
    namespace.update(members(origin, name, extension) | origin.module_members(partial(importlib.import_module, name)))
    if not variants:
        return
    from .variants import add_variants

    def open_variant(own: Origin, imported_as: str, file_name: str) -> ModuleType:
        return _new_module(own, folder / file_name, members(own, imported_as, file_name))

    add_variants(namespace, origin, variants, open_variant)


def _exports(origin: Origin, path: Path, operators: Any, is_loaded: bool) -> dict[str, Any]:
    if "t" in sys.abiflags and ".abi3." in path.name:  # pip would not install it, but other loaders may try
        raise ImportError(f"{origin.name} was built for Python with the GIL: build it with this free-threaded Python")
    extension = hand_written.run_module(_EXTENSION, path)
    if extension.abi == "stable":
        hand_written.require_torch(origin.name)
    with _connecting:
        text, callables = extension.connect(bridge, driver, faults, errors, torch.Tensor, torch.nn.Parameter)
    forks.report_to(extension.note_fork)
    description = json.loads(text)
    if callables:
        complete_type(type(callables[0]))
    kernels: dict[str, Any] = {}
    functions: dict[str, Any] = {}
    for callable, entry in zip(callables, description["callables"], strict=True):
        describe(callable, origin, entry)
        (kernels if entry["kernel"] else functions)[entry["name"]] = callable
    if operators:
        from .operators import replace_entry_points

        replace_entry_points(origin, extension, operators, functions, kernels, is_loaded)
    raw = _raw_kernels(kernels, functions)
    structs = {name: struct_class(origin, name, fields) for name, fields in description["structs"]}
    always = {"DiffTensorView": DiffTensorView, "kernels": SimpleNamespace(**raw), "defines": description["defines"]}
    exports = {**always, **structs, **raw, **functions}
    return {**exports, "__all__": sorted(exports), "_callables": {each.__name__: each for each in callables}}


def _raw_kernels(kernels: dict[str, Any], functions: dict[str, Any]) -> dict[str, Any]:
    """The raw kernels by name, with their derivatives as attributes. A generic kernel is a dict by dtype."""
    raw: dict[str, Any] = {}
    for name, kernel in kernels.items():
        if "." in name or TANGENT in name or kernel._entry["plain"]:
            continue
        for mode in ("fwd", "bwd"):
            derivative = kernels.get(f"{name}.{mode}") or partial(errors.no_derivative, name, mode)
            setattr(kernel, mode, derivative)
            if name in functions:  # an entry point took its name
                setattr(functions[name], mode, derivative)
        instance = re.fullmatch(r"(.+)\[([\w,]+)\]", name)
        if instance:
            dtypes = tuple(getattr(torch, dtype) for dtype in instance[2].split(","))
            raw.setdefault(instance[1], {})[dtypes if len(dtypes) > 1 else dtypes[0]] = kernel
        else:
            raw[name] = kernel
    return raw
