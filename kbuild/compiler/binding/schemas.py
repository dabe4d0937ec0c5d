"""An entry point's parameters as an operator's arguments, which can only be tensors, numbers and lists of numbers.

What holds only numbers of one kind becomes one flat list. Any other struct or array is split into its members.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kbuild.compiler.ir.types import UINT64, Field, Struct, Tensor, Type
from kbuild.compiler.parameters import Form, form_of

_NUMBERS = {"bool": "bool", "int": "SymInt", "float": "float"}


class Argument(NamedTuple):
    parameter: str  # that it is, or is a part of
    name: str  # `scene_layers_0`
    number: str | None  # the schema's type for the numbers that it takes
    is_tensor: bool = False  # a plain function's scalar takes both
    length: int = 0  # of a list
    is_optional: bool = False

    @property
    def type(self) -> str:
        """As a schema spells it."""
        if self.is_tensor:
            return "Tensor?" if self.is_optional or self.number else "Tensor"
        return f"{self.number}{'[]' if self.length else ''}{'?' if self.is_optional else ''}"


def tensor_type_in(type: Type) -> Tensor | None:
    """The type of the tensor that a value is or wraps."""
    form = form_of(type)
    held = form.type.fields[0].type if form.kind == "diff_tensor" and isinstance(form.type, Struct) else form.type
    return held if isinstance(held, Tensor) else None


def _numbers(form: Form) -> tuple[set[str | None], int]:
    """The kinds of the numbers in it, with None for anything else, and how many there are."""
    if form.kind == "sequence":
        kinds, count = _numbers(form.inner)
        return kinds, count * form.length
    if form.kind == "record":
        members = [_numbers(member) for _, member in form.members]
        return {kind for kinds, _ in members for kind in kinds}, sum(count for _, count in members)
    return {_NUMBERS[form.number] if form.number and not form.members else None}, 1


def _listed(form: Form) -> tuple[str, int] | None:
    kinds, count = _numbers(form)
    kind = kinds.pop() if len(kinds) == 1 else None
    return (kind, count) if kind and form.members else None


def arguments_for(parameter: Field) -> Iterator[Argument]:
    def split(name: str, form: Form, is_optional: bool) -> Iterator[Argument]:
        argument = Argument(parameter.name, name, None, is_optional=is_optional)
        if form.kind == "optional":
            yield from split(name, form.inner, True)
        elif form.number:
            kind = "Scalar" if form.type is UINT64 else _NUMBERS[form.number]  # a SymInt takes nothing from 2^63 up
            yield argument._replace(number=kind, is_tensor=form.kind == "tensor_or_number")
        elif form.is_tensor:
            yield argument._replace(is_tensor=True)
        elif listed := _listed(form):
            yield argument._replace(number=listed[0], length=listed[1])
        else:
            for suffix, member in form.parts():
                yield from split(f"{name}_{suffix.strip('.[]')}", member, is_optional)

    return split(parameter.name, form_of(parameter.type), False)


def is_ambiguous(form: Form) -> bool:
    """Whether the arguments could not tell an optional that is absent from one whose members all are."""
    return (form.kind == "optional" and _may_be_all_none(form.inner)) or any(
        is_ambiguous(member) for _, member in form.members
    )


def _may_be_all_none(form: Form) -> bool:
    is_aggregate = form.kind in ("record", "sequence")
    return form.kind == "optional" or (is_aggregate and all(_may_be_all_none(member) for _, member in form.members))


def _leaves(path: str, form: Form) -> Iterator[tuple[str, Type]]:
    """Each number or tensor in it, under the name that an error gives it."""
    if form.kind == "optional":
        yield from _leaves(path, form.inner)
    elif form.kind in ("record", "sequence"):
        for suffix, member in form.parts():
            yield from _leaves(path + suffix, member)
    else:
        yield path, form.members[-1][1].type if form.members else form.type


def unsigned_texts(parameters: tuple[Field, ...]) -> Iterator[str]:
    """The runtime's `Unsigned` for each uint64, which a schema's integers cannot hold as it is."""
    leaves = (leaf for parameter in parameters for leaf in _leaves(parameter.name, form_of(parameter.type)))
    for position, argument in enumerate(each for parameter in parameters for each in arguments_for(parameter)):
        for index, (path, type) in enumerate(islice(leaves, argument.length or 1)):
            if type is UINT64:
                yield f"Unsigned({path!a}, {position}, {index if argument.length else None})"


def layout_text(name: str, form: Form, in_list: bool = False) -> str:
    """The runtime's `Layout`, which splits values as `arguments_for` splits types."""
    start = f"Layout({name!a}, {form.name!a}, {'tensor' if form.is_tensor else form.kind!a}"
    if form.is_tensor or form.number:
        return f"{start})"
    listed = None if in_list else _listed(form)
    members = form.members[:1] if form.kind == "optional" else form.members
    texts = "".join(f"{layout_text(*member, in_list or bool(listed))}, " for member in members)
    length = sum(1 for _ in arguments_for(Field(name, form.type))) if form.kind == "optional" else form.length
    return f"{start}, ({texts}), {length}, {listed[1] if listed else 0})"
