"""Calls: of functions, methods, constructors and intrinsics."""

from __future__ import annotations

from contextlib import ExitStack

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import derivatives, tensors
from kbuild.compiler.check.built_ins.matrix_layout import is_to_variable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import functions
from kbuild.compiler.check.dispatch import methods
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Address,
    Argument,
    Computed,
    Entity,
    Existential,
    Interface,
    Intrinsic,
    Invocation,
    Literal,
    Overloads,
    Place,
    Template,
    Unknown,
    Unsized,
    argument,
    describe,
)
from kbuild.compiler.check.expressions import (
    assignments,
    closures,
    construction,
    conversions,
    expressions,
    members,
    overloads,
    signs,
)
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, FunctionKind, Region, Value
from kbuild.compiler.ir.types import DOUBLE, FLOAT, INT, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error


def call(cx: Context, node: tree.Call) -> Entity:
    with expressions.or_else_checking(cx, node.arguments):
        if isinstance(node.callee, tree.Name):
            callee = names.lookup(cx, node.callee.name, node.callee.span, skips_values=True)
        else:
            callee = expressions.evaluate(cx, node.callee)
    if cx.checking_generic:
        cx.program.opaque_arguments[node] = [index for index, each in enumerate(node.arguments) if _is_opaque(cx, each)]
    takes_pack = isinstance(callee, Intrinsic) and callee.name == "countof"
    arguments = expressions.operands(cx, node.arguments, spreads=not takes_pack)
    cx.at(node.span)
    opaque = cx.program.opaque_arguments.get(node)
    if isinstance(callee, Overloads) and opaque:
        callee = _for_opaque(callee, opaque)
    return apply(cx, callee, arguments, node.span)


def _is_opaque(cx: Context, node: tree.Expression) -> bool:
    """Whether it names a variable whose type is a generic parameter."""
    entry = cx.scope.nearest(node.name) if isinstance(node, tree.Name) else None
    return isinstance(entry, Unknown) and entry.bounds is not None


def _for_opaque(callee: Overloads, opaque: list[int]) -> Overloads:
    """The overloads that Slang would choose from knowing only `T`: `g<U>(U)` beats `g(float)` even if T is float."""

    def takes_any(symbol: Symbol) -> bool:
        declaration = symbol.declaration
        assert isinstance(declaration, tree.Function)
        generic_names = [each.name for each in declaration.prefix.generics]
        written = [each.type for index, each in enumerate(declaration.parameters) if index in opaque]
        return len(written) == len(opaque) and all(
            isinstance(each, tree.Name) and each.name in generic_names for each in written
        )

    levels = [[symbol for symbol in level if takes_any(symbol)] for level in callee.levels]
    return callee._replace(levels=levels) if any(levels) else callee


def apply(cx: Context, callee: Entity, arguments: list[Argument], span: Span) -> Entity:
    if isinstance(callee, Overloads):
        choose = overloads.best if callee.built_in else overloads.resolve
        match = choose(cx, callee, arguments, span)
        if match and callee.built_in and match.cost >= overloads.CLOSE_FIT:
            fallback = callee.built_in
            match = None if cx.succeeds(lambda: apply(cx, fallback, arguments, span)) else match
        if match:
            return _with_digits(cx, invoke(cx, callee, match, arguments, span), callee, match, arguments, span)
        assert callee.built_in
        callee = callee.built_in._replace(generic_arguments=callee.generic_arguments)
    if isinstance(callee, Intrinsic):
        return callee.apply(cx, Invocation(callee.name, arguments, span, callee.generic_arguments))
    if isinstance(callee, Type):
        return construction.construct(cx, callee, arguments, span)
    if isinstance(callee, Template):
        return construction.construct_inferred(cx, callee, Invocation(callee.name, arguments, span))
    if isinstance(callee, Value | Place) and (function := closures.called(cx, callee)):
        return apply(cx, function, arguments, span)
    raise error(f"{describe(callee)} cannot be called", span)


def _with_digits(
    cx: Context, result: Value, callee: Overloads, match: overloads.Match, arguments: list[Argument], span: Span
) -> Value | Literal:
    """The result, which is a literal if the standard library works it out from literals, as in `sqrt(2.0)`."""
    if result.type is not FLOAT or not functions.is_inlined(cx, match.signature):
        return result
    doubles = conversions.as_doubles(cx, arguments)
    if isinstance(result, Constant) and all(_is_whole_number(each.entity) for each in arguments):  # as in `log(2)`
        doubles = [argument(conversions.convert(cx, each, DOUBLE), each.span) for each in arguments]
    if not doubles:
        return result
    with cx.builder.inside(Region()) as again:
        wide = apply(cx, callee, doubles, span)
    is_pure = all(op.kind.is_pure or op.kind in (ops.IF, ops.YIELD) for op in again.walk())
    if not (is_pure and isinstance(wide, Value) and wide.type is DOUBLE):
        return result
    cx.builder.splice(again)
    return Literal(result, wide)


def _is_whole_number(entity: Entity) -> bool:
    return isinstance(entity, Constant) and entity.type is INT


def invoke(cx: Context, callee: Overloads, match: overloads.Match, arguments: list[Argument], span: Span) -> Value:
    signature = match.signature
    if match.lifted:
        scalar_match = match._replace(lifted=False)
        operands = [
            conversions.convert(cx, each, parameter.type)
            if isinstance(each.entity, Literal)
            else expressions.loaded(cx, each)
            for each, parameter in zip(arguments, signature.parameters, strict=False)
        ]
        return cx.builder.lift(
            lambda *scalars: invoke(cx, callee, scalar_match, [argument(each, span) for each in scalars], span),
            *operands,
        )
    if functions.kind_of(signature.declaration) is FunctionKind.KERNEL:
        raise error(f"the kernel `{callee.name}` cannot be called", span, "launch it with `__dispatch_kernel`")
    is_library_add = callee.name == "InterlockedAdd" and functions.is_inlined(cx, signature)
    if is_library_add and tensors.is_differentiable_element(arguments[0].entity):
        tensors.scatter_add(cx, arguments[0].entity, *arguments[1:])
        return NO_VALUE
    if functions.is_inlined(cx, signature):
        signs.check_lower_bound(cx, callee.name, arguments, signature.result, span)
    signature = specialised(cx, signature, arguments)
    with ExitStack() as copies_back:
        passed = pass_arguments(cx, signature, callee.this, arguments, span, copies_back)
        if functions.is_inlined(cx, signature):
            return functions.inline(cx, signature, passed)
        if cx.unreachable:
            return Value(signature.returned)  # so that a generic may stop its own recursion
        function = functions.instantiate(cx, signature, span)
        results = cx.builder.call(derivatives.detached(cx, function) if cx.detached else function, *passed)
        return results[0] if results else NO_VALUE


def specialised(cx: Context, signature: functions.Signature, arguments: list[Argument]) -> functions.Signature:
    """The signature, with some parameters' types taken from their arguments.

    A parameter of an interface's type, or an array of no stated length, takes the type of its argument.
    So does a pointer that is given the address of a variable. One that the function assigns to is a union instead.
    """
    pairs = zip(signature.parameters, arguments, strict=False)
    actual = {
        each.declaration: given.type
        for each, given in pairs
        if isinstance(each.type, Interface | Unsized) or is_to_variable(given.type, each.type)
    }
    for each in signature.parameters:
        if isinstance(each.type, Interface) and _needs_union(cx, signature, each, each.declaration in actual):
            actual[each.declaration] = cx.union_of(each.type)
    return _with_types(signature, actual) if actual else signature


def _needs_union(cx: Context, signature: functions.Signature, parameter: functions.Parameter, is_given: bool) -> bool:
    body = signature.declaration.body
    is_copy = parameter.mode == "in" and body is not None
    return not is_given or (is_copy and methods.is_rebound(cx, parameter.declaration.name, body))


def _with_types(signature: functions.Signature, actual: dict[tree.Variable, Type | None]) -> functions.Signature:
    parameters = tuple(each._replace(type=actual.get(each.declaration) or each.type) for each in signature.parameters)
    if signature.derived is None:
        return signature._replace(parameters=parameters)
    primal = _with_types(signature.derived[0], actual)
    # The derivative takes no pair for such a parameter, even if the argument's own type is differentiable.
    unpaired = tuple(
        derivatives.without_derivative(each) if each.declaration in actual else each for each in primal.parameters
    )
    return signature._replace(
        parameters=parameters, derived=(primal._replace(parameters=unpaired), signature.derived[1])
    )


def pass_arguments(
    cx: Context,
    signature: functions.Signature,
    this: Value | Place | None,
    arguments: list[Argument],
    span: Span,
    copies_back: ExitStack,
) -> list[Value]:
    """A call's operands: `this`, the arguments and the defaults, with pointers for those that may be written."""
    passed = [pass_this(cx, signature, this, span, copies_back)] if signature.this_mode else []
    for index, parameter in enumerate(signature.parameters):
        given = arguments[index] if index < len(arguments) else default_argument(cx, signature, parameter)
        if parameter.mode == "in":
            passed.append(conversions.convert(cx, given, parameter.type))
        else:
            place = writable(cx, given, parameter)
            # A derivative copies arguments in and out, so it is only that of a call which does the same.
            copies = cx.differentiable and parameter.mode != "ref" and _may_be_among(place, passed)
            addressed = Place.addressed if copies else type(place).addressed
            passed.append(copies_back.enter_context(addressed(place, cx.builder, parameter.mode != "out")))
    return passed


def _may_be_among(place: Place, passed: list[Value]) -> bool:
    """Whether it may overlap a part of a variable that was passed by its address."""
    if not isinstance(place, Address):
        return False
    base, *indices = _route(place.pointer)
    is_variable = base.op is None or base.op.kind is ops.VARIABLE
    return is_variable and any(
        other[0] is base and not any(map(_are_distinct, indices, other[1:])) for other in map(_route, passed)
    )


def _route(pointer: Value) -> list[Value]:
    """The address that it is a part of, and the indices from there."""
    maker = pointer.op
    return [*_route(maker.operands[0]), maker.operands[1]] if maker and maker.kind is ops.MEMBER else [pointer]


def _are_distinct(first: Value, second: Value) -> bool:
    return isinstance(first, Constant) and isinstance(second, Constant) and first.number != second.number


def default_argument(cx: Context, signature: functions.Signature, parameter: functions.Parameter) -> Argument:
    assert parameter.declaration.initial
    span = cx.builder.span
    with cx.program.expanding(signature.scope, parameter.declaration):
        given = expressions.operand(cx.within(signature.scope), parameter.declaration.initial)
    cx.builder.span = span
    return given


def pass_this(
    cx: Context, signature: functions.Signature, this: Value | Place | None, span: Span, copies_back: ExitStack
) -> Value:
    name, scope = tree.written_name(signature.declaration.name), signature.symbol.scope
    this = this and members.upcast(cx, this, scope.owner)
    if this is None and isinstance(scope.owner, Existential):
        help = "call it on a value, or from a generic function that has one parameter of that type"
        raise error(f"`{name}` depends on which type a value of `{scope.owner}` holds", span, help)
    if this is None or this.type is not scope.owner:
        advice = None if scope.module.is_library else "or make it `static`"
        raise error(f"`{name}` is a method, so it needs an object", span, advice)
    if signature.this_mode == "in":
        return members.loaded(cx, this)
    if isinstance(this, Value) or this.read_only:
        raise assignments.unchangeable(cx, this, span, f"`{name}` changes its object, and ")
    return copies_back.enter_context(this.addressed(cx.builder))


def writable(cx: Context, given: Argument, parameter: functions.Parameter) -> Place:
    """The argument, as a place of the parameter's type."""
    place = members.upcast(cx, assignments.writable(cx, given.entity, given.span), parameter.type)
    if parameter.mode == "ref" and tensors.is_differentiable_element(place):
        help = "only `InterlockedAdd` has a derivative; for other atomic operations, use a `TensorView`"
        raise error("an element of a `DiffTensorView` has no address", given.span, help)
    if parameter.mode == "ref" and not isinstance(place, Address):
        raise error("this has no address", given.span, "use a `groupshared` variable or an element of a `TensorView`")
    assert isinstance(place, Place)
    if place.type is parameter.type:
        return Address(place.pointer) if parameter.mode == "ref" and isinstance(place, Address) else place
    return Computed(
        parameter.type,
        lambda: conversions.convert(cx, given, parameter.type),
        lambda value: place.store(cx.builder, conversions.convert(cx, argument(value, given.span), place.type)),
    )
