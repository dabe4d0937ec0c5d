"""Reads functions' signatures from debug information."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from kbuild.compiler.ir.types import MAX_RANK
from kbuild.compiler.native.debug_info import Entry
from kbuild.compiler.native.signatures import Array, CType, Member, Number, Pointer, Record, Signature
from kbuild.compiler.native.wrappers import DESCRIBED

_ALIASES = ("typedef", "const_type", "volatile_type", "restrict_type")
_RECORDS = ("structure_type", "class_type")
# By DW_AT_encoding.
_KINDS = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint", 16: "uint"}
_SHORT_FLOATS = {"__half": "float16", "Half": "float16", "__nv_bfloat16": "bfloat16", "BFloat16": "bfloat16"}
_VECTOR = re.compile(r"(u?(char|short|int|long|longlong)|float|double)[1-4](_\d+a)?|dim3|__half2|__nv_bfloat162")
_ACCESSOR = re.compile(r"GenericPackedTensorAccessor(<|$)")
_WIDEST_ACCESS = 16  # in bytes


class _UnsupportedType(Exception):
    """A type for which Python has no value. Its message describes the type."""


class DebugInfo:
    def __init__(self, entries: Sequence[Entry], files: Mapping[int, str]) -> None:
        self._files = files
        self._functions = [entry for entry in entries if entry.tag == "subprogram" and "low_pc" in entry.attributes]
        self._variables = {entry.text("name"): entry for entry in entries if entry.tag == "variable"}

    def signature(self, index: int, symbol: str) -> Signature | None:
        """The signature of what a wrapper's variable points to, or None unless this source defines that function."""
        pointer = _plain(self._variables[f"{DESCRIBED}{index}"].link("type"))
        type = _plain(pointer.link("type")) if pointer else None
        function = self._definition(symbol)
        if type is None or type.tag != "subroutine_type" or function is None:
            return None
        place = f"{self._files.get(function.number('decl_file') or 0)}:{function.number('decl_line')}"
        types = [parameter.link("type") for parameter in type.each("formal_parameter")]
        # A function's type drops the `const` of a parameter itself, which its definition keeps.
        defined = [parameter.link("type") for parameter in function.each("formal_parameter")]
        if len(defined) == len(types):
            types = [own if _is_accessor(_plain(own)) else each for each, own in zip(types, defined, strict=True)]
        parameters = []
        for name, parameter_type in zip(_parameter_names(function, len(types)), types, strict=True):
            try:
                parameters.append(Member(name, _value_type(parameter_type)))
            except _UnsupportedType as problem:
                return Signature(symbol, (), place, f"its parameter `{name}` is or holds {problem}")
        return Signature(symbol, tuple(parameters), place)

    def constant(self, index: int, symbol: str, size: int) -> Signature:
        """The `__constant__` variable that a wrapper's variable points to."""
        pointer = _plain(self._variables[f"{DESCRIBED}{index}"].link("type"))
        try:
            data = _pointer(pointer.link("type") if pointer else None)._replace(const=True, alignment=1)
        except _UnsupportedType:
            return Signature(symbol, (), "", "it holds an address", constant_bytes=size)
        return Signature(symbol, (Member("", data),), "", constant_bytes=size)

    def _definition(self, symbol: str) -> Entry | None:
        def is_inside(function: Entry) -> bool:
            """Whether the mangled symbol holds the function's name. gcc gives no linkage name for a static function."""
            name = function.text("name").partition("<")[0]
            return not function.text("linkage_name") and f"{len(name)}{name}" in symbol

        exact = (each for each in self._functions if (each.text("linkage_name") or each.text("name")) == symbol)
        return next(exact, None) or next(filter(is_inside, self._functions), None)


def _parameter_names(function: Entry, count: int) -> list[str]:
    """The parameters' names. One that has no name, or shares a pack's, is named after its position."""
    names = [parameter.text("name") for parameter in function.each("formal_parameter")]
    names = [*names, *[""] * count][:count]
    return [name if name.isidentifier() and names.count(name) == 1 else f"_{at}" for at, name in enumerate(names)]


def _plain(type: Entry | None) -> Entry | None:
    """A type without its typedefs and qualifiers, or None for void."""
    while type and type.tag in _ALIASES:
        type = type.link("type")
    return None if type and type.text("name") == "void" else type


def _is_const(type: Entry | None) -> bool:
    while type and type.tag != "const_type" and type.tag in (*_ALIASES, "array_type"):
        type = type.link("type")
    return type is not None and type.tag == "const_type"


def _value_type(declared: Entry | None) -> CType:
    type = _plain(declared)
    if type is None:
        raise _UnsupportedType("void")
    if type.tag == "base_type":
        return _number(type)
    if type.tag == "enumeration_type":
        return _enumeration(type)
    if type.tag == "pointer_type":
        return _pointer(type.link("type"))
    if type.tag == "array_type":
        return _array(type)
    if _is_accessor(type):
        return _accessor(type, _is_const(declared))
    if type.tag in _RECORDS:
        return _record(type)
    raise _UnsupportedType(f"a {type.tag.removesuffix('_type').replace('_', ' ')}")


def _is_accessor(type: Entry | None) -> bool:
    return type is not None and type.tag in _RECORDS and _ACCESSOR.match(type.text("name")) is not None


def _accessor(type: Entry, is_const: bool) -> Pointer:
    """One of torch's packed accessors. A const one gives only const elements."""
    match [member.type for member in _members(type)]:
        case [Pointer() as data, Array(Number(size=index_size), rank), Array()] if rank <= MAX_RANK:
            size = type.number("byte_size") or 0
            return data._replace(const=data.const or is_const, size=size, rank=rank, index_size=index_size)
    raise _UnsupportedType(f"an accessor of more than {MAX_RANK} dimensions")


def _number(type: Entry) -> Number:
    kind, size = _KINDS.get(type.number("encoding") or 0), type.number("byte_size") or 0
    if kind is None or size > 8:
        raise _UnsupportedType(f"a `{type.text('name')}`")
    if "bf16" in type.text("name"):
        return Number("bfloat16", size)
    return Number(kind if kind == "bool" else f"{kind}{8 * size}", size)


def _enumeration(type: Entry) -> Number:
    """An enum's integer type. nvcc does not give the underlying type, so the values decide the sign."""
    size = type.number("byte_size") or 4
    largest = max((each.number("const_value") or 0 for each in type.each("enumerator")), default=0)
    bits = 8 * size
    kind = "uint" if largest >= 2 ** (bits - 1) else "int"
    return Number(f"{kind}{bits}", size)


def _array(type: Entry) -> CType:
    array = _value_type(type.link("type"))
    for dimension in reversed(list(type.each("subrange_type"))):
        last = dimension.number("upper_bound")
        length = dimension.number("count") if last is None else last + 1
        if not length:
            raise _UnsupportedType("an array of no length")
        array = Array(array, length, length * array.size)
    return array


def _record(type: Entry) -> CType:
    name, size = type.text("name"), type.number("byte_size")
    if name in _SHORT_FLOATS and size == 2:
        return Number(_SHORT_FLOATS[name], 2)
    if size is None:
        raise _UnsupportedType(f"the incomplete type `{name}`")
    members = tuple(_members(type))
    if _VECTOR.fullmatch(name) and members and all(member.type == members[0].type for member in members):
        if size == len(members) * members[0].type.size:
            return Array(members[0].type, len(members), size, is_vector=True)
    return Record(name if name and not name.startswith("_Z") else "struct", members, size)


def _members(record: Entry) -> Iterator[Member]:
    """A record's data members, with those of its bases and anonymous structs in their place."""
    for member in record.each("member", "inheritance"):
        name, offset = member.text("name"), member.number("data_member_location")
        if member.text("bit_size"):
            raise _UnsupportedType(f"the bit-field `{name}`")
        if member.text("declaration") or offset is None:  # it is static
            continue
        type = _value_type(member.link("type"))
        if isinstance(type, Record) and (not name or name.startswith("__b_")):  # nvcc's name for a base
            yield from (inner._replace(offset=offset + inner.offset) for inner in type.members)
        else:
            yield Member(name or f"_{offset}", type, offset)


def _pointer(pointee: Entry | None) -> Pointer:
    """A pointer as a tensor: of its numbers if the pointee has only one type of number, and otherwise of bytes."""
    plain = _plain(pointee)
    if plain and plain.tag in ("pointer_type", "subroutine_type"):
        raise _UnsupportedType(f"a pointer to a {'pointer' if plain.tag == 'pointer_type' else 'function'}")
    numbers = set(_numbers_in(plain))
    only = numbers.pop() if len(numbers) == 1 else None
    size = (plain.number("byte_size") if plain else None) or (only.size if only else 1)
    # nvcc does not give alignments, but none is more than the largest power of two that divides the size.
    return Pointer(only.dtype if only else "uint8", _is_const(pointee), min(size & -size, _WIDEST_ACCESS))


def _numbers_in(type: Entry | None) -> Iterator[Number | None]:
    """The numbers in a type, with None for anything else. Pointers are not followed, so a linked list ends."""
    if type and type.tag == "array_type":
        yield from _numbers_in(_plain(type.link("type")))
    elif type and type.tag in _RECORDS and type.text("name") not in _SHORT_FLOATS:
        for member in type.each("member", "inheritance"):
            if not member.text("declaration"):
                yield from _numbers_in(_plain(member.link("type")))
    elif type and type.tag in ("base_type", "enumeration_type", *_RECORDS):
        try:
            number = _value_type(type)
        except _UnsupportedType:
            number = None
        yield number if isinstance(number, Number) else None
    else:
        yield None
