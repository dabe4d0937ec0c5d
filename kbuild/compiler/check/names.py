"""Looks names up, and resolves declarations to entities."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from kbuild.compiler.check.built_ins import built_in_types, c_maths, differentials, tensors
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import structs, variables
from kbuild.compiler.check.entities import Closure, Entity, Namespace, Overloads, Place, Silent, Unknown, describe
from kbuild.compiler.check.expressions import closures, expressions, members
from kbuild.compiler.check.scopes import Entry, GlobalScope, OverloadSet, Scope, Symbol
from kbuild.compiler.ir.nodes import Value, is_constant
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.diagnostics import Note, Span, UserError, error, suggest

_BUFFER_FORMS = re.compile(
    r"coop(Vec|Mat)(Load|Store)\w*|coopVec\w+(Accumulate|Packed)|CoopVec(ComponentType|MatrixLayout)"
)


def is_function(entry: Entry) -> bool:
    return isinstance(entry, Symbol) and isinstance(entry.declaration, tree.Function)


def lookup(cx: Context, name: str, span: Span, skips_values: bool = False, start: Scope | None = None) -> Entity:
    """The nearest declaration, or all the functions of this name.

    Where a function or a type must stand, `skips_values` looks past variables, as in `float frac = frac(x) + frac(y)`.
    """
    if cx.scope.module.is_library and name in cx.program.library.internals:
        return cx.program.library.internals[name]
    levels: list[list[Symbol]] = []
    passed_over = None
    for scope, entries in _levels(cx, name, start or cx.scope):
        first = entries[0]
        if isinstance(first, Symbol) and is_function(first) and first.declaration.name == name:  # not an accessor
            if not (levels and "__yields" in first.declaration.prefix.attributes):  # to any of the user's own
                levels.append(functions_among(entries))
            continue
        if levels:
            break
        if scope.owner and name == "This":
            return scope.owner
        if scope.owner and (alias := _own_alias(scope, name)):
            return entity_of(cx, [alias], span)
        if scope.owner:
            if (
                skips_values
                and isinstance(first, Symbol)
                and isinstance(first.declaration, tree.Variable)
                and not cx.this
            ):
                continue
            this = cx.this if cx.this and cx.this.type is scope.owner else None
            entity = members.select(cx, this or scope.owner, name, span)
        else:
            entity = entity_of(cx, entries, span)
        if skips_values and isinstance(entity, Value | Place) and not closures.functions_of(cx, entity.type):
            passed_over = passed_over or entity
            continue
        if isinstance(entity, Value | Place) and scope.builder and scope.builder is not cx.builder:
            if isinstance(entity, Place) or not is_constant(entity):
                raise error(f"`{name}` is a local variable, so it cannot be used here", span)
        return entity
    if levels:
        return Overloads(name, levels, cx.this)
    if passed_over:
        return passed_over
    raise _not_found(cx, name, span)


def _own_alias(scope: Scope, name: str) -> Symbol | None:
    """An extension's own alias comes before those that other extensions give the type."""
    entry = scope.names[name][0] if name in scope.names else None
    return entry if isinstance(entry, Symbol) and isinstance(entry.declaration, tree.Alias) else None


def functions(cx: Context, name: str) -> list[list[Symbol]]:
    """The functions of this name that are not members, grouped by scope, nearest first."""
    return [functions_among(entries) for scope, entries in _levels(cx, name, cx.scope) if not scope.owner]


def _levels(cx: Context, name: str, start: Scope) -> Iterator[tuple[Scope, Sequence[Entry]]]:
    scope: Scope | None = start
    while scope:
        if scope.owner and not isinstance(scope.owner, Closure):
            if name == "This" or name in tensors.method_names(scope.owner):
                yield scope, [scope.owner]
            elif entries := members.find(cx, scope.owner, name) or members.accessors(cx, scope.owner, name):
                yield scope, entries
            elif name in differentials.MEMBERS and differentials.is_differentiable(cx, scope.owner):
                yield scope, [scope.owner]
        elif scope.owner:  # a lambda's, which has no names of its own
            pass
        elif scope.builder and not scope.symbols:  # the common case: a block of local variables
            if name in scope.names:
                yield scope, scope.names[name]
        else:
            for found in _kept(cx, scope, name) if isinstance(scope, GlobalScope) else in_namespace(cx, scope, name):
                yield scope, found
        scope = scope.parent


def _kept(cx: Context, scope: GlobalScope, name: str) -> Iterable[Sequence[Entry]]:
    if name not in scope.found:
        if any(using not in cx.program.used_namespaces for using in scope.usings):
            return in_namespace(cx, scope, name)
        scope.found[name] = [
            OverloadSet(functions_among(entries)) if all(map(is_function, entries)) else entries
            for entries in in_namespace(cx, scope, name)
        ]
    return scope.found[name]


def in_namespace(cx: Context, scope: Scope, name: str, follow_usings: bool = True) -> Iterator[list[Entry]]:
    """What `scope` declares itself, and then what it imports or uses."""
    own = scope.find(name)
    if own:
        yield own
    others = [entry for peer in scope.peers() for entry in peer.find(name) if _visible(entry, cx.scope)]
    for using in scope.usings if follow_usings else ():
        used = used_namespace(cx, using)
        if used:
            for part in (used.scope, *used.others):
                others += [entry for found in in_namespace(cx, part, name, False) for entry in found]
    others += _unscoped_cases(cx, [scope, *scope.peers()], name)
    if others:
        yield list({id(entry): entry for entry in others}.values())


def _visible(entry: Entry, scope: Scope) -> bool:
    return not isinstance(entry, Symbol) or entry.visible_from(scope)


def used_namespace(cx: Context, using: Symbol) -> Namespace | None:
    declaration = using.declaration
    assert isinstance(declaration, tree.Using)

    def resolve() -> Namespace:
        cx.program.settle(using, None)  # the namespace's own name is not looked up through it
        entity = expressions.evaluate(Context(cx.program, using.scope), declaration.namespace)
        if not isinstance(entity, Namespace):
            raise error(f"expected a namespace, found {describe(entity)}", declaration.namespace.span)
        cx.program.used_namespaces.add(using)
        return entity

    return cx.program.once(using, declaration, resolve)


def _unscoped_cases(cx: Context, scopes: list[Scope], name: str) -> list[Entry]:
    enums = [enum for scope in scopes for enum in scope.unscoped_enums.get(name, ())]
    return [
        case for enum in enums for case in members.find(cx, structs.instance(cx, enum, (), enum.declaration.span), name)
    ]


def functions_among(entries: Sequence[Entry]) -> list[Symbol]:
    if isinstance(entries, OverloadSet):
        return entries
    symbols = [entry for entry in entries if isinstance(entry, Symbol)]
    if any(isinstance(symbol.declaration, tree.Broken) for symbol in symbols):
        raise Silent
    return [symbol for symbol in symbols if is_function(symbol)]


def qualified(cx: Context, namespace: Namespace, name: str, span: Span) -> Entity:
    found = list(in_namespace(cx, namespace.scope, name))
    # The importing module's own part of a namespace hides no other module's.
    found += [
        entries for entry in namespace.others for entries in in_namespace(cx, entry, name) if entries not in found
    ]
    visible = [[entry for entry in entries if _visible(entry, cx.scope)] for entries in found]
    levels = [entries for entries in visible if entries]
    if not levels:
        raise error(f"`{namespace.name}` has no `{name}`", span, suggest(name, namespace.scope.known_names()))
    if is_function(levels[0][0]):
        return Overloads(name, [functions_among(entries) for entries in levels])
    return entity_of(cx, levels[0], span)


def entity_of(cx: Context, entries: Sequence[Entry], span: Span) -> Entity:
    """The entity for some entries that are not functions or fields."""
    entry = entries[0]
    if isinstance(entry, Unknown):
        raise Silent
    if isinstance(entry, Namespace):
        return entry._replace(others=tuple(other.scope for other in entries[1:] if isinstance(other, Namespace)))
    if not isinstance(entry, Symbol):
        return entry
    declaration = entry.declaration
    rival = next((other for other in entries if isinstance(other, Symbol) and other.scope is not entry.scope), None)
    if rival:
        notes = [Note("it is declared here", each.declaration.span) for each in (entry, rival)]
        raise error(f"`{declaration.name}` is ambiguous", span, None, *notes)
    if isinstance(declaration, tree.Variable):
        return variables.global_variable(cx, entry)
    if isinstance(declaration, tree.Container | tree.Alias):
        return structs.template(cx, entry) if declaration.prefix.generics else structs.instance(cx, entry, (), span)
    raise Silent


def _not_found(cx: Context, name: str, span: Span) -> UserError:
    if built_in_types.SHADER_NAMES.fullmatch(name):
        return unsupported(
            f"`{name}`", span, "kernels take `TensorView`s and plain values" if name[0].isupper() else None
        )
    if _BUFFER_FORMS.fullmatch(name):
        return unsupported(f"`{name}`", span, "its `CoopVec` and `CoopMat` take tensor views; see docs/tensor-cores.md")
    for module in cx.scope.module.peers():
        for entry in module.find(name):
            if isinstance(entry, Symbol):
                note = Note("it is declared here", entry.declaration.span)
                return error(f"`{name}` is not visible outside its module", span, "mark it `public`", note)
    scopes = [each for scope in cx.scope.chain() for each in (scope, *scope.peers())]
    known = [known for scope in scopes for known in scope.known_names() if not known.startswith("__")]
    if advice := c_maths.advice_for(name):
        return error(f"cannot find `{name}`", span, advice)
    as_define = "if it is meant to be a define, pass it in `defines`" if name.isupper() else None
    return error(f"cannot find `{name}`", span, suggest(name, known) or as_define)
