"""A bare kernel's parameters in the IR's types, and the table by which the runtime turns those into the kernel's own.

The runtime holds a whole View for each tensor, and aligns vectors like their scalars; the kernel wants an address, and
C++'s layout.
"""

from __future__ import annotations

import keyword
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.usage import Usage, Use
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import MAX_RANK, SCALARS, Field, Role, Scalar, Struct, Type
from kbuild.compiler.native.signatures import Array, CType, Member, Number, Pointer, Record, Signature

_SCALARS = {scalar.dtype: scalar for scalar in SCALARS}
_WORD = 8  # the bytes of an address, a size or a stride in a View
PARAMETER_ALIGNMENT = 64  # `bare_alignment` in common/bare.h


class Move(NamedTuple):
    start: int  # among the runtime's arguments
    destination: int
    size: int
    shift: int = 0  # to the right, which turns a stride in bytes into one in elements

    def continues(self, last: Move) -> bool:
        """Whether one copy can do both."""
        is_next = self.start == last.start + last.size and self.destination == last.destination + last.size
        return is_next and not (self.shift or last.shift)


class Rules(NamedTuple):
    """What an entry point says of its kernel's tensors, each by its View's offset."""

    known_strides: Mapping[int, int]  # as `stride_masks` gives them
    optional: Collection[int]
    constants: Mapping[int, Signature]


class Packing(NamedTuple):
    offsets: tuple[int, ...]  # of each parameter
    size: int
    moves: tuple[Move, ...]
    pointers: dict[int, Pointer]  # by their Views' offsets

    def usage(self, offset: int, rules: Rules) -> Usage:
        pointer = self.pointers.get(offset)
        if pointer is None:
            return Usage()
        use = Use.LOAD if pointer.const else Use.LOAD | Use.STORE
        if pointer.rank:
            return Usage(use | Use.SIZE | Use.STRIDE, subscripts=1 << pointer.rank)
        return Usage(use | Use.ESCAPE | (Use.STRIDE if offset in rules.known_strides else Use.NONE))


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
                if moves and move.continues(moves[-1]):
                    moves[-1] = moves[-1]._replace(size=moves[-1].size + move.size)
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
        elif isinstance(type, Pointer):
            yield type, Move(start, destination, _WORD)  # a View has its address, then its sizes and its strides
            number, shift = Number("index", type.index_size), types.layout(_SCALARS[type.dtype]).size.bit_length() - 1
            for dimension in range(type.rank):
                size_at, place = start + _WORD * (1 + dimension), destination + _WORD + dimension * number.size
                yield number, Move(size_at, place, number.size)
                yield number, Move(size_at + _WORD * MAX_RANK, place + type.rank * number.size, number.size, shift)
        else:
            yield type, Move(start, destination, type.size)


def table_lines(
    name: str, packing: Packing, rules: Rules, tensor_offsets: Sequence[int], launch: Sequence[object]
) -> list[str]:
    """The C++ that defines `name`, a `kb::host::Bare` whose last members are `launch`.

    Each array has a spare last member, as none may be empty.
    """
    moves = "".join(f"{{{', '.join(map(str, move))}}}, " for move in packing.moves)
    tensors = "".join(f"{{{_tensor_row(offset, packing, rules)}}}, " for offset in tensor_offsets)
    members = [len(packing.offsets), packing.size, len(packing.moves)]
    arrays = [f"{name}_offsets", f"{name}_moves", f"{name}_tensors"]
    return [
        f"static const int {name}_offsets[] = {{{''.join(f'{each}, ' for each in packing.offsets)}0}};",
        f"static const kb::host::Move {name}_moves[] = {{{moves}{{}}}};",
        f"static const kb::host::BareTensor {name}_tensors[] = {{{tensors}{{}}}};",
        f"static const kb::host::Bare {name} = {{{', '.join(map(str, [*members, *arrays, *launch]))}}};",
    ]


def _tensor_row(offset: int, packing: Packing, rules: Rules) -> str:
    pointer, constant = packing.pointers.get(offset), rules.constants.get(offset)
    row = [
        pointer.alignment if pointer else 1,
        rules.known_strides.get(offset, 0) if pointer and not pointer.rank else 0,
    ]
    row += [int(offset in rules.optional), int(pointer is not None and pointer.index_size == 4)]
    return ", ".join([*map(str, row), f'"{constant.symbol}", {constant.constant_bytes}' if constant else "nullptr, 0"])
