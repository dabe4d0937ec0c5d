"""A module's `variant` function, which opens the libraries that were built with other defines."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from . import torch_internals
from .origins import Origin, Reduced

_opening = threading.Lock()


def add_variants(
    namespace: dict[str, Any],
    origin: Origin,
    variants: Sequence[tuple[dict[str, Any], str]],
    open_library: Callable[[Origin, str, str], ModuleType],
) -> None:
    """Gives a module its variants, each of which has its defines and its library's name. The default comes first.

    `open_library` takes a variant's origin, the name to import a hand-written module by, and the library's name.
    """
    name, default = origin.name, variants[0][0]
    files = {_spelled(default | defines): file_name for defines, file_name in variants}
    # Pickles hold these, so they depend on the defines alone.
    keys = {spelling: f"variant_{hashlib.sha256(ascii(spelling).encode()).hexdigest()[:12]}" for spelling in files}
    built = f"it was built for ({'), ('.join(files)})"

    class Variants:
        """The module's variants, as attributes named by their keys. Each is opened on first use."""

        def __reduce__(self) -> Reduced:
            return getattr, (origin, "_variants")

        def __getattr__(self, key: str) -> ModuleType:
            spelling = next((spelling for spelling in keys if keys[spelling] == key), None)
            if spelling is None:
                raise AttributeError(f"{name} has no {key}; {built}")
            own = Origin(f"{name}.variant({spelling})", lambda: (getattr, (self, key)), name, f"_variants.{key}.")
            imported_as = f"{name}.{key}.{name.rpartition('.')[2]}"  # pybind11 keeps one module for each name
            with _opening:
                if key not in vars(self):
                    setattr(self, key, open_library(own, imported_as, files[spelling]))
            opened: ModuleType = vars(self)[key]
            return opened

    opened = namespace["_variants"] = Variants()

    def open_variant(**defines: object) -> str:
        spelling = _spelled(default | defines)
        if spelling not in files:
            raise ValueError(f"{name} has no variant ({spelling}); {built}")
        getattr(opened, keys[spelling])
        return keys[spelling]

    torch_internals.mark_constant(open_variant)

    def variant(**defines: object) -> Any:
        """This module as built with other values of its defines. One that is left out keeps its default."""
        return getattr(opened, open_variant(**defines))

    origin.adopt(variant, "variant")
    namespace["variant"] = variant


def _spelled(defines: dict[str, Any]) -> str:
    return ", ".join(f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items())
