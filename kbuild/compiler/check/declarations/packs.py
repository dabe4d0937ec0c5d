"""Variadic generics. A pack is a list that is known when compiling, so none reaches the IR."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from kbuild.compiler.check.built_ins.built_in_types import Tuple
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import Entity, GenericArgument, Pack, Place, describe
from kbuild.compiler.check.expressions import expressions, members
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Constant, Region, Value
from kbuild.compiler.ir.types import Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error

_T = TypeVar("_T")


def spread(entities: Iterable[Entity]) -> list[Entity]:
    return [item for each in entities for item in (spread(each.items) if isinstance(each, Pack) else [each])]


def spread_arguments(arguments: Iterable[Entity]) -> tuple[GenericArgument, ...]:
    return tuple(each for each in spread(arguments) if isinstance(each, Type | Constant))


def shared_out(items: Sequence[_T], count: int, span: Span) -> list[Sequence[_T]]:
    """The items in equal shares, for that many packs."""
    share, rest = divmod(len(items), count)
    if rest:
        raise error(f"{len(items)} arguments cannot be shared equally among {count} packs", span)
    return [items[index * share : (index + 1) * share] for index in range(count)]


def gathered(
    declaration: tree.Declaration, given: tuple[GenericArgument, ...], span: Span
) -> tuple[GenericArgument, ...]:
    """Generic arguments as they were written, with those for each pack as one."""
    parameters = declaration.prefix.generics
    first = next((index for index, each in enumerate(parameters) if each.is_pack), len(given))
    if first >= len(given) or isinstance(given[first], Pack):
        return given
    if not all(each.is_pack for each in parameters[first:]):
        raise error("a pack must come after the other generic parameters", parameters[first].span)
    return *given[:first], *map(Pack, shared_out(given[first:], len(parameters) - first, span))


def is_variadic(symbol: Symbol, parameter: tree.Variable) -> bool:
    written = parameter.type
    if not isinstance(written, tree.Name):
        return isinstance(written, tree.Expand)
    own = [each.is_pack for each in symbol.declaration.prefix.generics if each.name == written.name]
    return own[0] if own else isinstance(symbol.scope.nearest(written.name), Pack)


def items_of(cx: Context, entity: Entity, span: Span) -> list[Entity]:
    if isinstance(entity, Pack):
        return list(entity.items)
    if isinstance(entity, Tuple):
        return list(types.member_types(entity))
    if isinstance(entity, Value | Place) and isinstance(entity.type, Tuple):
        return [members.part(cx, entity, index) for index in range(len(entity.type.fields))]
    raise error(f"`each` takes a pack or a tuple, not {describe(entity)}", span)


def expand(cx: Context, node: tree.Expand) -> Pack:
    nodes = list(tree.walk(node.pattern))
    inner = {each for nested in nodes if isinstance(nested, tree.Expand) for each in tree.walk(nested)}
    named = [each.pack for each in nodes if isinstance(each, tree.Each) and each not in inner]
    with cx.builder.inside(Region()):
        lengths = sorted({len(items_of(cx, expressions.evaluate(cx, each), each.span)) for each in named})
    if not lengths:
        raise error("this `expand` has no `each`", node.span, "write `expand f(each pack)`")
    if len(lengths) > 1:
        raise error(f"the packs in this `expand` have {lengths[0]} and {lengths[1]} members", node.span)
    outer, items = cx.pack_index, []
    try:
        for index in range(lengths[0]):
            cx.pack_index = index
            items.append(expressions.evaluate(cx, node.pattern))
    finally:
        cx.pack_index = outer
    return Pack(spread(items))


def each(cx: Context, node: tree.Each) -> Entity:
    items = items_of(cx, expressions.evaluate(cx, node.pack), node.pack.span)
    if cx.pack_index is None:
        raise error("`each` belongs in an `expand`", node.span, "write `expand f(each pack)`")
    return items[cx.pack_index]
