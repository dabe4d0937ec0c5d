"""`fwd_diff` and `bwd_diff`, which convert between Slang's pairs and the IR's calling convention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import get_args

from kbuild.compiler.check.built_ins import custom_derivatives, differentials
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import functions, interfaces, structs
from kbuild.compiler.check.entities import (
    Argument,
    Closure,
    Entity,
    Interface,
    Invocation,
    Overloads,
    Place,
    describe,
)
from kbuild.compiler.check.expressions import closures
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Calculus, Direction, Function, FunctionKind, Region, Value
from kbuild.compiler.ir.types import VOID, Derivative, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Note, Span, error

_AUTOMATIC = frozenset(["differentiable", "forwarddifferentiable", "backwarddifferentiable"])
_RECOMPUTE = {"preferrecompute": True, "prefercheckpoint": False}


def _derive(direction: Direction, cx: Context, call: Invocation) -> Overloads:
    (given,) = call.exactly(1)
    callee = closures.called(cx, given.entity) if isinstance(given.entity, Value | Place) else given.entity
    if not isinstance(callee, Overloads) or callee.built_in:
        raise error(f"`{call.name}` takes a function, not {describe(given.entity)}", given.span)
    if not callee.derivation:
        wholes = [whole for level in callee.levels for each in level if (whole := cx.program.library.whole(each))]
        callee = callee._replace(levels=[*callee.levels, wholes]) if wholes else callee
    return callee._replace(derivation=(*callee.derivation, direction))


INTRINSICS: dict[str, Callable[[Context, Invocation], Entity]] = {
    f"{prefix}{direction}_diff": partial(_derive, direction)
    for direction in get_args(Direction)
    for prefix in ("", "__")
}


def _fate(cx: Context, type: Type, modifiers: set[str]) -> Derivative:
    if "no_diff" in modifiers:
        return Derivative.DROPPED
    return Derivative.CARRIED if type is not VOID and differentials.is_differentiable(cx, type) else Derivative.LOST


def calculus_for(cx: Context, signature: functions.Signature) -> Calculus:
    prefix, parameters = signature.declaration.prefix, signature.with_this()
    is_kernel = functions.kind_of(signature.declaration) is FunctionKind.KERNEL
    is_lambda = isinstance(signature.symbol.scope.owner, Closure)
    library_one_liner = signature.symbol.scope.module.is_library and functions.is_one_line(signature.declaration)
    return Calculus(
        tuple("in" if each.mode == "in" else "out" if each.mode == "out" else "inout" for each in parameters),
        tuple(
            Derivative.DROPPED if is_kernel else _fate(cx, each.type, each.declaration.prefix.modifiers)
            for each in parameters
        ),
        _fate(cx, signature.returned, set() if signature.derived else prefix.modifiers),
        automatic=bool(signature.derived or library_one_liner or is_lambda or prefix.attributes.keys() & _AUTOMATIC),
        generated=signature.derived is not None or is_lambda,
        constant=not signature.derived and "treatasdifferentiable" in prefix.attributes,
        recompute=next((wish for name, wish in _RECOMPUTE.items() if name in prefix.attributes), None),
    )


def is_differentiable(cx: Context, declaration: tree.Declaration) -> bool:
    marks = _AUTOMATIC | custom_derivatives.ATTRIBUTES | {"treatasdifferentiable"}
    return bool(declaration.prefix.attributes.keys() & marks) or declaration in cx.program.named_primals


def _pair(cx: Context, type: Type, span: Span) -> Type:
    return structs.library_struct(cx, "DifferentialPair", span, type)


def unpaired(cx: Context, type: Type, depth: int) -> Type:
    """The primal's type, for inferring generic arguments."""
    while depth and cx.is_instance(type, "DifferentialPair"):
        type, depth = types.member_type(type, 0), depth - 1
    return type


def derived_signature(
    cx: Context, primal: functions.Signature, direction: Direction, as_method: bool, span: Span
) -> functions.Signature:
    """Slang's signature for the derivative. `as_method` keeps `this` an object, which then gets no derivative."""
    declaration = primal.declaration
    needs_no_mark = primal.symbol.scope.module.is_library or isinstance(primal.symbol.scope.owner, Closure)
    if not (primal.derived or needs_no_mark or is_differentiable(cx, declaration)):
        note = Note("it is declared here", declaration.span)
        raise error(f"`{declaration.name}` is not differentiable", span, "mark it `[Differentiable]`", note)
    as_method &= primal.this_mode is not None
    described = calculus_for(cx, primal)
    parameters = []
    fates = list(zip(primal.with_this(), described.parameters, strict=True))
    for parameter, fate in fates[1:] if as_method else fates:
        if fate is not Derivative.CARRIED:
            if direction == "fwd" or parameter.mode != "out":
                parameters.append(parameter if direction == "fwd" else parameter._replace(mode="in"))
        elif direction == "bwd" and parameter.mode == "out":
            parameters.append(parameter._replace(type=differentials.differential(cx, parameter.type, span), mode="in"))
        else:
            mode = parameter.mode if direction == "fwd" else "inout"
            parameters.append(parameter._replace(type=_pair(cx, parameter.type, span), mode=mode))
    result = primal.result if direction == "fwd" else VOID
    if described.result is Derivative.CARRIED and direction == "fwd":
        result = _pair(cx, primal.result, span)
    elif described.result is Derivative.CARRIED:
        seed = tree.Variable(declaration.span, "d_result", tree.Prefix(), None, None)
        parameters.append(functions.Parameter(seed, differentials.differential(cx, primal.result, span), "in"))
    this_mode = (primal.this_mode if direction == "fwd" else "in") if as_method else None
    return primal._replace(
        this_mode=this_mode, parameters=tuple(parameters), result=result, derived=(primal, direction)
    )


def without_derivative(parameter: functions.Parameter) -> functions.Parameter:
    prefix = parameter.declaration.prefix
    marked = replace(parameter.declaration, prefix=replace(prefix, modifiers=prefix.modifiers | {"no_diff"}))
    return parameter._replace(declaration=marked)


def _as_called(cx: Context, primal: functions.Signature, arguments: list[Argument]) -> functions.Signature:
    """Slang pairs a parameter by what is declared of its type, so one of a generic type may come with no pair."""
    generic_names = {each.name for each in primal.declaration.prefix.generics}
    parameters = []
    for parameter, given in zip_longest(primal.parameters, arguments[: len(primal.parameters)]):
        written = tree.walk(parameter.declaration.type) if parameter.declaration.type else ()
        is_generic = any(isinstance(each, tree.Name) and each.name in generic_names for each in written)
        is_open = is_generic or isinstance(parameter.type, Interface)
        is_bare = given and given.type and interfaces.is_a(cx, given.type, parameter.type) and parameter.mode != "out"
        if (
            is_open
            and is_bare
            and not primal.symbol.scope.module.is_library
            and not cx.is_instance(given.type, "DifferentialPair")
        ):
            parameter = without_derivative(parameter)
        elif isinstance(parameter.type, Interface) and differentials.is_differentiable(cx, parameter.type):
            parameter = parameter._replace(type=cx.union_of(parameter.type))
        parameters.append(parameter)
    return primal._replace(parameters=tuple(parameters))


def call_signature(
    cx: Context, primal: functions.Signature, callee: Overloads, arguments: list[Argument], span: Span
) -> functions.Signature:
    """A derivative's signature for one call. A method's takes its object first, or else is called on it."""
    for as_method in (False, True):
        signature = _as_called(cx, primal, arguments if as_method or not primal.this_mode else arguments[1:])
        for direction in callee.derivation:
            signature = derived_signature(cx, signature, direction, as_method, span)
        if len(signature.parameters) == len(arguments) or callee.this is None:
            break
    return signature


def define_derived(cx: Context, signature: functions.Signature, span: Span) -> None:
    """The body of `fwd_diff(f)` or `bwd_diff(f)`."""
    assert signature.derived
    base, direction = signature.derived
    builder, primal = cx.builder, functions.instantiate(cx, base, span)
    described = calculus.calculus_of(primal)
    given = iter(builder.function.parameters)
    held: dict[int | None, Value] = {}  # this function's parameter for each of the primal's
    for index, (mode, fate) in enumerate(zip(described.modes, described.parameters, strict=True)):
        if direction == "fwd" or mode != "out" or fate is Derivative.CARRIED:
            held[index] = next(given)
    seed = next(given, None)
    if seed:
        held[None] = seed

    def paired(port: calculus.Port) -> bool:
        return port.active and not (port.parameter == 0 and signature.this_mode)

    def read(port: calculus.Port) -> Value:
        value = held[port.parameter]
        return builder.load(value) if isinstance(value.type, types.Pointer) and value.type is not port.type else value

    def derivative(port: calculus.Port) -> Value:
        if not paired(port):
            return calculus.no_derivative(port.type)
        bare = port.parameter is None or described.modes[port.parameter] == "out"
        return differentials.to_tangent(cx, read(port) if bare else builder.extract(read(port), 1), port.type, span)

    def pair(port: calculus.Port, value: Value, tangent: Value) -> Value:
        derivative = differentials.from_tangent(cx, differentials.with_tags(cx, tangent, value), port.type, span)
        return builder.make(_pair(cx, port.type, span), [value, derivative])

    inputs, outputs = calculus.inputs(primal), calculus.outputs(primal)
    values = [builder.extract(read(port), 0) if paired(port) else read(port) for port in inputs]
    seeds = [derivative(port) for port in calculus.active(inputs if direction == "fwd" else outputs)]
    results = calculus.call_derivative(builder, primal, direction, values + seeds)
    ports, primals = (outputs, results) if direction == "fwd" else (inputs, values)
    derivatives = iter(results[len(outputs) :] if direction == "fwd" else results)
    returned = []
    for port, value in zip(ports, primals, strict=False):
        tangent = next(derivatives) if port.active else None
        value = pair(port, value, tangent) if tangent and paired(port) else value
        if port.parameter is None:
            returned.append(value)
        elif direction == "fwd" or paired(port):
            builder.store(held[port.parameter], value)
    builder.op(ops.RETURN, *returned)


def detached(cx: Context, function: Function) -> Function:
    """What `no_diff f(...)` calls: the same function, whose derivative is zero."""
    if function not in cx.program.detached:
        described = calculus.calculus_of(function)
        alias = Function(
            function.name, Region(*(Value(each.type, each.name) for each in function.parameters)), function.result
        )
        alias.span, alias.inline = function.span, True
        alias.calculus = Calculus(described.modes, described.parameters, described.result, constant=True)
        builder = Builder(alias)
        builder.op(ops.RETURN, *builder.call(function, *alias.parameters))
        cx.program.detached[function] = alias
    return cx.program.detached[function]
