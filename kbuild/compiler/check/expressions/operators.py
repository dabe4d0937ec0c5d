"""Unary and binary operators."""

from __future__ import annotations

import math
from functools import partial, reduce

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import matrix_layout
from kbuild.compiler.check.built_ins.built_in_types import Tuple, is_enum, storable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import interfaces, structs
from kbuild.compiler.check.dispatch import unions
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Argument,
    Entity,
    Existential,
    Interface,
    Keyword,
    Literal,
    Overloads,
    Place,
    Promoted,
    argument,
    describe,
)
from kbuild.compiler.check.expressions import (
    assignments,
    calls,
    conditionals,
    conversions,
    expressions,
    members,
    overloads,
    signs,
)
from kbuild.compiler.ir import ops, rules, types
from kbuild.compiler.ir.nodes import TRUE, Constant, Value, constant, zero
from kbuild.compiler.ir.types import (
    BOOL,
    FLOAT,
    INT,
    INT64,
    UINT,
    UINT64,
    VOID,
    Matrix,
    Pointer,
    Scalar,
    Type,
    Vector,
)
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error

_COMPARISONS = frozenset(["==", "!=", "<", "<=", ">", ">="])
# How a struct that implements IArithmetic or IComparable gets its operators.
_METHODS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "==": "equals", "!=": "equals"}
_METHODS |= {"<": "lessThan", ">": "lessThan", "<=": "lessThanOrEquals", ">=": "lessThanOrEquals"}


def binary(cx: Context, node: tree.Binary) -> Entity:
    chain = node.chain()
    with expressions.or_else_checking(cx, (link.right for link in chain)):
        left = expressions.operand(cx, chain[0].left)
    result: Entity
    for link in chain:
        if link.operator in ("&&", "||"):
            result = conditionals.logical(cx, link, left)
        elif link.operator in ("is", "as"):
            result = _type_test(cx, link, left)
        else:
            right = expressions.operand(cx, link.right)
            cx.at(link.span)
            if link.operator == "&" and isinstance(left.entity, Interface) and isinstance(right.entity, Interface):
                result = interfaces.conjunction(cx, [left.entity, right.entity])
            else:
                result = right.entity if link.operator == "," else _combined(cx, link.operator, left, right, link.span)
        left = expressions.held(cx, result, link.span)
    return left.entity


def overloaded(cx: Context, symbol: str, given: list[Argument], span: Span) -> Value | None:
    """The result of a user's operator, if there is one. On built-in types, it must fit exactly."""
    name = f"operator{symbol}"
    if name not in cx.program.operators:
        return None
    numeric = all(each.type and types.scalar_of(each.type) for each in given)
    own = [found for each in given if each.type for found in members.find(cx, each.type, name)]
    static = [found for found in dict.fromkeys(own) if "static" in found.declaration.prefix.modifiers]
    candidates = [(Overloads(name, [static, *names.functions(cx, name)]), given)]
    if isinstance(given[0].entity, Value | Place):
        methods = [found for found in members.find(cx, given[0].entity.type, name) if found not in static]
        candidates.insert(0, (Overloads(name, [methods], given[0].entity), given[1:]))
    for functions, arguments in candidates:
        match = overloads.best(cx, functions, arguments, span)
        if match and not (numeric and match.cost):
            return calls.invoke(cx, functions, match, arguments, span)
    return None


def combine(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value:
    return members.loaded(cx, _combined(cx, symbol, left, right, span))


def _combined(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | Place:
    result = overloaded(cx, symbol, [left, right], span)
    if result:
        return result
    if left.type and right.type and types.scalar_of(left.type) and types.scalar_of(right.type):
        return _on_numbers(cx, symbol, left, right, span)
    for special in (_on_enums, _on_pointers, _on_optionals, _on_tuples, _by_method):
        result = special(cx, symbol, left, right, span)
        if result:
            return result
    help = "write a conversion as `T(-x)`" if isinstance(left.entity, Type) else None
    raise error(f"`{symbol}` does not apply to {describe(left.entity)} and {describe(right.entity)}", span, help)


def _is_narrow(type: Type | None) -> bool:
    return isinstance(type, Scalar) and type.is_integer and type.bits < 32


def _promoted(cx: Context, given: Argument) -> Value:
    return cx.builder.cast(conversions.unwrapped(cx, given, INT), INT)


def _on_numbers(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | Place:
    """The result of an operator on numbers. Narrow scalars compute as in C, as in the CUDA that slangc prints."""
    assert left.type and right.type
    common = conversions.join(left.type, right.type)
    if isinstance(common, Scalar) and symbol in ("<<", ">>") and not common.is_float:
        common = left.type
    if isinstance(common, Scalar) and _is_narrow(common):
        wide = numeric(cx, symbol, _promoted(cx, left), _promoted(cx, right), span)
        return wide if symbol in _COMPARISONS else Promoted(common, wide)
    if common is None or _is_narrow(types.scalar_of(common)):
        return numeric(cx, symbol, expressions.loaded(cx, left), expressions.loaded(cx, right), span)
    first, second = (conversions.unwrapped(cx, each, common) for each in (left, right))
    for value, given in ((first, left), (second, right)):
        signs.check_conversion(cx, value, common, given.span)
    result = numeric(cx, symbol, first, second, span)
    doubles = conversions.as_doubles(cx, [left, right]) if result.type is FLOAT else None
    if doubles:
        return Literal(result, members.loaded(cx, _on_numbers(cx, symbol, doubles[0], doubles[1], span)))
    return result


def numeric(cx: Context, symbol: str, left: Value, right: Value, span: Span) -> Value:
    builder, kind = cx.builder, ops.OPERATORS[symbol]
    common = conversions.join(left.type, right.type)
    if common is None:
        help = "`*` works element by element; use `mul` for a matrix product" if symbol == "*" else None
        shapes = {type(left.type), type(right.type)}
        raise error(
            f"`{symbol}` does not apply to `{left.type}` and `{right.type}`", span, help if Matrix in shapes else None
        )
    shifts = kind is ops.SHL or kind is ops.SHR
    scalar = types.scalar_of(left.type if shifts else common)
    assert scalar
    domain = kind.rule.domain if isinstance(kind.rule, rules.Uniform) else rules.INTEGERS
    if scalar is BOOL and scalar not in domain:
        scalar = INT
    if scalar not in domain or (shifts and types.scalar_of(right.type) in rules.FLOATS):
        raise error(f"`{symbol}` needs integers, not `{common}`", span)
    if scalar.is_integer and kind in (ops.DIV, ops.MOD) and right is zero(right.type) and not cx.unreachable:
        raise error("division by zero", span)
    if kind is ops.SHL and isinstance(right, Constant) and right.number >= scalar.bits:
        cx.warn(f"this shifts every bit out of a `{scalar}`", span, "convert it to a wider type first")

    # A tile absorbs a scalar's type, but only the result is rounded: the scalar may be beyond a `half`'s range.
    beyond = [each for each in (left, right) if conversions.absorbs(common, each.type) and not _fits(each, scalar)]
    wide = (
        reduce(types.promote, [FLOAT, *(types.scalar_of(each.type) or FLOAT for each in beyond)], scalar)
        if beyond
        else scalar
    )

    def on_scalars(first: Value, second: Value) -> Value:
        result = builder.value(kind, builder.cast(first, wide), builder.cast(second, UINT if shifts else wide))
        return result if symbol in _COMPARISONS else builder.cast(result, scalar)

    if isinstance(common, Scalar):
        return on_scalars(left, right)
    return builder.lift(on_scalars, *(shaped(cx, each, common) for each in (left, right)))


def _fits(value: Value, scalar: Scalar) -> bool:
    """Whether it is of that type, or a constant that neither overflows nor vanishes in it."""
    if not isinstance(value, Constant):
        return value.type is scalar
    return math.isclose(constant(scalar, value.number).number, value.number, rel_tol=0.01)


def shaped(cx: Context, value: Value, shape: Type) -> Value:
    """An operand in the common shape. A one-element vector beside a longer one acts as a scalar."""
    single = isinstance(value.type, Vector) and value.type.length == 1 and conversions.scalar_count(shape) > 1
    return cx.builder.extract(value, 0) if single else value


def _on_enums(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | None:
    enums = {each.type for each in (left, right) if is_enum(each.type)}
    if len(enums) != 1 or not all(is_enum(each.type) or isinstance(each.type, Scalar) for each in (left, right)):
        return None
    values = [expressions.loaded(cx, each) for each in (left, right)]
    first, second = (cx.builder.extract(each, 0) if is_enum(each.type) else each for each in values)
    result = numeric(cx, symbol, first, second, span)
    keeps_type = left.type is right.type and symbol in ("&", "|", "^")
    return cx.builder.make(values[0].type, [result]) if keeps_type else result


def _on_pointers(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | None:
    pointer = next((each.type for each in (left, right) if isinstance(each.type, Pointer)), None)
    if pointer is None:
        return None
    builder = cx.builder
    base, count = (right, left) if symbol == "+" and right.type is pointer else (left, right)
    if symbol in ("+", "-") and count.type in rules.INTEGERS:
        step = builder.cast(expressions.loaded(cx, count), INT64)
        return builder.value(
            ops.OFFSET, expressions.loaded(cx, base), step if symbol == "+" else builder.value(ops.NEG, step)
        )
    if symbol not in _COMPARISONS and symbol != "-":
        return None
    first, second = (
        builder.value(ops.BITCAST, conversions.convert(cx, each, pointer), attribute=UINT64) for each in (left, right)
    )
    result = builder.value(ops.OPERATORS[symbol], first, second)
    return builder.div(builder.cast(result, INT64), types.layout(pointer.pointee).size) if symbol == "-" else result


def _on_optionals(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | None:
    optional, other = (right, left) if isinstance(left.entity, Keyword) else (left, right)
    if (
        symbol not in ("==", "!=")
        or not isinstance(other.entity, Keyword)
        or not cx.is_instance(optional.type, "Optional")
    ):
        return None
    present = cx.builder.extract(expressions.loaded(cx, optional), 1)
    return present if symbol == "!=" else cx.builder.not_(present)


def _on_tuples(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | None:
    """A comparison of tuples, which the first members that differ decide."""
    if symbol not in _COMPARISONS or not isinstance(left.type, Tuple) or left.type is not right.type:
        return None
    result: Value = constant(BOOL, symbol in ("==", "<=", ">="))
    pairs = zip(*(cx.builder.members(expressions.loaded(cx, each)) for each in (left, right)), strict=True)
    for pair in reversed(list(pairs)):
        first, second = (argument(member, span) for member in pair)
        equal, decided = (
            expressions.as_condition(cx, argument(combine(cx, each, first, second, span), span))
            for each in ("==", symbol)
        )
        result = cx.builder.select(equal, result, decided)
    return result


def _by_method(cx: Context, symbol: str, left: Argument, right: Argument, span: Span) -> Value | None:
    if symbol in (">", ">="):
        left, right = right, left
    if (
        left.type not in cx.program.structs
        or symbol not in _METHODS
        or not members.find(cx, left.type, _METHODS[symbol])
    ):
        return None
    method = members.select(cx, expressions.loaded(cx, left), _METHODS[symbol], span)
    result = expressions.loaded(cx, expressions.held(cx, calls.apply(cx, method, [right], span), span))
    return cx.builder.not_(conversions.convert(cx, argument(result, span), BOOL)) if symbol == "!=" else result


def _type_test(cx: Context, node: tree.Binary, left: Argument) -> Value:
    """The result of `is` or `as`. Only a union's is not known once generics are instantiated."""
    source = left.type or expressions.as_type(cx, left.entity, left.span)
    target = expressions.type_of(cx, node.right)
    holds: Value = constant(BOOL, interfaces.is_a(cx, source, target))
    is_dynamic = isinstance(source, Existential) and holds is not TRUE
    if is_dynamic:
        if left.value is None:
            help = "test a value, or take just one parameter of that type"
            raise error(f"this type is `{source}`, whose values differ in type", left.span, help)
        holds = unions.holds(cx, left.value, target)
    if node.operator == "is":
        return holds
    if isinstance(target, Interface) and holds is TRUE:
        target = source
    optional = structs.library_struct(cx, "Optional", node.span, target)
    if is_dynamic:
        found = unions.narrowed(cx, expressions.loaded(cx, left), storable(cx, target, node.span))
        return cx.builder.make(optional, [found, holds])
    return conversions.convert(cx, left, optional) if holds is TRUE else zero(optional)


def unary(cx: Context, node: tree.Unary) -> Entity:
    builder, symbol = cx.builder, node.operator
    if symbol == "&":
        return matrix_layout.address_of(cx, expressions.evaluate(cx, node.operand), node.operand.span)
    if symbol == "no_diff":
        with cx.detaching():
            given = expressions.operand(cx, node.operand)
        return NO_VALUE if given.type is VOID else builder.value(ops.DETACH, expressions.loaded(cx, given))
    given = expressions.operand(cx, node.operand)
    cx.at(node.span)
    result = overloaded(cx, symbol, [given], node.span)
    if result:
        return result
    value = expressions.loaded(cx, given)
    if symbol in ("++", "--"):
        place = assignments.writable(cx, given.entity, given.span)
        stepped = combine(cx, symbol[0], given, argument(constant(INT, 1), node.span), node.span)
        stepped = conversions.convert(cx, argument(stepped, node.span), place.type)
        place.store(builder, stepped)
        return value if node.postfix else stepped
    if symbol == "*" and isinstance(value.type, Pointer):
        return matrix_layout.dereference(cx, value)
    if symbol == "!":
        return builder.lift(builder.not_, conditionals.truth(cx, given))
    if symbol == "~" and is_enum(value.type):
        tag = builder.extract(value, 0)
        return builder.make(value.type, [builder.value(ops.NOT if tag.type is BOOL else ops.INVERT, tag)])
    if symbol == "-" and value.type in cx.program.structs and members.find(cx, value.type, "neg"):
        return calls.apply(cx, members.select(cx, value, "neg", node.span), [], node.span)
    scalar = types.scalar_of(value.type)
    if scalar is None or symbol == "*" or (symbol == "~" and scalar.is_float):
        raise error(f"`{symbol}` does not apply to `{value.type}`", node.span)
    if symbol == "-" and isinstance(node.operand, tree.Literal) and value is constant(INT64, 1 << 31):
        return constant(INT, -(1 << 31))
    kind = ops.NEG if symbol == "-" else ops.INVERT
    if isinstance(given.entity, Literal) and symbol == "-":
        return Literal(builder.value(kind, value), builder.value(kind, given.entity.wide))
    if isinstance(given.entity, Literal):
        return given.entity
    if _is_narrow(value.type):
        wide = _promoted(cx, given)
        return Promoted(scalar, wide if symbol == "+" else builder.value(kind, wide))
    value = conversions.convert(cx, given, types.with_scalar(value.type, INT if scalar is BOOL else scalar))
    if symbol == "+":
        return value
    return builder.lift(partial(builder.value, kind), value)
