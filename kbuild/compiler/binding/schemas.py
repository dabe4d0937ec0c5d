"""An entry point's parameters as an operator's arguments, which can only be tensors, numbers and lists of numbers.

What holds only numbers of one kind becomes one flat list. Any other struct or array is split into its members.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kbuild.compiler.binding.expressions import tensor_type_in
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import BOOL, UINT64, Field, Role, Scalar, Sequence, Struct, Type

TENSOR = "Tensor"


class Argument(NamedTuple):
    name: str  # `scene_layers_0`
    type: str  # as a schema spells it
    length: int = 0  # of a list


def number_kind(type: Type) -> str | None:
    """The schema's type for a scalar, an enum or a pointer."""
    if isinstance(type, Scalar):
        return "bool" if type is BOOL else "float" if type.is_float else "SymInt"
    is_enum = isinstance(type, Struct) and type.role is Role.ENUM
    return "SymInt" if is_enum or isinstance(type, types.Pointer) else None


def _numbers(type: Type) -> tuple[set[str], int]:
    """The kinds of the numbers and tensors in a type, and how many there are."""
    kind = TENSOR if tensor_type_in(type) else number_kind(type)
    if kind:
        return {kind}, 1
    if isinstance(type, Sequence):
        kinds, count = _numbers(type.element)
        return kinds, count * type.length
    members = [_numbers(member) for member in types.member_types(type)]
    return {kind for kinds, _ in members for kind in kinds}, sum(count for _, count in members)


def _listed(type: Type) -> tuple[str, int] | None:
    kinds, count = _numbers(type)
    return (min(kinds), count) if len(kinds) == 1 and TENSOR not in kinds else None


def arguments_for(name: str, type: Type) -> Iterator[Argument]:
    kind = TENSOR if tensor_type_in(type) else number_kind(type)
    if kind:
        yield Argument(name, "Scalar" if type is UINT64 else kind)  # a SymInt takes nothing from 2^63 up
    elif listed := _listed(type):
        yield Argument(name, f"{listed[0]}[]", listed[1])
    elif isinstance(type, Struct):
        for field in type.fields:
            yield from arguments_for(f"{name}_{field.name}", field.type)
    else:
        for index, member in enumerate(types.member_types(type)):
            yield from arguments_for(f"{name}_{index}", member)


def _leaves(path: str, type: Type) -> Iterator[tuple[str, Type]]:
    """Each number or tensor in a type, under the name that an error gives it."""
    if tensor_type_in(type) or number_kind(type):
        yield path, type.fields[0].type if isinstance(type, Struct) and type.role is Role.ENUM else type
    else:
        for index, member in enumerate(types.member_types(type)):
            suffix = f".{type.fields[index].name}" if isinstance(type, Struct) else f"[{index}]"
            yield from _leaves(path + suffix, member)


def unsigned_texts(parameters: tuple[Field, ...]) -> Iterator[str]:
    """The runtime's `Unsigned` for each uint64, which a schema's integers cannot hold as it is."""
    leaves = (leaf for parameter in parameters for leaf in _leaves(parameter.name, parameter.type))
    arguments = [each for parameter in parameters for each in arguments_for(parameter.name, parameter.type)]
    for position, argument in enumerate(arguments):
        for index, (path, type) in enumerate(islice(leaves, argument.length or 1)):
            if type is UINT64:
                yield f"Unsigned({path!a}, {position}, {index if argument.length else None})"


def layout_text(name: str, type: Type, in_list: bool = False) -> str:
    """The runtime's `Layout`, which splits values as `arguments_for` splits types."""
    start = f"Layout({name!a}, {type.name!a}"
    if tensor_type_in(type) or number_kind(type):
        return f"{start}, {'number' if number_kind(type) else 'tensor'!a})"
    listed = None if in_list else _listed(type)
    if isinstance(type, Sequence):
        form, members, length = "sequence", [("", type.element)], type.length
    else:
        assert isinstance(type, Struct)
        form, members, length = "struct", [(field.name, field.type) for field in type.fields], 0
    texts = "".join(f"{layout_text(*member, in_list or bool(listed))}, " for member in members)
    return f"{start}, {form!a}, ({texts}), {length}, {listed[1] if listed else 0})"
