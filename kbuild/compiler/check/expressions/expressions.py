"""Evaluates expressions: to IR values, to places, or to types and other entities."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kbuild.compiler.budget import EXPRESSION_STEPS
from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import built_in_types, matrix_layout
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import packs, structs
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Argument,
    Braces,
    Entity,
    GenericArgument,
    Interface,
    Intrinsic,
    Literal,
    Namespace,
    Overloads,
    Pack,
    Place,
    Silent,
    Template,
    describe,
)
from kbuild.compiler.check.expressions import (
    assignments,
    calls,
    closures,
    conditionals,
    conversions,
    members,
    operators,
    subscripts,
)
from kbuild.compiler.ir.evaluator import Evaluator
from kbuild.compiler.ir.nodes import Constant, Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, FLOAT, VOID, Scalar, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, LimitExceeded, Span, UserError, error


def evaluate(cx: Context, node: tree.Expression) -> Entity:
    cx.builder.budget.spend(EXPRESSION_STEPS, None if cx.scope.module.is_library else node.span)
    return _EVALUATORS[type(node)](cx, node)


def operand(cx: Context, node: tree.Expression) -> Argument:
    return held(cx, evaluate(cx, node), node.span)


def held(cx: Context, entity: Entity, span: Span) -> Argument:
    if isinstance(entity, Place):
        return Argument(entity, span, entity.load(cx.builder))
    if isinstance(entity, Overloads) and entity.built_in is None:
        return Argument(entity, span, closures.of_function(cx, entity))
    return Argument(entity, span, entity if isinstance(entity, Value) else None)


def operands(cx: Context, nodes: Iterable[tree.Expression], spreads: bool = True) -> list[Argument]:
    """Evaluates operands in order. One that fails does not hide the errors of the rest."""
    found: list[Argument] = []
    problems: list[Diagnostic] | None = None
    for node in nodes:
        try:
            entity = evaluate(cx, node)
            items = entity.items if spreads and isinstance(entity, Pack) else [entity]
            cx.builder.budget.spend(EXPRESSION_STEPS * len(items[1:]), cx.builder.span)
            found += [held(cx, each, node.span) for each in items]
        except LimitExceeded:
            raise
        except UserError as problem:
            problems = [*(problems or ()), *problem.diagnostics]
    if problems is not None:
        raise UserError(*problems) if problems else Silent()
    return found


@contextmanager
def or_else_checking(cx: Context, rest: Iterable[tree.Expression]) -> Iterator[None]:
    """Checks the `rest` of an expression for errors of its own, if the `with` block fails."""
    try:
        yield
    except UserError:
        with cx.recovering():
            operands(cx, rest)
        raise


def loaded(cx: Context, given: Argument) -> Value:
    if given.value is None or given.value.type is VOID:
        raise error(f"expected a value, found {describe(given.entity)}", given.span)
    return given.value


def value(cx: Context, node: tree.Expression) -> Value:
    return loaded(cx, operand(cx, node))


def condition(cx: Context, node: tree.Expression) -> Value:
    return as_condition(cx, operand(cx, node))


def as_condition(cx: Context, given: Argument) -> Value:
    if given.type and conversions.scalar_count(given.type) > 1:
        raise error(f"a condition must be one `bool`, not `{given.type}`", given.span, "use `any(...)` or `all(...)`")
    return conversions.convert(cx, given, BOOL)


def as_type(cx: Context, entity: Entity, span: Span) -> Type:
    if isinstance(entity, Template):
        return entity.apply(cx, (), span)
    if not isinstance(entity, Type):
        found = "a value" if isinstance(entity, Value | Place) else describe(entity)
        raise error(f"expected a type, found {found}", span)
    return entity


def type_of(cx: Context, node: tree.Expression) -> Type:
    if isinstance(node, tree.Name):
        return as_type(cx, names.lookup(cx, node.name, node.span, skips_values=True), node.span)
    return as_type(cx, evaluate(cx, node), node.span)


def constant_of(cx: Context, entity: Entity, span: Span) -> Constant:
    found = loaded(cx, held(cx, entity, span))
    if built_in_types.is_enum(found.type):
        found = cx.builder.extract(found, 0)
    number = Evaluator().evaluate(found) if isinstance(found.type, Scalar) else None
    if number is None:
        raise error("this must be a number that is known when compiling", span, "use literals and `const` values")
    return constant(found.type, number)


def integer_of(cx: Context, entity: Entity, span: Span) -> int:
    found = constant_of(cx, entity, span)
    if found.type.is_float:
        raise error(f"expected an integer, found `{found.type}`", span)
    return int(found.number)


def constant_integer(cx: Context, node: tree.Expression) -> int:
    return integer_of(cx, evaluate(cx, node), node.span)


def fitting_constant(type: Type, number: int, span: Span) -> Constant:
    """The number as an integer or a bool. It may change its sign, as in C, but must lose none of its bits."""
    assert isinstance(type, Scalar)
    fitting = range(2) if type is BOOL else range(-(1 << type.bits - 1), 1 << type.bits)
    if number not in fitting:
        raise error(f"{number} does not fit in `{type}`", span, "use a wider type")
    return constant(type, number)


def generic_argument(cx: Context, node: tree.Expression) -> GenericArgument:
    return _as_generic_argument(cx, evaluate(cx, node), node.span)


def _as_generic_argument(cx: Context, entity: Entity, span: Span) -> GenericArgument:
    return constant_of(cx, entity, span) if isinstance(entity, Value | Place) else as_type(cx, entity, span)


def _literal(cx: Context, node: tree.Literal) -> Entity:
    if node.type:
        return constant(node.type, node.number)
    return Literal(constant(FLOAT, node.number), constant(DOUBLE, node.number))


def _name(cx: Context, node: tree.Name) -> Entity:
    cx.at(node.span)
    return names.lookup(cx, node.name, node.span)


def _member(cx: Context, node: tree.Member) -> Entity:
    if node.base is None:
        return names.lookup(cx, node.name, node.name_span, start=cx.scope.module)
    try:
        base = evaluate(cx, node.base)
    except Silent:
        members.check_against_bounds(cx, node)
        raise
    cx.at(node.name_span)
    if isinstance(base, Namespace):
        return names.qualified(cx, base, node.name, node.name_span)
    if not isinstance(base, Value | Place):
        base = as_type(cx, base, node.base.span)
    return members.select(cx, base, node.name, node.name_span)


def _generic(cx: Context, node: tree.Generic) -> Entity:
    if isinstance(node.base, tree.Name):
        base = names.lookup(cx, node.base.name, node.base.span, skips_values=True)
    else:
        base = evaluate(cx, node.base)
    if isinstance(base, Interface) and base.scope is None:
        return base  # the arguments of a built-in interface constrain nothing that its uses do not
    written = [(item, each.span) for each in node.arguments for item in packs.spread([evaluate(cx, each)])]
    arguments = tuple(_as_generic_argument(cx, *each) for each in written)
    if isinstance(base, Template):
        return base.apply(cx, arguments, node.span)
    if isinstance(base, Overloads | Intrinsic):
        return base._replace(generic_arguments=arguments)
    raise error(f"{describe(base)} takes no generic arguments", node.span)


def _cast(cx: Context, node: tree.Cast) -> Entity:
    target = evaluate(cx, node.type)
    given = operand(cx, node.operand)
    cx.at(node.span)
    if isinstance(target, Overloads | Intrinsic):  # `(f)(x)`
        return calls.apply(cx, target, [given], node.span)
    if target is VOID:
        return NO_VALUE
    if isinstance(given.entity, Place) and isinstance(target, Type) and structs.inherits(cx, given.type, target):
        return members.upcast(cx, given.entity, target)
    return conversions.cast(cx, given, built_in_types.storable(cx, as_type(cx, target, node.type.span), node.type.span))


_EVALUATORS: dict[type[tree.Expression], Callable[[Context, Any], Entity]] = {
    tree.Name: _name,
    tree.Member: _member,
    tree.Generic: _generic,
    tree.Cast: _cast,
    tree.Literal: _literal,
    tree.String: lambda cx, node: node.text,
    tree.Braces: lambda cx, node: Braces(operands(cx, node.items)),
    tree.WithLayout: lambda cx, node: matrix_layout.with_layout(cx, type_of(cx, node.type), node.layout),
    tree.PointerTo: lambda cx, node: built_in_types.pointer_to(cx, type_of(cx, node.pointee), node.span),
    # These modules import this one, so their functions are looked up when called.
    tree.Call: lambda cx, node: calls.call(cx, node),
    tree.Lambda: lambda cx, node: closures.lambda_(cx, node),
    tree.Expand: lambda cx, node: packs.expand(cx, node),
    tree.Each: lambda cx, node: packs.each(cx, node),
    tree.Index: lambda cx, node: subscripts.subscript(cx, node),
    tree.Unary: lambda cx, node: operators.unary(cx, node),
    tree.Binary: lambda cx, node: operators.binary(cx, node),
    tree.Assign: lambda cx, node: assignments.assign(cx, node),
    tree.Conditional: lambda cx, node: conditionals.conditional(cx, node),
}
