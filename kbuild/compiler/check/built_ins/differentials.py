"""`T.Differential`, and what `IDifferentiable` gives a type."""

from __future__ import annotations

from functools import partial

from kbuild.compiler.check.built_ins.built_in_types import DIFFERENTIABLE, Tuple, tuple_of
from kbuild.compiler.check.context import Context, StructInfo
from kbuild.compiler.check.declarations import interfaces, structs
from kbuild.compiler.check.dispatch import branches, unions
from kbuild.compiler.check.entities import EmptyArray, Entity, Existential, Intrinsic, Invocation, Silent
from kbuild.compiler.check.expressions import conversions, expressions, members
from kbuild.compiler.check.scopes import Scope
from kbuild.compiler.ir import calculus, ops, rules, types
from kbuild.compiler.ir.aggregates import converted
from kbuild.compiler.ir.nodes import OpKind, Value, is_aggregate, zero
from kbuild.compiler.ir.types import Array, Derivative, Role, Struct, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error

MEMBERS = ("Differential", "dzero", "dadd", "dmul")


def is_differentiable(cx: Context, type: Type) -> bool:
    return interfaces.conforms(cx, type, DIFFERENTIABLE)


def mark_fields(cx: Context, struct: Struct) -> None:
    """Says of each field what becomes of a derivative that is put into it."""
    carries = is_differentiable(cx, struct)
    declared = {variable.name: variable for variable in cx.program.structs[struct].fields}

    def fate(field: types.Field) -> Derivative:
        if "no_diff" in declared[field.name].prefix.modifiers:
            return Derivative.DROPPED
        return Derivative.CARRIED if carries and is_differentiable(cx, field.type) else Derivative.LOST

    struct.fields = tuple(field._replace(derivative=fate(field)) for field in struct.fields)


def differential(cx: Context, type: Type, span: Span) -> Type:
    if not is_differentiable(cx, type):
        raise error(f"`{type}` is not differentiable", span, "a struct must conform to `IDifferentiable`")
    if isinstance(type, Array):
        return types.array(differential(cx, type.element, span), type.length)
    if isinstance(type, Tuple):
        return tuple_of(*(differential(cx, field.type, span) for field in type.fields))
    if not isinstance(type, Struct) or isinstance(type, Existential | EmptyArray):
        return type
    if cx.is_instance(type, "Optional"):
        return structs.library_struct(cx, "Optional", span, differential(cx, type.fields[0].type, span))
    if members.find(cx, type, "Differential"):
        return expressions.as_type(cx, members.select(cx, type, "Differential", span), span)
    if type not in cx.program.differentials:
        cx.program.differentials[type] = _synthesised(cx, type, span)
    return cx.program.differentials[type]


def _synthesised(cx: Context, struct: Struct, span: Span) -> Struct:
    """The struct itself, if all of its fields are their own differentials."""
    info = cx.program.structs[struct]
    if not info.complete:
        raise Silent
    carried = [field for field in struct.fields if field.derivative is Derivative.CARRIED]
    fields = tuple(field._replace(type=differential(cx, field.type, span)) for field in carried)
    if fields == struct.fields:
        return struct
    made = Struct(f"{struct}.Differential", fields)
    cx.program.structs[made] = StructInfo(None, (), Scope(info.scope, made))
    return made


def member(cx: Context, type: Type, name: str, span: Span) -> Entity | None:
    if name not in MEMBERS or not is_differentiable(cx, type):
        return None
    tangent = differential(cx, type, span)
    if name == "Differential":
        return tangent
    return Intrinsic(name, partial({"dzero": _zero, "dadd": _sum, "dmul": _scaled}[name], tangent))


def _zero(tangent: Type, cx: Context, call: Invocation) -> Value:
    call.exactly(0)
    return zero(tangent)


def _sum(tangent: Type, cx: Context, call: Invocation) -> Value:
    return _leafwise(cx, ops.ADD, *(conversions.convert(cx, each, tangent) for each in call.exactly(2)))


def _scaled(tangent: Type, cx: Context, call: Invocation) -> Value:
    factor, given = call.exactly(2)
    scalar = factor.type if isinstance(factor.type, types.Scalar) else types.FLOAT
    return _leafwise(cx, ops.MUL, conversions.convert(cx, given, tangent), conversions.convert(cx, factor, scalar))


def _leafwise(cx: Context, kind: OpKind, left: Value, right: Value) -> Value:
    builder = cx.builder

    def define(cx: Context, left: Value, right: Value) -> None:
        cx.program.finishing.append(lambda: cx.builder.op(ops.RETURN, _memberwise(cx, kind, left, right)))

    if isinstance(left.type, Existential):
        if kind is ops.ADD:
            one, other = builder.extract(left, 0), builder.extract(right, 0)
            are_set = builder.and_(builder.ne(one, 0), builder.ne(other, 0))
            unions.fail_if(
                cx, builder.and_(are_set, builder.ne(one, other)), "the terms of `dadd` hold different types"
            )
        return branches.call_made(cx, (kind,), [left, right], left.type, define)
    if is_aggregate(left.type):
        return _memberwise(cx, kind, left, right)
    if isinstance(left.type, types.Scalar) and left.type.is_float:
        return builder.value(kind, left, builder.cast(right, left.type))
    # A sum has the tag, or the `hasValue`, of whichever term is not zero.
    return builder.value(ops.OR, left, right) if kind is ops.ADD and left.type in rules.BITS else left


def _memberwise(cx: Context, kind: OpKind, left: Value, right: Value) -> Value:
    builder = cx.builder
    rights = builder.members(right) if is_aggregate(right.type) else [right] * types.member_count(left.type)
    return builder.make(
        left.type, [_leafwise(cx, kind, *pair) for pair in zip(builder.members(left), rights, strict=True)]
    )


def _counterparts(cx: Context, struct: Struct, tangent: Type, span: Span) -> dict[int, int]:
    """For each field that carries a derivative, the field of the struct's `Differential` that holds it."""
    declared = {each.name: each for each in cx.program.structs[struct].fields} if struct in cx.program.structs else {}
    names = [field.name for field in tangent.fields] if isinstance(tangent, Struct) else []
    found = {}
    for index, field in enumerate(struct.fields):
        if field.derivative is not Derivative.CARRIED:
            continue
        stated = declared[field.name].prefix.attributes.get("derivativemember") if field.name in declared else None
        name = (
            stated.arguments[0].name
            if stated and stated.arguments and isinstance(stated.arguments[0], tree.Member)
            else field.name
        )
        if name not in names or types.member_type(tangent, names.index(name)) is not differential(cx, field.type, span):
            help = "give it a field of the same name, or mark the field with `[DerivativeMember(...)]` or `no_diff`"
            raise error(f"`{tangent}` has no field for the derivative of `{struct}.{field.name}`", span, help)
        found[index] = names.index(name)
    return found


def to_tangent(cx: Context, value: Value, primal: Type, span: Span) -> Value:
    """Converts a `T.Differential` to the IR's form of a derivative, which has the shape of `T`."""
    return calculus.widened(cx.builder, as_primal(cx, value, primal, span))


def from_tangent(cx: Context, tangent: Value, primal: Type, span: Span) -> Value:
    return as_differential(cx, converted(cx.builder, tangent, primal), span)


def with_tags(cx: Context, tangent: Value, primal: Value) -> Value:
    """The tangent with the primal's `hasValue`s and unions' tags, which the IR's derivatives leave at zero."""
    builder, type = cx.builder, primal.type
    if not any(
        isinstance(each, Existential) or types.has_role(each, Role.OPTIONAL) for each in types.contained_types(type)
    ):
        return tangent
    if isinstance(type, Existential):
        tagged = builder.variable(type, None, tangent)
        builder.store(builder.member(tagged, 0), builder.extract(primal, 0))
        return builder.load(tagged)
    parts = [with_tags(cx, *pair) for pair in zip(builder.members(tangent), builder.members(primal), strict=True)]
    if types.has_role(type, Role.OPTIONAL):
        parts[1] = builder.extract(primal, 1)
    return builder.make(tangent.type, parts)


def as_primal(cx: Context, value: Value, primal: Type, span: Span) -> Value:
    if value.type is primal:
        return value
    parts = cx.builder.members(value)
    sources = (
        _counterparts(cx, primal, value.type, span)
        if isinstance(primal, Struct)
        else dict(enumerate(range(len(parts))))
    )
    members = enumerate(types.member_types(primal))
    return cx.builder.make(
        primal,
        [as_primal(cx, parts[sources[at]], type, span) if at in sources else zero(type) for at, type in members],
    )


def as_differential(cx: Context, value: Value, span: Span) -> Value:
    primal, result = value.type, differential(cx, value.type, span)
    if result is primal:
        return value
    parts = cx.builder.members(value)
    targets = (
        _counterparts(cx, primal, result, span) if isinstance(primal, Struct) else dict(enumerate(range(len(parts))))
    )
    found = {target: as_differential(cx, parts[source], span) for source, target in targets.items()}
    if types.has_role(primal, Role.OPTIONAL):
        found[1] = parts[1]
    return cx.builder.make(result, [found.get(at) or zero(type) for at, type in enumerate(types.member_types(result))])
