"""Pickling and copying: a module goes as the call that opens it, and a member as its module and its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


class Origin(NamedTuple):
    """Where a module comes from. Unpickling one gives the module."""

    name: str  # as people see it
    reduce: Callable[[], Reduced]
    # pickle finds a function or a class by a module that it can import, and a path from there.
    imported_as: str
    path: str = ""

    def __reduce__(self) -> Reduced:
        return self.reduce()

    def adopt(self, member: Any, name: str) -> None:
        member.__name__, member.__qualname__, member.__module__ = name, self.path + name, self.imported_as

    def module_members(self, module: Callable[[], object]) -> dict[str, Any]:
        """The hooks that pickle and deepcopy look for on the module itself, so that it needs no class of its own."""
        return {"__reduce_ex__": lambda protocol: self.reduce(), "__deepcopy__": lambda memo: module()}


def callable_of(module: Any, name: str) -> Any:
    return module._callables[name]


def struct_of(module: Any, name: str, values: tuple[Any, ...]) -> Any:
    return getattr(module, name)(*values)
