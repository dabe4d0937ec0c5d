"""A bare kernel's parameters in the IR's types, and the table by which the runtime turns those into the kernel's own.

The runtime holds a whole View for each tensor, and aligns vectors like their scalars; the kernel wants an address, and
C++'s layout.
"""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.usage import Usage, Use
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import SCALARS, Field, Role, Scalar, Struct, Type
from kbuild.compiler.native.signatures import Array, CType, Member, Number, Pointer, Record

_SCALARS = {scalar.dtype: scalar for scalar in SCALARS}
PARAMETER_ALIGNMENT = 64  # `bare_alignment` in common/bare.h


class Move(NamedTuple):
    start: int  # among the runtime's arguments
    destination: int
    size: int


class Packing(NamedTuple):
    offsets: tuple[int, ...]  # of each parameter
    size: int
    moves: tuple[Move, ...]
    pointers: dict[int, Pointer]  # by their Views' offsets

    def usage(self, offset: int) -> Usage:
        if offset not in self.pointers:
            return Usage()
        return Usage(Use.LOAD | Use.ESCAPE | (Use.NONE if self.pointers[offset].const else Use.STORE))


class TypeMap:
    """Maps C++ types to the IR's. The same record always gives the same struct."""

    def __init__(self) -> None:
        self.structs: dict[Record, Struct] = {}

    def of(self, type: CType) -> Type:
        if isinstance(type, Number):
            return _SCALARS[type.dtype]
        if isinstance(type, Pointer):
            return types.tensor(_SCALARS[type.dtype])
        if isinstance(type, Array):
            element = self.of(type.element)
            if type.is_vector and isinstance(element, Scalar):
                return types.vector(element, type.length)
            return types.array(element, type.length)
        if type not in self.structs:
            fields = tuple(Field(member.name, self.of(member.type)) for member in type.members)
            is_named = type.name.isidentifier() and not keyword.iskeyword(type.name) and type.name != "struct"
            self.structs[type] = Struct(type.name, fields, python_name=type.name if is_named else None)
        return self.structs[type]

    def with_gradient(self, pointer: Pointer, gradient: Pointer) -> Struct:
        primal = self.of(pointer)
        holder = Struct("gradient", (Field("diff", self.of(gradient)),))
        return Struct(primal.name, (Field("primal", primal), Field("diff", holder)), Role.DIFF_TENSOR)

    def pack(self, parameters: Sequence[Member], starts: Mapping[str, int]) -> Packing:
        """The copies that build the kernel's parameters. `starts` has each one's offset among the runtime's
        arguments.
        """
        offsets, size, pointers = [], 0, {}
        moves: list[Move] = []
        for parameter in parameters:
            offsets.append(size)
            for leaf, move in self._leaves(parameter.type, starts[parameter.name], size):
                if isinstance(leaf, Pointer):
                    pointers[move.start] = leaf
                last = moves[-1] if moves else None
                if last and (last.start + last.size, last.destination + last.size) == move[:2]:
                    moves[-1] = last._replace(size=last.size + move.size)
                else:
                    moves.append(move)
            size += parameter.type.size + -parameter.type.size % PARAMETER_ALIGNMENT
        return Packing(tuple(offsets), size, tuple(moves), pointers)

    def _leaves(self, type: CType, start: int, destination: int) -> Iterator[tuple[CType, Move]]:
        if isinstance(type, Array):
            step = types.layout(self.of(type.element)).size
            for index in range(type.length):
                yield from self._leaves(type.element, start + index * step, destination + index * type.element.size)
        elif isinstance(type, Record):
            for member, offset in zip(type.members, types.layout(self.of(type)).offsets, strict=True):
                yield from self._leaves(member.type, start + offset, destination + member.offset)
        else:
            yield type, Move(start, destination, type.size)  # a View starts with its address


def table_lines(
    name: str, packing: Packing, tensor_offsets: Sequence[int], shared_offset: int | None, launcher: str
) -> list[str]:
    """The C++ that defines `name`, a `kb::host::Bare`. Each array has a spare last member, as none may be empty."""
    moves = "".join(f"{{{move.start}, {move.destination}, {move.size}}}, " for move in packing.moves)
    alignments = [packing.pointers[at].alignment if at in packing.pointers else 1 for at in tensor_offsets]
    counts = f"{len(packing.offsets)}, {packing.size}, {len(packing.moves)}"
    arrays, shared = f"{name}_offsets, {name}_moves, {name}_alignments", -1 if shared_offset is None else shared_offset
    return [
        f"static const int {name}_offsets[] = {{{''.join(f'{each}, ' for each in packing.offsets)}0}};",
        f"static const kb::host::Move {name}_moves[] = {{{moves}{{}}}};",
        f"static const int {name}_alignments[] = {{{''.join(f'{each}, ' for each in alignments)}0}};",
        f"static const kb::host::Bare {name} = {{{counts}, {arrays}, {shared}, {launcher}}};",
    ]
