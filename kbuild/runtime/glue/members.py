"""What a module holds, as Python sees it: names, signatures, docstrings and classes."""

from __future__ import annotations

import copy
import inspect
from collections import namedtuple
from typing import Any, NamedTuple

import torch

from .origins import Origin, Reduced, callable_of, struct_of
from .tracers import explain_to_dynamo


class DiffTensorView(NamedTuple):
    """A tensor and its gradient."""

    value: torch.Tensor
    grad: torch.Tensor | None = None


def describe(callable: Any, origin: Origin, entry: dict[str, Any]) -> None:
    parameters = [f"{name}: {type_name}" for name, type_name in entry["parameters"]]
    listed = ", ".join(["*", *parameters] if entry["kernel"] and parameters else parameters)
    callable.__name__ = callable.__qualname__ = entry["name"]
    callable.__module__ = origin.name
    callable.__doc__ = f"{entry['name']}({listed}) -> {entry['result']}\n\n{entry['doc']}".strip()
    callable._entry, callable._origin = entry, origin


def complete_type(callable_type: Any) -> None:
    """Gives a library's type of kernels and functions the methods that are written in Python."""
    explain_to_dynamo(callable_type)
    callable_type.__repr__ = _callable_repr
    callable_type.__reduce__ = _reduce_callable
    callable_type.__copy__ = callable_type.__deepcopy__ = _itself
    callable_type.__signature__ = property(_callable_signature)


def _reduce_callable(self: Any) -> Reduced:
    return callable_of, (self._origin, self.__name__)


def _itself(self: object, memo: object = None) -> object:
    return self


def _callable_repr(self: Any) -> str:
    return f"<{'kernel' if self._entry['kernel'] else 'function'} {self.__module__}.{self.__doc__.splitlines()[0]}>"


def _callable_signature(self: Any) -> inspect.Signature:
    kind = inspect.Parameter.KEYWORD_ONLY if self._entry["kernel"] else inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name, _ in self._entry["parameters"]])


def struct_class(origin: Origin, name: str, fields: list[str]) -> Any:
    """A named tuple that also takes the fields that Python's cannot, such as `_pad` and `lambda`."""
    base: Any = namedtuple("Struct", fields, rename=True)  # type: ignore[misc]
    kept_fields: tuple[str, ...] = base._fields
    renamed = {field: kept for field, kept in zip(fields, kept_fields, strict=True) if field != kept}
    members: dict[str, Any] = {field: getattr(base, kept) for field, kept in renamed.items()}
    members.update(__slots__=(), __doc__=f"{name}({', '.join(fields)})")
    members["__reduce__"] = lambda self: (struct_of, (origin, name, tuple(self)))
    members["__copy__"] = _itself
    members["__deepcopy__"] = lambda self, memo: type(self)(*copy.deepcopy(tuple(self), memo))

    def construct(cls: Any, /, *values: object, **named: object) -> Any:
        return base.__new__(cls, *values, **{renamed.get(field, field): value for field, value in named.items()})

    base.__new__.__qualname__ = name  # for TypeErrors
    made = type(name, (base,), {**members, "__new__": construct} if renamed else members)
    origin.adopt(made, name)
    return made
