"""The IR's types. Structs are nominal; all others are interned, so `is` compares any two."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, Literal, NamedTuple

# The same as `kb::max_rank` in the runtime's common/abi.h.
MAX_RANK = 6
WARP = 32

MatrixLayout = Literal["column_major", "row_major"]
MATRIX_LAYOUTS: tuple[MatrixLayout, ...] = ("column_major", "row_major")


class Type:
    name: str

    def __repr__(self) -> str:
        return self.name


class Scalar(Type):
    def __init__(self, name: str, kind: Literal["bool", "int", "uint", "float"], bits: int, dtype: str) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.dtype = dtype  # torch's name for it
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")

    def __reduce__(self) -> tuple[Any, ...]:
        return _scalar_named, (self.name,)


class Void(Type):
    name = "void"

    def __reduce__(self) -> str:
        return "VOID"


VOID = Void()
BOOL = Scalar("bool", "bool", 8, "bool")
INT8 = Scalar("int8_t", "int", 8, "int8")
UINT8 = Scalar("uint8_t", "uint", 8, "uint8")
INT16 = Scalar("int16_t", "int", 16, "int16")
UINT16 = Scalar("uint16_t", "uint", 16, "uint16")
INT = Scalar("int", "int", 32, "int32")
UINT = Scalar("uint", "uint", 32, "uint32")
INT64 = Scalar("int64_t", "int", 64, "int64")
UINT64 = Scalar("uint64_t", "uint", 64, "uint64")
HALF = Scalar("half", "float", 16, "float16")
BFLOAT16 = Scalar("BFloat16", "float", 16, "bfloat16")
FLOAT_E4M3 = Scalar("FloatE4M3", "float", 8, "float8_e4m3fn")
FLOAT_E5M2 = Scalar("FloatE5M2", "float", 8, "float8_e5m2")
FLOAT = Scalar("float", "float", 32, "float32")
DOUBLE = Scalar("double", "float", 64, "float64")

# In order of rank: an operation on two of them happens in the later one.
SCALARS = (
    *(BOOL, INT8, UINT8, INT16, UINT16, INT, UINT, INT64, UINT64),
    *(FLOAT_E4M3, FLOAT_E5M2, HALF, BFLOAT16, FLOAT, DOUBLE),
)


def _scalar_named(name: str) -> Scalar:
    return next(scalar for scalar in SCALARS if scalar.name == name)


def promote(first: Scalar, second: Scalar) -> Scalar:
    """The type in which an operation on the two happens."""
    if first is second:
        return first
    if first.is_float and second.is_float and first.bits == second.bits:
        return FLOAT
    return max(first, second, key=SCALARS.index)


class Sequence(Type):
    """`length` values of one type, side by side."""

    def __init__(self, name: str, element: Type, length: int) -> None:
        self.name = name
        self.element = element
        self.length = length


class Vector(Sequence):
    element: Scalar

    def __reduce__(self) -> tuple[Any, ...]:
        return vector, (self.element, self.length)


class Use(Enum):
    """Which operand of a product a `CoopMat` is."""

    MatrixA = 0
    MatrixB = 1
    MatrixAccumulator = 2


class Sheet(NamedTuple):
    """The shape of a matrix that a warp holds."""

    rows: int
    columns: int
    use: Use

    @property
    def stored(self) -> tuple[int, int]:
        """A second operand is held transposed, so that both have their sums along rows."""
        return (self.columns, self.rows) if self.use is Use.MatrixB else (self.rows, self.columns)


class Tile(Vector):
    """A thread's `CoopVec`, or its share of a warp's `CoopMat`. Ops take it whole; see tiles.py."""

    sheet: Sheet | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tile, (self.element, self.sheet or self.length)


class Matrix(Sequence):
    """A sequence of rows. `layout` is set where the source asks for the one that is not its program's default.

    It matters only to the checker: in the IR's own memory, every matrix is in rows.
    """

    element: Vector
    layout: MatrixLayout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return matrix, (self.element.element, self.length, self.element.length, self.layout)


class Array(Sequence):
    def __reduce__(self) -> tuple[Any, ...]:
        return array, (self.element, self.length)


class Tensor(Type):
    """A strided view of a torch tensor, the same in host and device code. Its element is a scalar or a vector."""

    def __init__(self, element: Type) -> None:
        self.name = f"TensorView<{element}>"
        self.element = element

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.element,)


class Pointer(Type):
    def __init__(self, pointee: Type) -> None:
        self.name = f"Ptr<{pointee}>"
        self.pointee = pointee

    def __reduce__(self) -> tuple[Any, ...]:
        return pointer, (self.pointee,)


class Native(Type):
    """A C++ type that only an optimiser and its printer know. `name` is its spelling."""

    def __init__(self, name: str) -> None:
        self.name = name


@cache
def vector(element: Scalar, length: int) -> Vector:
    return Vector(f"{element}{length}", element, length)


@cache
def tile(element: Scalar, shape: int | Sheet) -> Tile:
    if isinstance(shape, int):
        return Tile(f"CoopVec<{element}, {shape}>", element, shape)
    name = f"CoopMat<{element}, Subgroup, {shape.rows}, {shape.columns}, {shape.use.name}>"
    made = Tile(name, element, shape.rows * shape.columns // WARP)
    made.sheet = shape
    return made


def matrix(element: Scalar, rows: int, columns: int, layout: MatrixLayout | None = None) -> Matrix:
    return _matrix(vector(element, columns), rows, layout)


@cache
def _matrix(row: Vector, rows: int, layout: MatrixLayout | None) -> Matrix:
    name = f"{row.element}{rows}x{row.length}"
    made = Matrix(f"{layout} {name}" if layout else name, row, rows)
    made.layout = layout
    return made


@cache
def array(element: Type, length: int) -> Array:
    base, bracket, inner_lengths = element.name.partition("[") if isinstance(element, Array) else (element.name, "", "")
    return Array(f"{base}[{length}]{bracket}{inner_lengths}", element, length)


@cache
def tensor(element: Type) -> Tensor:
    return Tensor(element)


@cache
def pointer(pointee: Type) -> Pointer:
    return Pointer(pointee)


class Role(Enum):
    """What a struct stands for, where Python callers or passes must know."""

    PLAIN = auto()
    ENUM = auto()  # one integer field; an int in Python
    TORCH_TENSOR = auto()  # one Tensor field; a tensor in Python
    DIFF_TENSOR = auto()  # `primal`, a Tensor, and `diff`, a struct of one Tensor; a tensor or a pair in Python
    OPTIONAL = auto()  # `value` and `hasValue`; the value or None in Python
    TENSOR_OR_NUMBER = auto()  # a plain function's scalar: `tensor`, `is_tensor` and `number`
    RANDOM = auto()


class Derivative(Enum):
    """What becomes of a derivative that is put into a field."""

    CARRIED = auto()
    DROPPED = auto()  # as the user asked, with `no_diff`
    LOST = auto()  # so it is an error


class Field(NamedTuple):
    name: str
    type: Type
    derivative: Derivative = Derivative.LOST


class Struct(Type):
    """A struct type. `name` is for messages (`Stack<int, 4>`), and callers construct it by any `python_name`."""

    def __init__(
        self, name: str, fields: tuple[Field, ...] = (), role: Role = Role.PLAIN, python_name: str | None = None
    ) -> None:
        self.name = name
        self.fields = fields
        self.role = role
        self.python_name = python_name


def has_role(type: Type | None, *roles: Role) -> bool:
    return isinstance(type, Struct) and type.role in roles


def is_small_float(type: Type) -> bool:
    """Whether it is a float that is computed as a `float`, and rounded after each op."""
    return isinstance(type, Scalar) and type.is_float and type.bits < FLOAT.bits


def optional(value: Type) -> Struct:
    return Struct(f"Optional<{value}>", (Field("value", value), Field("hasValue", BOOL)), Role.OPTIONAL)


def tensor_or_number(tensor: Type, number: Scalar) -> Struct:
    fields = Field("tensor", tensor), Field("is_tensor", BOOL), Field("number", number)
    return Struct(number.name, fields, Role.TENSOR_OR_NUMBER)


def member_count(type: Type) -> int:
    assert isinstance(type, Sequence | Struct), f"{type} has no members"
    return type.length if isinstance(type, Sequence) else len(type.fields)


def member_type(type: Type, index: int) -> Type:
    assert isinstance(type, Sequence | Struct), f"{type} has no members"
    return type.element if isinstance(type, Sequence) else type.fields[index].type


def member_types(type: Type) -> list[Type]:
    return [member_type(type, index) for index in range(member_count(type))]


def scalar_of(type: Type) -> Scalar | None:
    """The scalar type that a scalar, vector or matrix is made of."""
    while isinstance(type, Vector | Matrix):
        type = type.element
    return type if isinstance(type, Scalar) else None


def with_scalar(shape: Type, scalar: Scalar) -> Type:
    """A scalar, vector or matrix type like `shape`, made of `scalar`, and with the default layout."""
    if isinstance(shape, Matrix):
        return matrix(scalar, shape.length, shape.element.length)
    if isinstance(shape, Tile):
        return tile(scalar, shape.sheet or shape.length)
    return vector(scalar, shape.length) if isinstance(shape, Vector) else scalar


def contained_types(type: Type) -> Iterator[Type]:
    """`type` and every type that it holds by value."""
    yield type
    if isinstance(type, Sequence):
        yield from contained_types(type.element)
    elif isinstance(type, Struct):
        for field_type in dict.fromkeys(field.type for field in type.fields):
            yield from contained_types(field_type)


@cache
def has_floats(type: Type) -> bool:
    if isinstance(type, Sequence):
        return has_floats(type.element)
    if isinstance(type, Struct):
        return any(has_floats(field.type) for field in type.fields)
    return isinstance(type, Scalar) and type.is_float


class Layout(NamedTuple):
    size: int
    alignment: int
    offsets: tuple[int, ...] = ()  # of a struct's fields


def record_layout(members: list[Type]) -> Layout:
    """C's layout of a struct with these members."""
    end, alignment, offsets = 0, 1, []
    for member in map(layout, members):
        offsets.append(end + -end % member.alignment)
        end = offsets[-1] + member.size
        alignment = max(alignment, member.alignment)
    return Layout(max(end + -end % alignment, 1), alignment, tuple(offsets))


@cache
def layout(type: Type) -> Layout:
    """A type's size and alignment, which are the same on every target. A vector is aligned like its scalar."""
    if isinstance(type, Scalar):
        return Layout(type.bits // 8, type.bits // 8)
    if isinstance(type, Sequence):
        element = layout(type.element)
        return Layout(element.size * type.length, element.alignment)
    if isinstance(type, Tensor):
        return Layout(16 + 16 * MAX_RANK, 8)
    return Layout(8, 8) if isinstance(type, Pointer | Native) else record_layout(member_types(type))
