"""Conversions between types, and Slang's costs for ranking them."""

from __future__ import annotations

from functools import cache, partial

from kbuild.compiler.check.built_ins.built_in_types import is_enum
from kbuild.compiler.check.built_ins.matrix_layout import is_to_variable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import interfaces, structs
from kbuild.compiler.check.dispatch import unions
from kbuild.compiler.check.entities import (
    Argument,
    Braces,
    Existential,
    Interface,
    Keyword,
    Literal,
    Overloads,
    Promoted,
    Unsized,
    argument,
    describe,
)
from kbuild.compiler.check.expressions import calls, construction, expressions, members, overloads
from kbuild.compiler.ir import ops, tiles, types
from kbuild.compiler.ir.aggregates import scalars_in
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.types import (
    BOOL,
    DOUBLE,
    INT,
    UINT64,
    Array,
    Matrix,
    Pointer,
    Role,
    Scalar,
    Struct,
    Tile,
    Type,
    Vector,
)
from kbuild.diagnostics import error

TO_INTERFACE = 50
THROUGH_COPY = 800  # an `out` or `inout` argument of another type
_WRAPPING = 150
_LOSSY = 900


def _scalar_cost(source: Scalar, target: Scalar) -> int:
    if source is target:
        return 0
    if source is BOOL and target is INT:
        return 120
    source_kind, source_bits = ("int", 1) if source is BOOL else (source.kind, source.bits)
    if source_kind == target.kind:
        return 150 if target.bits > source_bits else _LOSSY
    if (source_kind, target.kind) == ("uint", "int"):
        return 200 if target.bits > source_bits else 300 if target.bits == source_bits else _LOSSY
    if (source_kind, target.kind) == ("int", "uint"):
        return 250 if target.bits >= source_bits else _LOSSY
    if source.is_integer and target.is_float:
        return 400 if target.bits >= 32 else 500
    return _LOSSY


@cache
def numeric_cost(source: Type, target: Type) -> int | None:
    source_scalar, target_scalar = types.scalar_of(source), types.scalar_of(target)
    if source_scalar is None or target_scalar is None:
        return None
    cost = _scalar_cost(source_scalar, target_scalar)
    if types.with_scalar(source, target_scalar) is types.with_scalar(target, target_scalar):
        changes_layout = isinstance(source, Matrix) and isinstance(target, Matrix) and source.layout != target.layout
        return cost + 1 if changes_layout else cost
    if source is source_scalar or source is types.vector(source_scalar, 1):
        unwrapping = 0 if source is source_scalar else 1
        broadcasting = {Scalar: 0, Vector: 2, Tile: 2, Matrix: 10}[type(target)]
        return cost + unwrapping + broadcasting
    return None


def absorbs(tile: Type | None, scalar: Type | None) -> bool:
    """Whether it is a scalar that takes the type of the tile's floats, lest a literal widen a network."""
    return isinstance(tile, types.Tile) and tile.element.is_float and isinstance(scalar, Scalar)


def join(first: Type, second: Type) -> Type | None:
    """The type that both convert to, as the operands of `+` do."""
    if first is second:
        return first
    scalars = types.scalar_of(first), types.scalar_of(second)
    if scalars[0] is None or scalars[1] is None:
        return None
    for tile, other in ((first, second), (second, first)):
        if absorbs(tile, other):
            return tile
    scalar = types.promote(scalars[0], scalars[1])
    shapes = {types.with_scalar(type, scalar) for type in (first, second)}
    if len(shapes) > 1:
        shapes.discard(scalar)
    if len(shapes) > 1:
        shapes.discard(types.vector(scalar, 1))
    return shapes.pop() if len(shapes) == 1 else None


def fills(cx: Context, source: Type, target: Type) -> bool:
    """Whether `source` can stand for an interface or an array of no stated length, or point to a variable instead."""
    if isinstance(target, Interface):
        return interfaces.conforms(cx, source, target)
    if isinstance(target, Unsized):
        return isinstance(source, Array) and source.element is target.element
    return is_to_variable(source, target)


def cost(cx: Context, given: Argument, target: Type) -> int | None:
    """The cost of converting implicitly, or None if that is not possible."""
    source, entity = given.type, given.entity
    if source is target:
        return 0
    if isinstance(entity, Constant) and entity.type.is_integer and isinstance(target, Scalar) and target.is_integer:
        if entity.number in integer_range(target):
            return 23 if entity.type.kind == target.kind else 32 if target.kind == "uint" else 81
    numeric = numeric_cost(source, target) if source else None
    if numeric is not None:
        return numeric
    if isinstance(entity, Braces):
        sized = not isinstance(target, Interface | Unsized)
        return 0 if sized and cx.succeeds(lambda: convert(cx, given, target)) else None
    if match := _constructor_for(cx, given, target):
        return _WRAPPING + match.cost
    if isinstance(entity, Keyword):
        fits = cx.is_instance(target, "Optional") if entity.name == "none" else isinstance(target, Pointer)
        return _WRAPPING if fits else None
    if source is None:
        return None
    if fills(cx, source, target):
        return TO_INTERFACE
    if isinstance(source, Struct) and source.role is Role.TORCH_TENSOR and source.fields[0].type is target:
        return 10
    if isinstance(source, Pointer) and target is BOOL:
        return 400
    if is_enum(source) and isinstance(target, Scalar):
        return _LOSSY + (numeric_cost(types.member_type(source, 0), target) or 0)
    if cx.is_instance(target, "Optional") and cx.is_instance(source, "Conditional"):
        held_type = cx.program.structs[source].arguments[0]
        return _WRAPPING if held_type is types.member_type(target, 0) else None
    if cx.is_instance(target, "Optional"):
        held = (
            argument(Value(types.member_type(source, 0)), given.span) if cx.is_instance(source, "Optional") else given
        )
        inner = cost(cx, held, types.member_type(target, 0))
        return None if inner is None else _WRAPPING + inner
    if _is_stored_as(cx, source, target) or structs.inherits(cx, source, target):
        return TO_INTERFACE + 1
    return None


def _is_stored_as(cx: Context, source: Type, target: Type) -> bool:
    """Whether the target is a union that can hold the source, or a pair of one."""
    if cx.is_instance(source, "DifferentialPair") and cx.is_instance(target, "DifferentialPair"):
        source, target = types.member_type(source, 0), types.member_type(target, 0)
    return (
        isinstance(target, Existential) and source is not types.VOID and interfaces.conforms(cx, source, target.bound)
    )


def _converting_constructors(cx: Context, type: Type) -> Overloads | None:
    declared = members.find(cx, type, "__init") if type in cx.program.structs else []
    marked = [each for each in declared if "__implicit_conversion" in each.declaration.prefix.attributes]
    return Overloads(type.name, [marked]) if marked else None


def _constructor_for(cx: Context, given: Argument, target: Type) -> overloads.Match | None:
    """The constructor that converts implicitly, if there is one. It does so in one step, as in C++."""
    constructors = None if cx.is_converting else _converting_constructors(cx, target)
    if constructors is None:
        return None
    cx.is_converting = True
    try:
        return overloads.best(cx, constructors, [given], given.span)
    finally:
        cx.is_converting = False


def takes_other_types(cx: Context, struct: Struct) -> bool:
    """Whether values convert to it implicitly, other than those of structs that inherit from it."""
    wraps = cx.is_instance(struct, "Optional") or cx.is_instance(struct, "DifferentialPair")
    return wraps or isinstance(struct, Existential) or _converting_constructors(cx, struct) is not None


def convert(cx: Context, given: Argument, target: Type) -> Value:
    if given.type is target:
        return expressions.loaded(cx, given)
    if isinstance(given.entity, Braces):
        return construction.from_braces(cx, target, given.entity.items, given.span)
    if cost(cx, given, target) is None:
        help = f"convert it, as in `({target})value`" if cx.succeeds(lambda: _forced(cx, given, target)) else None
        if given.type and scalar_count(given.type) > scalar_count(target) and help:
            help += ", to drop the other components"
        if isinstance(given.type, Existential) and interfaces.conforms(cx, target, given.type.bound):
            help = f"ask whether it holds one, as in `if (let found = value as {target})`"
        if cx.is_instance(given.type, "Conditional"):
            help = "`get()` gives its value as an `Optional`"
        if isinstance(target, Existential) and given.type:
            help = f"`{given.type}` does not conform to `{target}`"
        raise error(f"expected `{target}`, found {describe(given.entity)}", given.span, help)
    if is_to_variable(given.type, target):
        message = f"this points to a variable, whose matrices lie in rows, but those behind a `{target}` lie in columns"
        raise error(message, given.span, "mark the matrices `row_major`, or keep the pointer in a `let`")
    if match := _constructor_for(cx, given, target):
        return calls.invoke(cx, Overloads(target.name, []), match, [given], given.span)
    if isinstance(given.entity, Keyword):
        return zero(target)
    if given.type and _is_stored_as(cx, given.type, target):
        return unions.reshaped(cx, expressions.loaded(cx, given), target, given.span)
    if structs.inherits(cx, given.type, target):
        return members.loaded(cx, members.upcast(cx, expressions.loaded(cx, given), target))
    if cx.is_instance(target, "Optional") and cx.is_instance(given.type, "Conditional"):
        getter = members.select(cx, expressions.loaded(cx, given), "get", given.span)
        return expressions.loaded(cx, expressions.held(cx, calls.apply(cx, getter, [], given.span), given.span))
    if cx.is_instance(target, "Optional"):
        present: Value = constant(BOOL, True)
        if cx.is_instance(given.type, "Optional"):
            held, present = cx.builder.members(expressions.loaded(cx, given))
            given = argument(held, given.span)
        return cx.builder.make(target, [convert(cx, given, types.member_type(target, 0)), present])
    return _forced(cx, given, target)


def cast(cx: Context, given: Argument, target: Type) -> Value:
    """An explicit conversion."""
    if is_to_variable(given.type, target):
        return expressions.loaded(cx, given)
    if cost(cx, given, target) is not None or isinstance(given.type, Existential):
        return convert(cx, given, target)
    if isinstance(target, Struct | Array) and not is_enum(target) and not isinstance(given.entity, Braces):
        if given.entity is constant(INT, 0):
            return construction.from_braces(cx, target, [], given.span)
        if isinstance(target, Struct):
            return construction.construct(cx, target, [given], given.span)
    return _forced(cx, given, target)


def _forced(cx: Context, given: Argument, target: Type) -> Value:
    if isinstance(given.entity, Braces):
        return convert(cx, given, target)
    builder, value = cx.builder, unwrapped(cx, given, target)
    source = value.type
    if isinstance(source, Struct) and source.role in (Role.ENUM, Role.TORCH_TENSOR):
        return cast(cx, argument(builder.extract(value, 0), given.span), target)
    if is_enum(target) and isinstance(source, Scalar):
        return builder.make(target, [builder.cast(value, types.member_type(target, 0))])
    for pointer in (each for each in (source, target) if isinstance(each, Pointer)):
        unions.reject(pointer, "casting this pointer", given.span, unions.FROM_DATA)
    if isinstance(source, Pointer) and isinstance(target, Pointer):
        return builder.value(ops.BITCAST, value, attribute=target)
    if isinstance(source, Pointer) and isinstance(target, Scalar) and not target.is_float:
        return builder.cast(builder.value(ops.BITCAST, value, attribute=UINT64), target)
    if isinstance(target, Pointer) and isinstance(source, Scalar) and source.is_integer:
        return builder.value(ops.BITCAST, builder.cast(value, UINT64), attribute=target)
    reshaped = _reshaped(builder, value, target)
    if reshaped:
        return reshaped
    raise error(f"cannot convert `{given.type}` to `{target}`", given.span)


def unwrapped(cx: Context, given: Argument, target: Type) -> Value:
    """An operand's value, with nothing cut off that `target` has room for."""
    entity = given.entity
    if isinstance(entity, Promoted) or (isinstance(entity, Literal) and types.scalar_of(target) is DOUBLE):
        return entity.wide
    return expressions.loaded(cx, given)


def as_doubles(cx: Context, operands: list[Argument]) -> list[Argument] | None:
    """The operands with their literals as doubles, if there are some and the rest are integers or bools."""
    others = [each.type for each in operands if not isinstance(each.entity, Literal)]
    if len(others) == len(operands) or not all(isinstance(type, Scalar) and not type.is_float for type in others):
        return None
    return [argument(unwrapped(cx, each, DOUBLE), each.span) for each in operands]


def _reshaped(builder: Builder, value: Value, target: Type) -> Value | None:
    """Broadcasts a scalar, and cuts a vector or matrix down."""
    source = value.type
    if types.scalar_of(source) is None or types.scalar_of(target) is None:
        return None
    if isinstance(target, Tile) and types.with_scalar(source, target.element) in (target, target.element):
        return builder.map(target, partial(builder.cast, type=target.element), value)
    if isinstance(source, Tile) and isinstance(target, Tile) and source.sheet and target.sheet:
        fits = source.sheet[:2] == target.sheet[:2]
        return (
            tiles.rearranged(builder, tiles.as_elements(builder, value, target.element), target.sheet.use)
            if fits
            else None
        )
    if any(isinstance(each, Tile) and each.sheet for each in (source, target)):
        return None
    if isinstance(target, Scalar):
        return builder.cast(scalars_in(builder, value)[0], target)
    assert isinstance(target, Vector | Matrix)
    if isinstance(source, Vector | Matrix) and type(source) is type(target) and source.length >= target.length:
        parts = [builder.extract(value, index) for index in range(target.length)]
    elif len(scalars := scalars_in(builder, value)) == 1:
        parts = scalars * target.length
    elif type(source) is not type(target) and len(scalars) == scalar_count(target):
        return from_scalars(builder, target, scalars)
    else:
        return None
    converted = [part for each in parts if (part := _reshaped(builder, each, target.element))]
    return builder.make(target, converted) if len(converted) == target.length else None


def scalar_count(type: Type) -> int:
    return type.length * scalar_count(type.element) if isinstance(type, Vector | Matrix) else 1


def from_scalars(builder: Builder, type: Type, scalars: list[Value]) -> Value:
    """A scalar, vector or matrix made of these scalars."""
    if not isinstance(type, Vector | Matrix):
        return builder.cast(scalars[0], type)
    step = scalar_count(type.element)
    parts = [
        from_scalars(builder, type.element, scalars[index * step : (index + 1) * step]) for index in range(type.length)
    ]
    return builder.make(type, parts)
