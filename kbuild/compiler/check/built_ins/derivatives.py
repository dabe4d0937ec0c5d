"""`fwd_diff`, `bwd_diff` and hand-written derivatives: between Slang's pairs and the IR's calling convention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from kbuild.compiler.check.built_ins import differentials
from kbuild.compiler.check.context import Context, Program
from kbuild.compiler.check.declarations import functions, interfaces, structs
from kbuild.compiler.check.entities import (
    Address,
    Argument,
    Closure,
    Entity,
    Interface,
    Invocation,
    Overloads,
    Place,
    describe,
)
from kbuild.compiler.check.expressions import calls, closures, expressions, members, overloads
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Calculus, Direction, Function, FunctionKind, Region, Value, zero
from kbuild.compiler.ir.types import VOID, Derivative, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, Note, Span, error

_CUSTOM: dict[Direction, str] = {"fwd": "forwardderivative", "bwd": "backwardderivative"}
_SUBSTITUTE = "primalsubstitute"
_AUTOMATIC = frozenset(["differentiable", "forwarddifferentiable", "backwarddifferentiable"])
_RECOMPUTE = {"preferrecompute": True, "prefercheckpoint": False}
NAMING_THEIR_PRIMAL = frozenset(f"{name}of" for name in (*_CUSTOM.values(), _SUBSTITUTE))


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
    f"{prefix}{direction}_diff": partial(_derive, direction) for direction in _CUSTOM for prefix in ("", "__")
}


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
    marks = _AUTOMATIC | {*_CUSTOM.values(), _SUBSTITUTE, "treatasdifferentiable"}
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


def attach_hand_written(cx: Context, signature: functions.Signature, function: Function) -> None:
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
        if match and _outline(match.signature) == _outline(signature):
            return functions.instantiate(cx, match.signature, span)
        if required or (match and not match.cost):
            raise error(f"`{callee.name}` must have the signature of `{signature.declaration.name}`", span)
    return None


def _outline(signature: functions.Signature) -> tuple[object, ...]:
    return signature.result, *((each.type, each.mode) for each in signature.with_this())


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
    match = overloads.best(cx, callee, arguments, span, required=False)
    if match is None and primal.generic_arguments:
        match = overloads.best(cx, callee._replace(generic_arguments=primal.generic_arguments), arguments, span, False)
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
        wanted = derived_signature(cx, signature, direction, is_method, span)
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
    primals, derivatives = [], []
    for port in outputs if direction == "fwd" else calculus.active(inputs):
        final = finals[port.parameter]
        assert final
        primals.append(builder.extract(final, 0) if port.active else final)
        if port.active and port.parameter in declared and declared[port.parameter].mode == "in":
            raise error(f"`{declared[port.parameter].declaration.name}` must be `inout`, to give its derivative", span)
        if port.active:
            derivatives.append(differentials.to_tangent(cx, builder.extract(final, 1), port.type, span))
    builder.op(ops.RETURN, *calculus.pack(builder, primals + derivatives if direction == "fwd" else derivatives))
    return True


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
