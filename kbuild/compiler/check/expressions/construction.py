"""Making values: constructors, initialiser lists and defaults."""

from __future__ import annotations

from collections import deque

from kbuild.compiler.check.built_ins import differentials
from kbuild.compiler.check.built_ins.built_in_types import is_enum, storable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import generics, structs
from kbuild.compiler.check.entities import (
    Argument,
    Braces,
    Existential,
    Invocation,
    Overloads,
    Silent,
    Template,
    argument,
    counted,
)
from kbuild.compiler.check.expressions import calls, conversions, expressions, members, overloads
from kbuild.compiler.check.scopes import Scope
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import scalars_in
from kbuild.compiler.ir.nodes import Value, zero
from kbuild.compiler.ir.types import Array, Derivative, Matrix, Sequence, Struct, Type, Vector
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error


def construct(cx: Context, type: Type, arguments: list[Argument], span: Span) -> Value:
    """The value of `type(arguments)`."""
    type = storable(cx, type, span)
    if isinstance(type, Existential):
        return from_braces(cx, type, arguments, span)
    constructors = _constructors(cx, type)
    single = arguments[0] if len(arguments) == 1 else None
    match = overloads.best(cx, constructors, arguments, span) if constructors else None
    if constructors and match:
        if not (single and match.cost and single.type is type):
            return calls.invoke(cx, constructors, match, arguments, span)
    if single and isinstance(type, Struct) and conversions.takes_other_types(cx, type):
        if isinstance(single.entity, Braces) and cx.is_instance(type, "Optional"):
            single = argument(conversions.convert(cx, single, type.fields[0].type), single.span)
        if not isinstance(single.entity, Braces) and conversions.cost(cx, single, type) is not None:
            return conversions.convert(cx, single, type)
    if single and (single.type is type or not isinstance(type, Struct | Array) or is_enum(type)):
        return conversions.cast(cx, single, type)
    if isinstance(type, Vector | Matrix) and arguments:
        return _numeric(cx, type, arguments, span)
    if constructors and _declares_constructor(cx, type):
        overloads.resolve(cx, constructors, arguments, span)  # says why none fits
    if isinstance(type, Struct) and not is_enum(type) and not structs.base_of(cx, type):
        return _memberwise(cx, type, _around_bit_fields(cx, type, arguments, span), span)
    if arguments and not isinstance(type, Array) and not structs.base_of(cx, type):
        raise error(f"`{type}` is made from one value, not {len(arguments)}", span)
    return from_braces(cx, type, arguments, span)


def construct_inferred(cx: Context, template: Template, invocation: Invocation) -> Value:
    """The value of `Name(arguments)`, where the arguments settle the generic ones."""
    symbol, given = template.symbol, invocation.arguments
    if symbol is None or not isinstance(symbol.declaration, tree.Struct):
        return construct(cx, template.apply(cx, (), invocation.span), given, invocation.span)
    declared = symbol.declaration.members
    forms = [each.parameters for each in declared if isinstance(each, tree.Function) and each.name == "__init"]
    fields = Scope(symbol.scope).declare_all(declared).fields()
    form = next((parameters for parameters in forms if len(parameters) == len(given)), fields)
    evidence = [
        (each.type, item.type, False) for each, item in zip(form, given, strict=False) if each.type and item.type
    ]
    inferred = generics.infer(cx, symbol, (), evidence, invocation.span)
    return construct(cx, structs.instance(cx, symbol, inferred, invocation.span), given, invocation.span)


def _constructors(cx: Context, type: Type) -> Overloads | None:
    info = cx.program.structs.get(type)
    if info and not info.complete:
        raise Silent
    found = members.find(cx, type, "__init")
    return Overloads(type.name, [found]) if found else None


def _by_constructor(cx: Context, type: Type, arguments: list[Argument], span: Span) -> Value | None:
    """The value that an `__init` makes, if one fits."""
    constructors = _constructors(cx, type)
    match = overloads.best(cx, constructors, arguments, span) if constructors else None
    return calls.invoke(cx, constructors, match, arguments, span) if constructors and match else None


def _declares_constructor(cx: Context, type: Type) -> bool:
    """Whether the struct itself has an `__init`. One in an extension leaves the memberwise constructor in place."""
    return type in cx.program.structs and "__init" in cx.program.structs[type].scope.names


def _numeric(cx: Context, type: Vector | Matrix, arguments: list[Argument], span: Span) -> Value:
    if isinstance(type, Matrix) and len(arguments) == type.length:
        if all(conversions.cost(cx, row, type.element) is not None for row in arguments):
            return cx.builder.make(type, [conversions.convert(cx, row, type.element) for row in arguments])
    scalars = []
    for given in arguments:
        scalar = types.scalar_of(type)
        assert scalar
        value = (
            conversions.unwrapped(cx, given, type)
            if given.type and types.scalar_of(given.type)
            else conversions.cast(cx, given, scalar)
        )
        scalars += scalars_in(cx.builder, value)
    if len(scalars) != conversions.scalar_count(type):
        wanted = counted(conversions.scalar_count(type), "component")
        raise error(f"`{type}` has {wanted}, but was given {len(scalars)}", span)
    return conversions.from_scalars(cx.builder, type, scalars)


def _memberwise(cx: Context, struct: Struct, arguments: list[Argument], span: Span) -> Value:
    if len(arguments) > len(struct.fields):
        raise error(f"`{struct}` has {counted(len(struct.fields), 'field')}, but was given {len(arguments)}", span)
    given = [conversions.convert(cx, item, field.type) for item, field in zip(arguments, struct.fields, strict=False)]
    return _padded(cx, struct, given, span)


def _around_bit_fields(cx: Context, type: Type, items: list[Argument], span: Span) -> list[Argument]:
    """The items, with zeros for the words of bit fields, which Slang's lists pass over."""
    info, padded = cx.program.structs.get(type), list(items)
    words = sorted({each.word for each in info.bit_fields.values()}) if info else []
    if words and len(items) + len(words) > types.member_count(type):
        raise error(f"the bit fields of `{type}` cannot be given in a list", span, "assign them, or write an `__init`")
    for word in words:
        if word < len(padded):
            padded.insert(word, Argument(Braces([]), span))
    return padded


def _as_field(cx: Context, value: Value, field: types.Field, struct: Struct) -> Value:
    if field.derivative is Derivative.LOST:
        culprit = field.type if differentials.is_differentiable(cx, struct) else struct
        return cx.builder.value(ops.UNTRACKED, value, attribute=culprit.name)
    return cx.builder.value(ops.DETACH, value) if field.derivative is Derivative.DROPPED else value


def _padded(cx: Context, type: Type, given: list[Value], span: Span) -> Value:
    if cx.differentiable and isinstance(type, Struct):
        given = [_as_field(cx, value, field, type) for value, field in zip(given, type.fields, strict=False)]
    missing = range(len(given), types.member_count(type))
    if isinstance(type, Sequence) and missing:
        filler = initial_value(cx, type.element, span) or zero(type.element)
        return (
            zero(type)
            if not given and filler is zero(type.element)
            else cx.builder.make(type, given + [filler] * len(missing))
        )
    rest = [_field_default(cx, type, index, span) or zero(types.member_type(type, index)) for index in missing]
    return cx.builder.make(type, given + rest)


def _field_default(cx: Context, struct: Type, index: int, span: Span) -> Value | None:
    info, type = cx.program.structs.get(struct), types.member_type(struct, index)
    if info and not info.complete:
        raise Silent
    declared = info.fields[index] if info and info.symbol else None
    if info is None or declared is None or declared.initial is None:
        return initial_value(cx, type, span)
    inner = cx.within(info.scope)
    with cx.program.expanding(info.scope, declared):
        return conversions.convert(inner, expressions.operand(inner, declared.initial), type)


def field_defaults(cx: Context, type: Type, span: Span) -> Value | None:
    """What an `__init` starts from; None if no field has a default."""
    if not isinstance(type, Struct) or is_enum(type):
        return None
    defaults = [_field_default(cx, type, index, span) for index in range(len(type.fields))]
    if not any(defaults):
        return None
    return cx.builder.make(
        type, [default or zero(field.type) for default, field in zip(defaults, type.fields, strict=True)]
    )


def initial_value(cx: Context, type: Type, span: Span) -> Value | None:
    """The initial value of a variable that is declared without one, or None if it is left unset."""
    if isinstance(type, Array):
        element = initial_value(cx, type.element, span)
        if element is zero(type.element):
            return zero(type)
        return element and cx.builder.make(type, [element] * type.length)
    if not isinstance(type, Struct) or isinstance(type, Existential) or type in cx.program.unset_types:
        return None
    if constructed := _by_constructor(cx, type, [], span):
        return constructed
    defaults = field_defaults(cx, type, span)
    if defaults is None and type.fields:
        cx.program.unset_types.add(type)
    return defaults


def from_braces(cx: Context, type: Type, items: list[Argument], span: Span) -> Value:
    """The value of an initialiser list: by a constructor if one fits, or else by C's rules, which pad with zeros."""
    if isinstance(type, Existential):
        if len(items) > 1:
            raise error(f"`{type}` is an interface, so it is made from one value that conforms to it", span)
        return conversions.convert(cx, items[0], type) if items else zero(type)
    if isinstance(type, Struct) and (constructed := _by_constructor(cx, type, items, span)):
        return constructed
    if len(items) == 1 and not isinstance(type, Array) and _is_whole(cx, items[0], type, broadcasts=True):
        return conversions.convert(cx, items[0], type)
    if isinstance(type, Vector | Matrix) and len(items) > 1 and cx.succeeds(lambda: _numeric(cx, type, items, span)):
        return _numeric(cx, type, items, span)
    items = _around_bit_fields(cx, type, items, span)
    if isinstance(type, Struct) and not is_enum(type) and len(items) <= len(type.fields):
        pairs = zip(items, type.fields, strict=False)
        if all(
            _is_whole(cx, item, field.type, broadcasts=True) or isinstance(item.entity, Braces) for item, field in pairs
        ):
            return _memberwise(cx, type, items, span)
    pending = deque(items)
    value = _fill(cx, type, pending, span)
    if pending:
        raise error(f"this is more than `{type}` holds", pending[0].span)
    return value


def _is_whole(cx: Context, item: Argument, type: Type, broadcasts: bool = False) -> bool:
    if isinstance(item.entity, Braces):
        return False
    if isinstance(item.type, types.Scalar) and isinstance(type, Vector | Matrix) and not broadcasts:
        return False
    return conversions.cost(cx, item, type) is not None


def _fill(cx: Context, type: Type, pending: deque[Argument], span: Span) -> Value:
    if not isinstance(type, Sequence | Struct) or is_enum(type) or isinstance(type, Existential):
        return conversions.convert(cx, pending.popleft(), type) if pending else zero(type)
    given: list[Value] = []
    while pending and len(given) < types.member_count(type):
        given.append(_take(cx, types.member_type(type, len(given)), pending, span))
    return _padded(cx, type, given, span)


def _take(cx: Context, type: Type, pending: deque[Argument], span: Span) -> Value:
    if isinstance(pending[0].entity, Braces) or _is_whole(cx, pending[0], type):
        return conversions.convert(cx, pending.popleft(), type)
    info = cx.program.structs.get(type)
    if isinstance(type, Struct) and (not type.fields or (info and info.bit_fields)):
        raise error(f"expected `{type}`", pending[0].span, "give it braces of its own")
    return _fill(cx, type, pending, span)


def element_count(cx: Context, element: Type, braces: Braces) -> int:
    """The length of an array that takes it from `braces`."""
    pending, count = deque(braces.items), 0
    while pending:
        count += 1
        if isinstance(pending[0].entity, Braces) or _is_whole(cx, pending[0], element):
            pending.popleft()
        elif not cx.succeeds(lambda: _take(cx, element, pending, pending[0].span)):
            return len(braces.items)  # the conversion itself will say what is wrong
    return count
