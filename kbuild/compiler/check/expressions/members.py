"""`base.name`: fields, swizzles, methods, properties and a type's own members."""

from __future__ import annotations

import re
from contextlib import ExitStack
from functools import lru_cache

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import differentials, matrix_layout, tensors, tiles
from kbuild.compiler.check.built_ins.built_in_types import Tuple, is_enum, tuple_of
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import bit_fields, interfaces, structs
from kbuild.compiler.check.entities import (
    Address,
    Argument,
    Computed,
    Entity,
    Existential,
    Interface,
    Overloads,
    Place,
    Scattered,
    Silent,
    Underived,
    Unknown,
    argument,
)
from kbuild.compiler.check.expressions import calls, overloads
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Value, pointee
from kbuild.compiler.ir.types import Derivative, Matrix, Pointer, Scalar, Struct, Type, Vector
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Note, Span, UserError, error, suggest

_VECTOR_SWIZZLE = re.compile(r"[xyzw]{1,4}|[rgba]{1,4}")
_MATRIX_SWIZZLE = re.compile(r"(_m[0-3]{2}){1,4}|(_[1-4]{2}){1,4}")
_TUPLE_SWIZZLE = re.compile(r"(_\d{1,3}){2,}")


def find(cx: Context, type: Type, name: str) -> list[Symbol]:
    """The type's own members, then its interfaces' defaults. Those hide the standard library's extensions."""
    own = interfaces.members_of(cx, type)
    found = own.by_name.get(name, [])
    base, is_union = structs.base_of(cx, type), isinstance(type, Existential)
    if base and name != "__init":
        found = found or find(cx, base, name)
    for interface in interfaces.declared_interfaces(cx, type) if own.conforming or is_union else ():
        if is_union and name != "__init":
            found = found + _symbols(interfaces.default_members(cx, type, interface), name)
        elif interface.scope and name in interface.scope.names:
            inherited = _symbols(interfaces.default_members(cx, type, interface), name)
            found = found + [symbol for symbol in inherited if interfaces.is_default(symbol.declaration)]
    if found:
        return found
    extended = [interfaces.extend(cx, extension, type) for extension in cx.program.library.extensions(name)]
    return [symbol for scope in extended for symbol in _symbols(scope, name)]


def _symbols(scope: Scope | None, name: str) -> list[Symbol]:
    return [entry for entry in scope.find(name) if isinstance(entry, Symbol)] if scope else []


def _visible(cx: Context, type: Type, name: str, span: Span) -> list[Symbol]:
    """The members of this name that may be used here. What an interface requires is seen wherever the interface is."""
    found = find(cx, type, name)
    visible = [symbol for symbol in found if symbol.visible_from(cx.scope)]
    if found and not visible and not interfaces.requires(cx, type, name):
        note = Note("it is declared here", found[0].declaration.span)
        raise error(f"`{name}` of `{type}` is not visible here", span, "mark it `public`", note)
    return found if len(visible) < len(found) and interfaces.requires(cx, type, name) else visible


def accessors(cx: Context, type: Type, name: str) -> list[Symbol]:
    return [symbol for kind in ("get", "ref", "set") for symbol in find(cx, type, f"{kind} {name}")]


def loaded(cx: Context, base: Value | Place) -> Value:
    return base.load(cx.builder) if isinstance(base, Place) else base


def part(cx: Context, base: Value | Place, index: Value | int) -> Value | Place:
    """A field, an element or a row."""
    builder = cx.builder
    fate = Derivative.CARRIED
    if cx.differentiable and isinstance(base.type, Struct) and isinstance(index, int):
        field = base.type.fields[index]
        fate = field.derivative if types.has_floats(field.type) else fate

    def read(whole: Value) -> Value:
        value = builder.extract(whole, index)
        return builder.value(ops.DETACH, value) if fate is Derivative.DROPPED else value

    if isinstance(base, Value):
        return read(base)
    if isinstance(base, Scattered):
        return base.part(builder, index)
    if isinstance(base, Address):
        pointer = builder.member(base.pointer, index)
        if isinstance(base, Underived):
            return Underived(pointer, base.read_only, base.plain_struct)
        if fate is Derivative.CARRIED:
            return Address(pointer, base.read_only)
        culprit = pointee(pointer) if differentials.is_differentiable(cx, base.type) else base.type
        return Underived(pointer, base.read_only, culprit.name if fate is Derivative.LOST else None)

    def store(value: Value) -> None:
        with base.addressed(builder) as whole:
            builder.store(builder.member(whole, index), value)

    type = types.member_type(base.type, index if isinstance(index, int) else 0)
    return Computed(type, lambda: read(base.load(builder)), store, base.read_only)


def upcast(cx: Context, base: Value | Place, ancestor: Type | None) -> Value | Place:
    """The part of a struct that it inherits from `ancestor`; if it does not, the struct itself."""
    while structs.inherits(cx, base.type, ancestor):
        base = part(cx, base, 0)
    return base


def select(cx: Context, base: Value | Place | Type, name: str, span: Span) -> Entity:
    type = base if isinstance(base, Type) else base.type
    this = None if isinstance(base, Type) else base
    if isinstance(type, Pointer) and this and name not in interfaces.members_of(cx, type).by_name:
        return select(cx, matrix_layout.dereference(cx, loaded(cx, this)), name, span)
    swizzled = _swizzle(cx, this, name, span) if this else None
    if swizzled:
        return swizzled
    found = _visible(cx, type, name, span)
    if found and structs.inherits(cx, type, owner := found[0].scope.owner) and owner:
        return select(cx, upcast(cx, this, owner) if this else owner, name, span)
    info = cx.program.structs.get(type)
    has_fields = isinstance(type, Struct) and type.fields and not (is_enum(type) or isinstance(type, Existential))
    index = _field_indices(type).get(name) if has_fields else None
    bits = info.bit_fields.get(name) if info else None
    if this and bits:
        return bit_fields.select(cx, this, bits)
    if this and index is not None:
        return part(cx, this, index)
    if bits or index is not None:
        raise error(f"`{name}` is a field, so it needs an object", span)
    built_in = (this and tensors.method(this, name)) or tiles.method(base, name)
    if built_in or (found and names.is_function(found[0])):
        return Overloads(name, [names.functions_among(found)], this, built_in=built_in)
    if found and not _is_lost_field(found[0]):
        return names.entity_of(cx, [found[0]], span)
    if accessors(cx, type, name):
        return accessed(cx, base, name, [], span)
    derived = None if found else differentials.member(cx, type, name, span)
    if derived:
        return derived
    raise _no_member(cx, type, name, span)


@lru_cache(maxsize=1024)
def _field_indices(struct: Struct) -> dict[str, int]:
    return {field.name: index for index, field in enumerate(struct.fields)}


def _is_lost_field(symbol: Symbol) -> bool:
    """Whether a field is missing from its struct's type, because its own type is unknown or unfinished."""
    declaration = symbol.declaration
    return isinstance(declaration, tree.Variable) and "static" not in declaration.prefix.modifiers


def _no_member(cx: Context, type: Type, name: str, span: Span) -> UserError:
    info = cx.program.structs.get(type)
    if info and not info.complete:
        return Silent()
    known = list(map(tree.written_name, interfaces.members_of(cx, type).by_name))
    if isinstance(type, Existential):
        known += _names_in(type.bound.with_bases())
    if name in known:
        return error(f"`{name}` cannot be used here", span, "an extension cannot add a field, nor a type use one")
    return error(
        f"`{type}` has no member `{name}`",
        span,
        suggest(name, [*known, *tensors.method_names(type), *tiles.method_names(type)]),
    )


def _names_in(bounds: list[Interface]) -> list[str]:
    return [tree.written_name(name) for each in bounds if each.scope for name in each.scope.names]


def check_against_bounds(cx: Context, node: tree.Member) -> None:
    """Checks a member of a generic parameter's value or type, which has only those that its interfaces declare."""
    unknown = cx.scope.nearest(node.base.name) if isinstance(node.base, tree.Name) else None
    if not isinstance(unknown, Unknown) or not unknown.bounds or not all(each.scope for each in unknown.bounds):
        return
    known = _names_in(unknown.bounds)
    if node.name not in known and node.name not in cx.program.extension_members:
        bounds = " and ".join(f"`{each}`" for each in unknown.bounds)
        message = f"`{unknown}` is only known to be {bounds}, which has no member `{node.name}`"
        raise error(message, node.name_span, suggest(node.name, known))


def _swizzle(cx: Context, base: Value | Place, name: str, span: Span) -> Value | Place | None:
    type = base.type
    paths: list[tuple[int, ...]]
    if isinstance(type, Scalar | Vector) and _VECTOR_SWIZZLE.fullmatch(name):
        paths = [("xyzwrgba".index(letter) % 4,) for letter in name]
    elif isinstance(type, Matrix) and _MATRIX_SWIZZLE.fullmatch(name):
        origin = int(name[1] != "m")
        paths = [(int(cell[-2]) - origin, int(cell[-1]) - origin) for cell in name.split("_")[1:]]
    elif isinstance(type, Tuple) and _TUPLE_SWIZZLE.fullmatch(name):
        paths = [(int(index),) for index in name.split("_")[1:]]
    else:
        return None
    limits = (
        (type.length, type.element.length)
        if isinstance(type, Matrix)
        else (1 if isinstance(type, Scalar) else types.member_count(type),)
    )
    if any(index >= limit for path in paths for index, limit in zip(path, limits, strict=True)):
        help = f"its components are {', '.join('xyzw'[: limits[0]])}" if isinstance(type, Scalar | Vector) else None
        raise error(f"`{type}` has no component `{name}`", span, help)
    if isinstance(type, Scalar):
        paths = [()] * len(paths)
    if len(paths) == 1:
        return _at(cx, base, paths[0])
    scalar = types.scalar_of(type)
    result = (
        types.vector(scalar, len(paths)) if scalar else tuple_of(*(types.member_type(type, path[0]) for path in paths))
    )

    def load() -> Value:
        whole = loaded(cx, base)
        return cx.builder.make(result, [loaded(cx, _at(cx, whole, path)) for path in paths])

    if isinstance(base, Value):
        return load()

    def store(value: Value) -> None:
        with ExitStack() as copy_back:
            whole = (
                base if isinstance(base, Scattered) else Address(copy_back.enter_context(base.addressed(cx.builder)))
            )
            for path, component in zip(paths, cx.builder.members(value), strict=True):
                place = _at(cx, whole, path)
                assert isinstance(place, Place)
                place.store(cx.builder, component)

    repeats = "this swizzle names a component twice" if len(set(paths)) < len(paths) else None
    return Computed(result, load, store, base.read_only or repeats)


def _at(cx: Context, base: Value | Place, path: tuple[int, ...]) -> Value | Place:
    for index in path:
        base = part(cx, base, index)
    return base


def accessed(cx: Context, base: Value | Place | Type, name: str, indices: list[Argument], span: Span) -> Value | Place:
    """A property, or with `name` as `[]`, a subscript."""
    type, this = (base, None) if isinstance(base, Type) else (base.type, base)
    getters, references, setters = (
        Overloads(name, [find(cx, type, f"{kind} {name}")], this) for kind in ("get", "ref", "set")
    )
    writable = isinstance(this, Place) and this.read_only is None

    def through(functions: Overloads, arguments: list[Argument]) -> Value:
        return calls.invoke(cx, functions, overloads.resolve(cx, functions, arguments, span), arguments, span)

    if references.levels[0] and not setters.levels[0] and (writable or not getters.levels[0]):
        return matrix_layout.referent(cx, this.type if this else types.VOID, through(references, indices))
    if not getters.levels[0]:
        raise error(f"`{name}` of `{type}` has no `get` accessor", span)
    match = overloads.resolve(cx, getters, indices, span)
    return Computed(
        match.signature.result,
        lambda: calls.invoke(cx, getters, match, indices, span),
        lambda value: through(setters, [*indices, argument(value, span)]),
        None if setters.levels[0] else "it has no `set` accessor",
    )
