"""The operators that may skip an operand: `&&`, `||` and `?:`."""

from __future__ import annotations

from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import interfaces, structs
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Argument,
    Interface,
    Keyword,
    Literal,
    Place,
    describe,
)
from kbuild.compiler.check.expressions import (
    closures,
    conversions,
    expressions,
    operators,
)
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Region, Value, constant
from kbuild.compiler.ir.types import (
    BOOL,
    DOUBLE,
    VOID,
    Type,
)
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error


def truth(cx: Context, given: Argument) -> Value:
    """An operand as bools, element by element."""
    if given.type and types.scalar_of(given.type):
        return conversions.convert(cx, given, types.with_scalar(given.type, BOOL))
    return expressions.as_condition(cx, given)


def logical(cx: Context, node: tree.Binary, left: Argument) -> Value:
    """The result of `&&` or `||`. Scalars short-circuit; vectors do not."""
    builder, conjunction = cx.builder, node.operator == "&&"
    first = truth(cx, left)
    settled = constant(BOOL, not conjunction)
    with cx.arm(unreachable=first is settled) as rest:
        second = truth(cx, expressions.operand(cx, node.right))
    if first.type is not BOOL or second.type is not BOOL:
        builder.splice(rest)
        return operators.numeric(cx, node.operator[0], first, second, node.span)
    if conjunction:
        return _choose(cx, first, (rest, second), (Region(), settled))
    return _choose(cx, first, (Region(), settled), (rest, second))


def _choose(cx: Context, condition: Value, *arms: tuple[Region, Value]) -> Value:
    for region, value in arms:
        with cx.builder.inside(region):
            cx.builder.op(ops.YIELD, *([] if value.type is VOID else [value]))
    results = cx.builder.if_(condition, arms[0][0], arms[1][0])
    return results[0] if results else Value(arms[0][1].type)


def conditional(cx: Context, node: tree.Conditional) -> Value | Place:
    builder = cx.builder
    condition = truth(cx, expressions.operand(cx, node.condition))
    arms = []
    for taken, expression in ((True, node.if_true), (False, node.if_false)):
        with cx.arm(unreachable=condition is constant(BOOL, not taken)) as region:
            arms.append((region, expressions.operand(cx, expression)))
    cx.at(node.span)
    type = common_type(cx, arms[0][1], arms[1][1], node.span)
    if condition.type is not BOOL:
        type = conversions.join(type, condition.type) or VOID
        if type is VOID:
            raise error(f"the condition is a `{condition.type}`, which does not fit these values", node.span)
    converted = []
    for region, given in arms:
        with builder.inside(region):
            converted.append((region, NO_VALUE if type is VOID else conversions.convert(cx, given, type)))
    if condition.type is BOOL:
        doubles = conversions.as_doubles(cx, [given for _, given in arms])
        if doubles and all(isinstance(each.entity, Constant) for each in doubles):
            if_true, if_false = (conversions.convert(cx, each, DOUBLE) for each in doubles)
            return Literal(_choose(cx, condition, *converted), builder.select(condition, if_true, if_false))
        return _choose(cx, condition, *converted)
    for region, _ in converted:
        builder.splice(region)
    return builder.lift(builder.select, operators.shaped(cx, condition, type), converted[0][1], converted[1][1])


def common_type(cx: Context, first: Argument, second: Argument, span: Span) -> Type:
    joined = conversions.join(first.type, second.type) if first.type and second.type else None
    if joined:
        return joined
    for one, other in ((first, second), (second, first)):
        if one.type and conversions.cost(cx, other, one.type) is not None:
            return one.type
    for one, other in ((first, second), (second, first)):
        if one.type and other.entity == Keyword("none"):
            return structs.library_struct(cx, "Optional", span, one.type)
    shared = _shared_interface(cx, first.type, second.type, span) if first.type and second.type else None
    if shared:
        return cx.union_of(shared)
    raise error(f"{describe(first.entity)} and {describe(second.entity)} have no type in common", span)


def _shared_interface(cx: Context, first: Type, second: Type, span: Span) -> Interface | None:
    """All that users' interfaces say of both types, or else the `IFunc` that both are."""
    both = [each for each in interfaces.declared_interfaces(cx, first) if interfaces.conforms(cx, second, each)]
    nearest = [each for each in both if each.scope and not any(each in other.bases for other in both)]
    if nearest:
        return interfaces.conjunction(cx, nearest)
    called = closures.result_and_parameters(cx, first)
    if called is None or called != closures.result_and_parameters(cx, second):
        return None
    functor = structs.library_type(cx, "IFunc", span, *called)
    assert isinstance(functor, Interface)
    return functor
