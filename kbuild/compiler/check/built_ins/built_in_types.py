"""The types and interfaces that need no declaration."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial

from kbuild.compiler.check.built_ins.matrix_layout import target_of
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import (
    EmptyArray,
    Entity,
    GenericArgument,
    Interface,
    Pack,
    Template,
    Unsized,
    spell_generic,
)
from kbuild.compiler.ir import tiles, types
from kbuild.compiler.ir.calculus import derivative_type
from kbuild.compiler.ir.nodes import Constant, constant
from kbuild.compiler.ir.types import (
    BOOL,
    INT,
    VOID,
    Array,
    Field,
    Matrix,
    Pointer,
    Role,
    Scalar,
    Struct,
    Tensor,
    Tile,
    Type,
    Vector,
)
from kbuild.diagnostics import Span, error

MAX_VALUE_BYTES = 16 << 20
MAX_LENGTH = 64  # of a vector, and of each side of a matrix
MAX_ARRAY_DIMENSIONS = 64  # nvcc's templates nest only so deep
MAX_TILE_SIDE = 256  # also the length of a `CoopVec`
MAX_TILE_ELEMENTS = 16384
MAX_TYPE_NAME = 2000  # stops generics that grow without end

_SCALARS = {scalar.name: scalar for scalar in types.SCALARS}
_SCALARS |= {"int32_t": INT, "uint32_t": types.UINT, "intptr_t": types.INT64, "uintptr_t": types.UINT64}
_SCALARS |= {"float16_t": types.HALF, "float32_t": types.FLOAT, "float64_t": types.DOUBLE, "bfloat16": types.BFLOAT16}
_SCALARS |= {"size_t": types.UINT64, "usize_t": types.UINT64, "ssize_t": types.INT64}
_NUMERIC = re.compile(f"({'|'.join(_SCALARS)})(?:([1-4])(?:x([1-4]))?)?")

_SUBGROUP = 3  # in `MemoryScope`

Arguments = tuple[GenericArgument, ...]


def numeric_type(name: str) -> Type | None:
    """The type with a name such as `float`, `uint32_t2` or `half3x4`, or else None."""
    match = _NUMERIC.fullmatch(name)
    if match is None:
        return None
    scalar, rows, columns = _SCALARS[match[1]], match[2], match[3]
    if columns:
        return types.matrix(scalar, int(rows), int(columns))
    return types.vector(scalar, int(rows)) if rows else scalar


def storable(cx: Context, type: GenericArgument, span: Span) -> Type:
    """The type of a variable that is declared as `type`."""
    if isinstance(type, Interface):
        return cx.union_of(type)
    if isinstance(type, Pack):
        raise error("expected one type, found a pack", span, "hold them in a `Tuple`")
    if isinstance(type, Unsized):
        raise error("this array needs a length", span)
    if type is VOID or not isinstance(type, Type):
        raise error("expected the type of a value", span)
    if len(type.name) > MAX_TYPE_NAME:
        raise error(f"this type's name has grown past {MAX_TYPE_NAME} characters", span)
    return type


def array_of(cx: Context, element: GenericArgument, length: int, span: Span) -> Type:
    element = storable(cx, element, span)
    if length < 0:
        raise error(f"an array cannot have {length} elements", span)
    if types.layout(element).size * length > MAX_VALUE_BYTES:
        raise error(f"this array is larger than the limit of {MAX_VALUE_BYTES >> 20} MiB", span)
    if _dimensions(element) >= MAX_ARRAY_DIMENSIONS:
        raise error(f"this array has more than the limit of {MAX_ARRAY_DIMENSIONS} dimensions", span)
    return types.array(element, length) if length else _empty_array(element)


_empty_array = cache(EmptyArray)


def _dimensions(type: Type) -> int:
    return 1 + _dimensions(type.element) if isinstance(type, Array) else 0


def _shape(name: str, arguments: Arguments, dimensions: int, span: Span) -> tuple[Scalar, list[int]]:
    defaults: Arguments = (types.FLOAT, *[constant(INT, 4)] * dimensions)
    scalar, *sizes = arguments + defaults[len(arguments) :]
    lengths = [int(size.number) for size in sizes if isinstance(size, Constant) and 1 <= size.number <= MAX_LENGTH]
    if not isinstance(scalar, Scalar) or len(lengths) != dimensions or len(sizes) != dimensions:
        help = f"it takes a scalar type, and lengths from 1 to {MAX_LENGTH}"
        raise error(f"`{spell_generic(name, arguments)}` is not a type", span, help)
    return scalar, lengths


def _vector(cx: Context, arguments: Arguments, span: Span) -> Type:
    scalar, lengths = _shape("vector", arguments, 1, span)
    return types.vector(scalar, *lengths)


def _matrix(cx: Context, arguments: Arguments, span: Span) -> Type:
    scalar, (rows, columns) = _shape("matrix", arguments, 2, span)
    return types.matrix(scalar, rows, columns)


def _cooperative_vector(cx: Context, arguments: Arguments, span: Span) -> Type:
    match arguments:
        case (Scalar() as scalar, Constant(number=length)) if 1 <= length <= MAX_TILE_SIDE:
            return types.tile(scalar, int(length))
    help = f"it takes a scalar type, and a length from 1 to {MAX_TILE_SIDE}"
    raise error(f"`{spell_generic('CoopVec', arguments)}` is not a type", span, help)


def matrix_tile(scalar: GenericArgument, sheet: types.Sheet, span: Span) -> Tile:
    sides = range(tiles.BLOCK, MAX_TILE_SIDE + 1, tiles.BLOCK)
    if not isinstance(scalar, Scalar):
        raise error(f"a `CoopMat` holds scalars, not `{scalar}`", span)
    if sheet.rows not in sides or sheet.columns not in sides or sheet.rows * sheet.columns > MAX_TILE_ELEMENTS:
        help = f"its sides are multiples of {sides.step} up to {sides[-1]}, with {MAX_TILE_ELEMENTS:,} elements at most"
        raise error(f"a `CoopMat` cannot be {sheet.rows} x {sheet.columns}", span, help)
    return types.tile(scalar, sheet)


def _cooperative_matrix(cx: Context, arguments: Arguments, span: Span) -> Type:
    scope, rows, columns, use = (int(each.number) for each in arguments if isinstance(each, Constant))
    if scope != _SUBGROUP or use not in range(len(types.Use)):
        raise error("a `CoopMat` belongs to a warp", span, "its scope must be `MemoryScope.Subgroup`")
    return matrix_tile(arguments[0], types.Sheet(rows, columns, types.Use(use)), span)


def _tile_arguments(is_matrix: bool, type: Type) -> Arguments | None:
    if not isinstance(type, Tile) or bool(type.sheet) != is_matrix:
        return None
    numbers = [_SUBGROUP, *type.sheet[:2], type.sheet.use.value] if type.sheet else [type.length]
    return type.element, *(constant(INT, each) for each in numbers)


def _array(cx: Context, arguments: Arguments, span: Span) -> Type:
    if len(arguments) != 2 or not isinstance(arguments[1], Constant):
        raise error("`Array` takes an element type and a length", span)
    return array_of(cx, arguments[0], int(arguments[1].number), span)


def _pointer(cx: Context, arguments: Arguments, span: Span) -> Type:
    """The type `Ptr<T>`. An `Access` and an `AddressSpace` may follow `T`, and are ignored."""
    if not arguments or not all(isinstance(each, Constant) for each in arguments[1:]):
        raise error("`Ptr` takes one type", span)
    return pointer_to(cx, arguments[0], span)


def pointer_to(cx: Context, pointee: GenericArgument, span: Span) -> Pointer:
    return types.pointer(types.UINT8 if pointee is VOID else storable(cx, pointee, span))


def _tensor(cx: Context, arguments: Arguments, span: Span) -> Type:
    if len(arguments) != 1 or not isinstance(arguments[0], Scalar | Vector) or isinstance(arguments[0], Tile):
        raise error("a tensor takes one element type, a scalar or a vector", span, "for example, `TensorView<float>`")
    return types.tensor(arguments[0])


class Tuple(Struct):
    pass


@cache
def tuple_of(*members: Type) -> Tuple:
    return Tuple(
        spell_generic("Tuple", members),
        tuple(Field(f"_{index}", type, types.Derivative.CARRIED) for index, type in enumerate(members)),
    )


def _tuple(cx: Context, arguments: Arguments, span: Span) -> Type:
    return storable(cx, tuple_of(*(storable(cx, argument, span) for argument in arguments)), span)


def _derivative(cx: Context, arguments: Arguments, span: Span) -> Type:
    return derivative_type(storable(cx, arguments[0], span))


def _template(name: str, apply: Callable[[Context, Arguments, Span], Type], kind: type[Type]) -> Template:
    return Template(name, apply, lambda given: _arguments_of(given) if type(given) is kind else None)


def _arguments_of(type: Type) -> Arguments:
    if isinstance(type, Matrix):
        return type.element.element, constant(INT, type.length), constant(INT, type.element.length)
    if isinstance(type, Vector | Array):
        return type.element, constant(INT, type.length)
    if isinstance(type, Tensor | Pointer):
        return (type.element if isinstance(type, Tensor) else target_of(type),)
    return tuple(types.member_types(type))


VECTOR = _template("vector", _vector, Vector)
MATRIX = _template("matrix", _matrix, Matrix)
_TEMPLATES = [
    VECTOR,
    MATRIX,
    _template("Array", _array, Array),
    _template("Ptr", _pointer, Pointer),
    _template("ImmutablePtr", _pointer, Pointer),
    _template("TensorView", _tensor, Tensor),
    _template("Tuple", _tuple, Tuple),
    Template("CoopVec", _cooperative_vector, partial(_tile_arguments, False)),
]
# `linalg.CoopMat` is an alias of this, and checks its arguments' types.
COOPERATIVE_MATRIX = Template("__CoopMat", _cooperative_matrix, partial(_tile_arguments, True))
# The type of a gradient's elements, for the standard library alone.
DERIVATIVE = Template("__Derivative", _derivative, lambda type: None)


def is_enum(type: Type | None) -> bool:
    return isinstance(type, Struct) and type.role is Role.ENUM


def _numeric(name: str, kinds: str, *bases: Interface, scalar_only: bool = False, bits: int = 0) -> Interface:
    def admits(type: Type) -> bool:
        scalar = types.scalar_of(type)
        fits = scalar is not None and scalar.kind in kinds.split() and bits in (0, scalar.bits)
        return fits and (scalar is type or not scalar_only)

    return Interface(name, bases, admits=admits)


DIFFERENTIABLE = _numeric("IDifferentiable", "float")
_COMPARABLE = Interface("IComparable", admits=lambda type: types.scalar_of(type) is not None or is_enum(type))
_ARITHMETIC = _numeric("IArithmetic", "int uint float", _COMPARABLE)
_LOGICAL = _numeric("ILogical", "bool int uint", _COMPARABLE)
SEQUENCE = Interface("IArray", admits=lambda type: isinstance(type, types.Sequence))
_INTERFACES = [
    DIFFERENTIABLE,
    _COMPARABLE,
    _ARITHMETIC,
    _LOGICAL,
    SEQUENCE,
    Interface("IRWArray", (SEQUENCE,), admits=SEQUENCE.admits),
    Interface("IDefaultInitializable", admits=lambda type: True),
    Interface("__StructType", admits=lambda type: isinstance(type, Struct)),
    Interface("__EnumType", admits=is_enum),
    Interface("__BuiltinBoolType", admits=lambda type: type is BOOL),
    _numeric("IInteger", "int uint", _ARITHMETIC, _LOGICAL),
    _numeric("IFloat", "float", _ARITHMETIC, DIFFERENTIABLE),
    _numeric("IDifferentiableArithmetic", "float", _ARITHMETIC, DIFFERENTIABLE),
    _numeric("__NumericType", "bool int uint float"),
    _numeric("IAtomicable", "int uint float", scalar_only=True),
    _numeric("ICoopElement", "int uint float", _ARITHMETIC, scalar_only=True),
    _numeric("IRangedValue", "int uint float", scalar_only=True),
    _numeric("__BuiltinType", "bool int uint float", scalar_only=True),
    _numeric("__BuiltinLogicalType", "bool int uint", scalar_only=True),
    _numeric("__BuiltinArithmeticType", "int uint float", scalar_only=True),
    _numeric("__BuiltinSignedArithmeticType", "int float", scalar_only=True),
    _numeric("__BuiltinIntegerType", "int uint", scalar_only=True),
    _numeric("__BuiltinInt32Type", "int uint", scalar_only=True, bits=32),
    _numeric("__BuiltinInt64Type", "int uint", scalar_only=True, bits=64),
    _numeric("__BuiltinRealType", "float", scalar_only=True),
    _numeric("__BuiltinFloatingPointType", "float", scalar_only=True),
]

NAMES: dict[str, Entity] = {each.name: each for each in (VOID, *_INTERFACES)}
NAMES |= {template.name: template for template in _TEMPLATES}

# Slang has these, mostly for shaders. Naming them beats "cannot find".
SHADER_NAMES = re.compile(
    r"(Append|Consume)StructuredBuffer|(RW)?(ByteAddress|Constant)?Buffer|(RW)?Texture\w+|Sampler\w*|ParameterBlock"
    r"|(Native)?String|Ray(Desc|Query)"
    r"|DifferentialPtrPair|IDifferentiablePtrType|spirv_asm|dd[xy](_coarse|_fine)?|fwidth"
)
