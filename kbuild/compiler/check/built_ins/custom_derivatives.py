"""Hand-written derivatives and primal substitutes: finding them, and calling them by the IR's convention."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.compiler.check.built_ins import derivatives, differentials
from kbuild.compiler.check.context import Context, Program
from kbuild.compiler.check.declarations import functions
from kbuild.compiler.check.entities import (
    Address,
    Argument,
    Overloads,
    describe,
)
from kbuild.compiler.check.expressions import calls, expressions, members, overloads
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, FunctionKind, Region, Value, zero
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, Span, error

_CUSTOM: dict[Direction, str] = {"fwd": "forwardderivative", "bwd": "backwardderivative"}
_SUBSTITUTE = "primalsubstitute"
ATTRIBUTES = frozenset([*_CUSTOM.values(), _SUBSTITUTE])  # by which a primal names them
NAMING_THEIR_PRIMAL = frozenset(f"{name}of" for name in ATTRIBUTES)


def register(cx: Context, symbol: Symbol) -> None:
    """Notes a function with a `...Of` attribute under each function that it may belong to."""
    for name in sorted(symbol.declaration.prefix.attributes.keys() & NAMING_THEIR_PRIMAL):
        attribute = symbol.declaration.prefix.attributes[name]
        for level in _named_by(cx, attribute, generic_arguments=False).levels:
            for primal in level:
                cx.program.named_primals.setdefault(primal.declaration, {}).setdefault(name[:-2], []).append(symbol)
        cx.program.unclaimed[symbol] = attribute.span


def register_member(program: Program, symbol: Symbol, containers: list[tree.Container], name: str) -> None:
    """Like `register`, for a member whose `...Of` attribute names another member of its type."""
    attribute = symbol.declaration.prefix.attributes[name]
    named = [each.name for each in attribute.arguments if isinstance(each, tree.Name | tree.Member)]
    primals = [member for container in containers for member in container.members if member.name in named]
    for primal in primals:
        program.named_primals.setdefault(primal, {}).setdefault(name[:-2], []).append(symbol)
    if not primals:
        message = f"on a member, `{attribute.span.text}` must name a function of the same type"
        program.report(Diagnostic(message, attribute.span))


def _named_by(cx: Context, attribute: tree.Attribute, generic_arguments: bool = True) -> Overloads:
    if len(attribute.arguments) != 1:
        raise error(f"`{attribute.span.text}` takes the name of one function", attribute.span)
    (node,) = attribute.arguments
    entity = expressions.evaluate(cx, node.base if isinstance(node, tree.Generic) and not generic_arguments else node)
    if not isinstance(entity, Overloads):
        raise error(f"expected a function, found {describe(entity)}", node.span)
    return entity


def attach(cx: Context, signature: functions.Signature, function: Function) -> None:
    assert function.calculus
    for direction, attribute in _CUSTOM.items():
        if function.kind is FunctionKind.KERNEL:  # its derivatives have its own parameters, and may be kernels too
            alike = _alike(cx, signature, attribute)
            if alike:
                function.calculus.custom[direction] = alike
            continue
        adapter = calculus.blank_derivative(function, direction)
        adapter.derived_from = None
        inner = Context(cx.program, signature.scope, Builder(adapter), cx.origin)
        if _adapt(inner, signature, function, direction, attribute):
            function.calculus.custom[direction] = adapter
            cx.program.functions.append(adapter)
    function.calculus.substitute = _alike(cx, signature, _SUBSTITUTE)


def _alike(cx: Context, signature: functions.Signature, attribute: str) -> Function | None:
    """The function that this attribute pairs it with, which must have the same signature."""
    placeholders = [
        Value(each.type) if each.mode == "in" else Address(Value(types.pointer(each.type)))
        for each in signature.parameters
    ]
    arguments = [Argument(each, signature.declaration.span) for each in placeholders]
    for callee, span, required in _candidates(cx, signature, attribute):
        match = _best(cx, signature, callee, arguments, span, required)
        if match and match.signature.outline == signature.outline:
            return functions.instantiate(cx, match.signature, span)
        if required or (match and not match.cost):
            raise error(f"`{callee.name}` must have the signature of `{signature.declaration.name}`", span)
    return None


def _candidates(cx: Context, signature: functions.Signature, attribute: str) -> Iterator[tuple[Overloads, Span, bool]]:
    """The functions that an attribute may pair with this one, each with whether it must fit.

    One that the primal names must; one that names the primal may be meant for another of its overloads.
    """
    stated = signature.declaration.prefix.attributes.get(attribute)
    if stated:
        yield _named_by(cx.within(signature.scope), stated), stated.arguments[0].span, True
    for symbol in cx.program.named_primals.get(signature.declaration, {}).get(attribute, ()):
        scope = signature.symbol.scope
        beside = members.find(cx, scope.owner, symbol.declaration.name) if scope.owner else scope.symbols
        own = [each for each in beside if each.declaration is symbol.declaration]
        yield Overloads(symbol.declaration.name, [own or [symbol]]), symbol.declaration.span, False


def _best(
    cx: Context, primal: functions.Signature, callee: Overloads, arguments: list[Argument], span: Span, required: bool
) -> overloads.Match | None:
    match = overloads.best(cx, callee, arguments, span)
    if match is None and primal.generic_arguments:
        match = overloads.best(cx, callee._replace(generic_arguments=primal.generic_arguments), arguments, span)
    if match and not required and match.cost >= overloads.CLOSE_FIT:
        return None
    if match:
        cx.program.unclaimed.pop(match.signature.symbol, None)
    return match


def _adapt(cx: Context, signature: functions.Signature, primal: Function, direction: Direction, attribute: str) -> bool:
    """Fills in a function that calls the user's derivative, if there is one."""
    this_is_active = signature.this_mode is not None and calculus.inputs(primal)[0].active
    for callee, span, required in _candidates(cx, signature, attribute):
        is_method = any(functions.this_mode(symbol) for level in callee.levels for symbol in level)
        if is_method and this_is_active:
            help = "make the derivative `static`, with a pair for the object first; or mark the method `[NoDiffThis]`"
            raise error(f"`{callee.name}` gives no derivative for the object, which is differentiable", span, help)
        wanted = derivatives.derived_signature(cx, signature, direction, is_method, span)
        with cx.builder.inside(Region()) as body:
            cx.builder.span = span
            called = _call_hand_written(cx, wanted, primal, callee, span, required)
        if called:
            cx.builder.splice(body)
            return True
        if required:
            spelled = ", ".join(
                each.type.name if each.mode == "in" else f"{each.mode} {each.type.name}" for each in wanted.parameters
            )
            help = f"it must be `{wanted.result} {callee.name}({spelled})`"
            raise error(f"`{callee.name}` does not fit as a derivative of `{signature.declaration.name}`", span, help)
    return False


def _call_hand_written(
    cx: Context, wanted: functions.Signature, primal: Function, callee: Overloads, span: Span, required: bool
) -> bool:
    assert wanted.derived
    builder, (signature, direction) = cx.builder, wanted.derived
    inputs, outputs = calculus.inputs(primal), calculus.outputs(primal)
    seeded = calculus.active(inputs if direction == "fwd" else outputs)
    values = dict(zip([port.parameter for port in inputs], builder.function.parameters, strict=False))
    seeds = dict(zip([port.parameter for port in seeded], builder.function.parameters[len(inputs) :], strict=True))
    ports = {port.parameter: port for port in (*inputs, *outputs)}
    order = [index for index in (*range(len(primal.parameters)), None) if index in ports]
    order = [
        index for index in order if (index is not None if direction == "fwd" else index in values or index in seeds)
    ]
    passed: dict[int | None, Value | Address] = {}
    for index, parameter in zip(order, wanted.with_this(), strict=True):
        port = ports[index]
        value = values.get(index) or zero(port.type)
        if port.active:
            derivative = differentials.from_tangent(
                cx, seeds.get(index) or calculus.no_derivative(port.type), port.type, span
            )
            value = (
                builder.make(parameter.type, [value, derivative])
                if direction == "fwd" or index in values
                else derivative
            )
        is_copy = parameter.mode == "in" and not types.has_role(value.type, types.Role.RANDOM)
        passed[index] = value if is_copy else Address(builder.variable(value.type, port.name, value))
    operands = list(passed.values())
    callee = callee._replace(this=operands.pop(0) if wanted.this_mode else None)
    arguments = [expressions.held(cx, each, span) for each in operands]
    match = _best(cx, signature, callee, arguments, span, required)
    if match is None or match.signature.result is not wanted.result:
        return False
    passed[None] = calls.invoke(cx, callee, match, arguments, span)
    without_this = order if wanted.this_mode is None else order[1:]
    declared = dict(zip(without_this, match.signature.parameters, strict=False))
    finals = {index: expressions.held(cx, each, span).value for index, each in passed.items()}
    primals, tangents = [], []
    for port in outputs if direction == "fwd" else calculus.active(inputs):
        final = finals[port.parameter]
        assert final
        primals.append(builder.extract(final, 0) if port.active else final)
        if port.active and port.parameter in declared and declared[port.parameter].mode == "in":
            raise error(f"`{declared[port.parameter].declaration.name}` must be `inout`, to give its derivative", span)
        if port.active:
            tangents.append(differentials.to_tangent(cx, builder.extract(final, 1), port.type, span))
    builder.op(ops.RETURN, *calculus.pack(builder, primals + tangents if direction == "fwd" else tangents))
    return True
