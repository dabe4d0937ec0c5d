"""C++ functions, as far as calling them from Python goes."""

from __future__ import annotations

from typing import NamedTuple


class Number(NamedTuple):
    dtype: str  # torch's name for it
    size: int


class Pointer(NamedTuple):
    """A pointer to a tensor's data."""

    dtype: str
    const: bool
    alignment: int
    size: int = 8  # of the parameter
    # If the parameter is one of torch's packed accessors, the pointer is followed by that many sizes and strides.
    rank: int = 0
    index_size: int = 0


class Array(NamedTuple):
    element: CType
    length: int
    size: int
    is_vector: bool = False  # `float4` and its like


class Member(NamedTuple):
    name: str
    type: CType
    offset: int = 0


class Record(NamedTuple):
    name: str
    members: tuple[Member, ...]
    size: int


CType = Number | Pointer | Array | Record


class Needs(NamedTuple):
    """What a kernel needs of its launch."""

    cooperative: bool = False
    dynamic_shared: bool = False
    device_launches: bool = False
    unset_constants: tuple[str, ...] = ()  # the symbols of the `__constant__` variables with no initialiser


class Signature(NamedTuple):
    symbol: str  # to load or call it by
    parameters: tuple[Member, ...]
    place: str  # `file:line`, the same in each source that includes it
    error: str | None = None  # why it cannot be called
    needs: Needs = Needs()
    constant_bytes: int = 0  # if it is a `__constant__` variable, whose one parameter points to its data


class Description(NamedTuple):
    """What one source has of the functions that the manifest names, each under its C++ name."""

    file: str
    symbol: str  # that its link names start with
    is_cuda: bool
    found: dict[str, Signature]
    missing: dict[str, str]  # with what the compiler said


def same_layout(one: CType, other: CType) -> bool:
    """Whether the bytes of one are the other, whatever they are called."""
    if isinstance(one, Array) and isinstance(other, Array):
        return one.length == other.length and same_layout(one.element, other.element)
    if isinstance(one, Record) and isinstance(other, Record):
        return (one.size, len(one.members)) == (other.size, len(other.members)) and all(
            first.offset == second.offset and same_layout(first.type, second.type)
            for first, second in zip(one.members, other.members, strict=True)
        )
    if isinstance(one, Pointer) and isinstance(other, Pointer):
        return one._replace(alignment=0) == other._replace(alignment=0)
    return isinstance(one, Number) and one == other


def spelled(type: CType) -> str:
    if isinstance(type, Pointer):
        kind = f"an accessor of rank {type.rank}" if type.rank else "a pointer"
        return f"{kind} to {'const ' if type.const else ''}{type.dtype}"
    if isinstance(type, Array):
        return f"{type.length} of {spelled(type.element)}"
    return type.dtype if isinstance(type, Number) else f"a {type.name} of {type.size} bytes"
