"""Assignments, and the errors for what cannot be changed."""

from __future__ import annotations

import re

from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import (
    Argument,
    Closure,
    Entity,
    Place,
    argument,
    describe,
)
from kbuild.compiler.check.expressions import conversions, expressions, operators
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Value
from kbuild.compiler.ir.types import (
    BOOL,
    VOID,
)
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Note, Span, UserError, error

_FIRST_NAME = re.compile(r"\w+\b(?!\s*\()")


def writable(cx: Context, entity: Entity, span: Span) -> Place:
    if isinstance(entity, Place) and entity.read_only is None:
        return entity
    if isinstance(entity, Value | Place):
        raise unchangeable(cx, entity, span)
    raise error(f"cannot assign to {describe(entity)}", span)


def unchangeable(cx: Context, entity: Value | Place, span: Span, opening: str = "") -> UserError:
    """The error for a change of what the text at `span` starts with."""
    name = _FIRST_NAME.match(span.text)
    scope = next((each for each in cx.scope.chain() if name and name[0] in each.names), None)
    if name and scope and isinstance(entity, Value):
        entry = next(iter(scope.names[name[0]]), None)
        declared = entry.declaration if isinstance(entry, Symbol) else scope.constants.get(name[0])
        if isinstance(declared, tree.Variable) and "const" in declared.prefix.modifiers:
            keyword, help = (
                ("let", "declare it with `var`") if "let" in declared.prefix.modifiers else ("const", "remove `const`")
            )
            note = Note("it is declared here", declared.span)
            return error(f"{opening}`{name[0]}` cannot be changed, because it is a `{keyword}`", span, help, note)
        if scope.parent and isinstance(scope.parent.owner, Closure):
            return error(
                f"{opening}`{name[0]}` cannot be changed, because a lambda has only a copy",
                span,
                "pass it as an `inout` parameter",
            )
    reason = entity.read_only if isinstance(entity, Place) else "it is a constant or a temporary, not a variable"
    return error(f"{opening}this {'one ' * bool(opening)}cannot be changed", span, reason)


def store(cx: Context, target: Entity, given: Argument, span: Span) -> Value:
    place = writable(cx, target, span)
    value = conversions.convert(cx, given, place.type)
    place.store(cx.builder, value)
    return value


def assign(cx: Context, node: tree.Assign) -> Entity:
    with expressions.or_else_checking(cx, [node.value]):
        target = expressions.evaluate(cx, node.target)
    given = expressions.operand(cx, node.value)
    cx.at(node.span)
    if node.operator:
        current = expressions.held(cx, target, node.target.span)
        result = operators.overloaded(cx, f"{node.operator}=", [current, given], node.span)
        if result:
            return result
        # As in Slang, `i *= 0.5` converts 0.5 to an int first.
        scalar = types.scalar_of(current.type or VOID)
        if scalar and scalar is not BOOL and node.operator not in ("<<", ">>"):
            if given.type and types.scalar_of(given.type):
                given = argument(conversions.convert(cx, given, types.with_scalar(given.type, scalar)), given.span)
        given = argument(operators.combine(cx, node.operator, current, given, node.span), given.span)
    return store(cx, target, given, node.target.span)
