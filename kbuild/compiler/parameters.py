"""What Python passes for each type. Host tables, schemas, stubs and the glue's errors are all written from this."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from kbuild.compiler.ir.types import BOOL, Role, Scalar, Sequence, Struct, Tensor, Type

# The runtime's `kb::host::Type::Form` has the same names.
Kind = Literal["scalar", "address", "tensor", "diff_tensor", "sequence", "record", "optional", "tensor_or_number"]

_BY_ROLE: dict[Role, Kind] = {Role.OPTIONAL: "optional", Role.TENSOR_OR_NUMBER: "tensor_or_number"}


class Form(NamedTuple):
    kind: Kind
    type: Type  # as it lies in memory
    name: str  # as the source has it
    members: tuple[tuple[str, Form], ...] = ()  # by name; a sequence has one, for all of them
    length: int = 0  # of a sequence

    @property
    def inner(self) -> Form:
        """A sequence's element, an optional's value, or the tensor that may be a number."""
        return self.members[0][1]

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "diff_tensor")

    @property
    def number(self) -> Literal["bool", "int", "float"] | None:
        """Python's type for a number that it takes."""
        if self.kind == "tensor_or_number":
            return self.members[-1][1].number
        if isinstance(self.type, Scalar):
            return "bool" if self.type is BOOL else "float" if self.type.is_float else "int"
        return "int" if self.kind == "address" else None

    def parts(self) -> list[tuple[str, Form]]:
        """A record's or a sequence's members, each with what follows the whole's name in its own."""
        if self.kind == "sequence":
            return [(f"[{index}]", self.inner) for index in range(self.length)]
        return [(f".{name}", member) for name, member in self.members]


@cache
def form_of(type: Type) -> Form:
    if isinstance(type, Sequence):
        return Form("sequence", type, type.name, (("", form_of(type.element)),), type.length)
    if not isinstance(type, Struct):
        kind: Kind = "scalar" if isinstance(type, Scalar) else "tensor" if isinstance(type, Tensor) else "address"
        return Form(kind, type, type.name)
    if type.role in (Role.ENUM, Role.TORCH_TENSOR):
        return form_of(type.fields[0].type)._replace(name=type.name)
    if type.role is Role.DIFF_TENSOR:
        return Form("diff_tensor", type, type.name)
    members = tuple((field.name, form_of(field.type)) for field in type.fields)
    return Form(_BY_ROLE.get(type.role, "record"), type, type.name, members)
