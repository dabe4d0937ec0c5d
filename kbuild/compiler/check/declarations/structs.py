"""Gives structs, enums, interfaces and aliases their types, once for each list of generic arguments."""

from __future__ import annotations

from kbuild.compiler.check.built_ins import differentials
from kbuild.compiler.check.built_ins.built_in_types import MAX_VALUE_BYTES, storable
from kbuild.compiler.check.context import Context, StructInfo
from kbuild.compiler.check.declarations import bit_fields, generics, interfaces
from kbuild.compiler.check.entities import GenericArgument, Interface, Template, spell_generic
from kbuild.compiler.check.expressions import closures, expressions
from kbuild.compiler.check.reachability import is_pythons_own
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import Array, Field, Role, Scalar, Struct, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, UserError, error

MAX_STRUCT_DEPTH = 100

_ROLES = {
    "TorchTensor": Role.TORCH_TENSOR,
    "DiffTensorView": Role.DIFF_TENSOR,
    "Optional": Role.OPTIONAL,
    "Random": Role.RANDOM,
}


def template(cx: Context, symbol: Symbol) -> Template:
    def apply(cx: Context, arguments: tuple[GenericArgument, ...], span: Span) -> Type:
        return instance(cx, symbol, generics.complete(cx, symbol, arguments, span), span)

    def arguments_of(type: Type) -> tuple[GenericArgument, ...] | None:
        info = cx.program.structs.get(type)
        if isinstance(symbol.declaration, tree.Interface):
            if symbol.scope.module.is_library:
                return closures.result_and_parameters(cx, type)
            declared = interfaces.declared_interfaces(cx, type)
            return next((each.arguments for each in declared if each.symbol is symbol), None)
        return info.arguments if info and info.symbol is symbol else None

    return Template(symbol.declaration.name, apply, arguments_of, symbol)


def library_type(cx: Context, name: str, span: Span, *arguments: GenericArgument) -> Type:
    (symbol,) = cx.program.library.find(name)
    assert isinstance(symbol, Symbol)
    return template(cx, symbol).apply(cx, arguments, span)


def library_struct(cx: Context, name: str, span: Span, *arguments: GenericArgument) -> Struct:
    struct = library_type(cx, name, span, *arguments)
    assert isinstance(struct, Struct)
    return struct


def instance(cx: Context, symbol: Symbol, arguments: tuple[GenericArgument, ...], span: Span) -> Type:
    def define() -> Type:
        declaration = symbol.declaration
        inner = Context(cx.program, generics.bind(cx, symbol, arguments))
        if isinstance(declaration, tree.Alias):
            if declaration.type is None:
                return interfaces.associated(inner, symbol, span)
            return expressions.type_of(inner, declaration.type)
        assert isinstance(declaration, tree.Container)
        # The second argument of a DiffTensorView can have only one value.
        is_view = symbol.scope.module.is_library and declaration.name == "DiffTensorView"
        name = spell_generic(symbol.qualified_name, arguments[:1] if is_view else arguments)
        storable(cx, Struct(name), span)
        if isinstance(declaration, tree.Interface):
            bases = tuple(interfaces.named(inner, base) for base in declaration.bases)
            scope = Scope(inner.scope).declare_all(declaration.members)
            return Interface(name, bases, scope, symbol=symbol, arguments=arguments)
        struct = Struct(name, python_name=_python_name(declaration))
        scope = Scope(inner.scope, struct).declare_all(declaration.members)
        cx.program.structs[struct] = StructInfo(symbol, arguments, scope)
        cx.program.settle((symbol, arguments), struct)
        (_define_enum if isinstance(declaration, tree.Enum) else _define_struct)(inner, declaration, struct)
        return struct

    try:
        type = cx.program.once((symbol, arguments), symbol.declaration, define)
    except UserError as problem:
        if symbol.scope.module.is_library:
            problem.diagnostics = tuple(each._replace(span=span) for each in problem.diagnostics)
        raise
    if isinstance(type, Struct) and not type.fields and type in cx.program.structs:
        cx.program.structs[type].named_early = True
    return type


def _python_name(declaration: tree.Container) -> str | None:
    """A struct's name in Python, or None if a module cannot have it. Callers then pass a tuple or a dict."""
    export = declaration.prefix.attributes.get("pyexport")
    named = export.arguments[0] if export and export.arguments else None
    name = named.text if isinstance(named, tree.String) else declaration.name
    return name if name.isprintable() and not is_pythons_own(name) else None


def _define_enum(cx: Context, declaration: tree.Container, enum: Struct) -> None:
    tag = expressions.type_of(cx, declaration.bases[0]) if declaration.bases else types.INT
    if not isinstance(tag, Scalar) or tag.is_float:
        raise error("an enum's underlying type must be an integer", declaration.bases[0].span)
    enum.role, enum.fields, enum.python_name = Role.ENUM, (Field("value", tag),), None


def _define_struct(cx: Context, declaration: tree.Container, struct: Struct) -> None:
    info = cx.program.structs[struct]
    in_library = cx.scope.module.is_library
    if in_library:
        struct.role = _ROLES.get(declaration.name, Role.PLAIN)
    for base in declaration.bases:
        with cx.recovering():
            _inherit(cx, info, base)
    cx.scope = info.scope
    info.complete = False
    bit_fields.lay_out(cx, info)
    info.complete = True
    found = []
    for variable in info.fields:
        try:
            if variable.type is None:
                raise error("a field needs a type", variable.span)
            found.append(Field(variable.name, storable(cx, expressions.type_of(cx, variable.type), variable.type.span)))
        except UserError as problem:
            if in_library:
                raise
            cx.program.recover(problem)
    info.complete = len(found) == len(info.fields)
    info.complete &= not any(isinstance(member, tree.Broken) for member in declaration.members)
    seen: set[Type] = set()
    if any(_holds(field.type, struct, seen) for field in found):
        info.complete = False
        raise error(f"`{struct}` contains itself", declaration.span)
    if info.named_early:
        types.layout.cache_clear()  # of what was measured while it had no fields
        types.has_floats.cache_clear()
    held = (cx.program.structs.get(_innermost(field.type)) for field in found)
    info.depth = max((inner.depth + 1 for inner in held if inner), default=0)
    if info.depth > MAX_STRUCT_DEPTH:
        raise error(f"structs hold each other more than {MAX_STRUCT_DEPTH} deep", declaration.span)
    struct.fields = tuple(found)
    if types.record_layout([field.type for field in found]).size > MAX_VALUE_BYTES:
        raise error(f"`{struct}` is larger than the limit of {MAX_VALUE_BYTES >> 20} MiB", declaration.span)
    differentials.mark_fields(cx, struct)
    if not in_library:
        cx.program.pending.append(lambda: interfaces.check_conformances(cx, struct, declaration))


def _inherit(cx: Context, info: StructInfo, written: tree.Expression) -> None:
    base = expressions.evaluate(cx, written)
    if not isinstance(base, Struct):
        return
    if info.base:
        raise error("a struct can inherit from only one struct", written.span, "make the other a field")
    if base.role is not Role.PLAIN or base not in cx.program.structs:
        raise error(f"a struct cannot inherit from `{base}`", written.span, "make it a field")
    if base is info.scope.owner or inherits(cx, base, info.scope.owner):
        raise error(f"`{info.scope.owner}` inherits from itself", written.span)
    info.base = base
    info.fields = [tree.Variable(written.span, info.unused_name("base"), tree.Prefix(), written, None), *info.fields]


def base_of(cx: Context, type: Type | None) -> Struct | None:
    info = cx.program.structs.get(type) if type else None
    return info.base if info else None


def inherits(cx: Context, type: Type | None, ancestor: Type | None) -> bool:
    base = base_of(cx, type)
    return base is not None and (base is ancestor or inherits(cx, base, ancestor))


def _innermost(type: Type) -> Type:
    while isinstance(type, Array):
        type = type.element
    return type


def _holds(type: Type, struct: Struct, seen: set[Type]) -> bool:
    type = _innermost(type)
    if type is struct or type in seen or not isinstance(type, Struct):
        return type is struct
    seen.add(type)
    return any(_holds(field.type, struct, seen) for field in type.fields)
