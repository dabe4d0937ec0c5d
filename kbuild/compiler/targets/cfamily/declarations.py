"""Types and constants in C++, and the declarations and headers that those in use need."""

from __future__ import annotations

import math

from kbuild.compiler.ir import numbers, types
from kbuild.compiler.ir.nodes import Constant, ConstantAggregate, Value
from kbuild.compiler.ir.types import Pointer, Scalar, Sequence, Struct, Tensor, Type, is_small_float
from kbuild.compiler.targets.cfamily.names import Names
from kbuild.compiler.targets.cfamily.syntax import ATOM, UNARY, Expression

_SCALARS: dict[Type, str] = {
    types.VOID: "void",
    types.BOOL: "bool",
    types.INT8: "kb::int8",
    types.UINT8: "kb::uint8",
    types.INT16: "kb::int16",
    types.UINT16: "kb::uint16",
    types.INT: "int",
    types.UINT: "unsigned",
    types.INT64: "kb::int64",
    types.UINT64: "kb::uint64",
    types.HALF: "kb::half",
    types.BFLOAT16: "kb::bfloat16",
    types.FLOAT_E4M3: "kb::float8_e4m3fn",
    types.FLOAT_E5M2: "kb::float8_e5m2",
    types.FLOAT: "float",
    types.DOUBLE: "double",
}
_INTEGER_SUFFIXES = {types.INT: "", types.UINT: "u", types.INT64: "ll", types.UINT64: "ull"}
_LARGEST_SMALL_VALUE = 64  # bytes: a float4x4


def is_large(type: Type) -> bool:
    """Whether a type is large enough that copies are worth avoiding."""
    return not isinstance(type, Scalar) and types.layout(type).size > _LARGEST_SMALL_VALUE


class Declarations:
    """What stands before a file's functions, in `namespace slang`. Each spelling adds what it needs."""

    def __init__(self, table_qualifier: str) -> None:
        self.names = Names()
        self.headers = {"common/scalar.h"}
        self.lines: list[str] = []
        self._table_qualifier = table_qualifier
        self._types: dict[Type, str] = {}
        self._fields: dict[Struct, list[str]] = {}
        self._declared: set[Struct] = set()
        self._undefined: list[Struct] = []
        self._literals: dict[Constant, Expression] = {}
        self._tables: dict[Value, str] = {}
        self._tables_by_contents: dict[tuple[Type, str], str] = {}

    def type(self, type: Type) -> str:
        spelling = self._complete(type)
        while self._undefined:
            self._complete(self._undefined.pop())
        return spelling

    def fields(self, struct: Struct) -> list[str]:
        self.type(struct)
        return self._fields[struct]

    def _complete(self, type: Type) -> str:
        """Spell it, and define the structs that it holds by value. Those behind pointers wait, for they may hold it."""
        spelling = self._spell(type)
        while isinstance(type, Sequence):
            type = type.element
        if isinstance(type, Struct) and type not in self._fields:
            names = Names()
            self._fields[type] = [names.claim(field.name) for field in type.fields]
            members = [self._complete(field.type) for field in type.fields]
            self.lines.append(f"struct {self._spell(type).removeprefix('slang::')} {{")
            self.lines += [f"    {member} {name};" for member, name in zip(members, self._fields[type], strict=True)]
            self.lines += ["};", ""]
            self._declared.add(type)
        return spelling

    def _spell(self, type: Type) -> str:
        if type not in self._types:
            self._types[type] = self._first_spelling(type)
        return self._types[type]

    def _first_spelling(self, type: Type) -> str:
        if isinstance(type, Struct):
            self._undefined.append(type)
            return f"slang::{self.names.claim(type.name)}"
        if isinstance(type, Sequence):
            return f"kb::Array<{self._spell(type.element)}, {type.length}>"
        if isinstance(type, Tensor):
            return "kb::View"
        if isinstance(type, types.Native):
            return type.name
        if isinstance(type, Pointer):
            target = type.pointee
            while isinstance(target, Sequence):
                target = target.element
            if isinstance(target, Struct) and target not in self._declared:
                self._declared.add(target)
                self.lines.append(f"struct {self._spell(target).removeprefix('slang::')};")
            return f"{self._spell(type.pointee)}*"
        if is_small_float(type):
            self.headers.add("common/half.h")
        return _SCALARS[type]

    def constant(self, value: Value) -> Expression:
        if isinstance(value, Constant):
            if value not in self._literals:
                text = self._literal(value)
                self._literals[value] = Expression(text, UNARY if text[0] == "-" else ATOM)
            return self._literals[value]
        if isinstance(value.type, Pointer):
            return Expression(f"static_cast<{self.type(value.type)}>(nullptr)")
        if isinstance(value, ConstantAggregate) and is_large(value.type):
            return self.table(value)
        return Expression(self.type(value.type) + self._initialiser(value))

    def table(self, value: Value) -> Expression:
        """A constant aggregate in static memory, once for all its uses."""
        if value not in self._tables:
            contents = value.type, self._initialiser(value)
            if contents not in self._tables_by_contents:
                type, name = self.type(value.type), self.names.claim(value.name or "table")
                self.lines += [f"{self._table_qualifier} {type} {name} = {contents[1]};", ""]
                self._tables_by_contents[contents] = f"slang::{name}"
            self._tables[value] = self._tables_by_contents[contents]
        return Expression(self._tables[value])

    def _initialiser(self, value: Value) -> str:
        if isinstance(value, Constant):
            return self.constant(value).text
        if isinstance(value, ConstantAggregate):
            return braced(value.type, [self._initialiser(member) for member in value.members])
        return "{}"

    def _literal(self, value: Constant) -> str:
        type, number = value.type, value.number
        if type is types.BOOL:
            return "true" if number else "false"
        if is_small_float(type):
            return f"{self.type(type)}{{{numbers.to_bits(number, type):#06x} /* {number:g} */}}"
        if type.is_float:
            return _float_literal(number, type)
        if type not in _INTEGER_SUFFIXES:
            return f"{self.type(type)}({number})"
        if number < 0 and number == numbers.integer_range(type).start:  # its magnitude does not fit
            return f"({number + 1}{_INTEGER_SUFFIXES[type]} - 1)"
        return f"{number}{_INTEGER_SUFFIXES[type]}"


def braced(type: Type, members: list[str]) -> str:
    listed = f"{{{', '.join(members)}}}"
    return f"{{{listed}}}" if isinstance(type, Sequence) else listed


def _float_literal(number: float, type: Scalar) -> str:
    suffix = "f" if type is types.FLOAT else ""
    if math.isnan(number):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(number):
        return f"{'-' if number < 0 else ''}__builtin_huge_val{suffix}()"
    if type is types.FLOAT:
        for digits in range(6, 10):
            short = float(f"{number:.{digits}g}")
            # C++ rounds the decimal once and Python twice; they agree unless a tie lies between these neighbours.
            neighbours = math.nextafter(short, -math.inf), math.nextafter(short, math.inf)
            if all(numbers.convert(each, type) == number for each in neighbours):
                return f"{short!r}f"
    return f"{number!r}{suffix}"
