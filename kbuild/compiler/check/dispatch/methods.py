"""Calls that are dispatched at run time: a union's methods, and generic functions that are given a union."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from kbuild.compiler.check.built_ins import bit_casts
from kbuild.compiler.check.built_ins.built_in_types import storable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import functions, interfaces, structs
from kbuild.compiler.check.dispatch import branches, unions
from kbuild.compiler.check.entities import (
    Address,
    Argument,
    Computed,
    Entity,
    Existential,
    Interface,
    Invocation,
    Overloads,
    Place,
    Unsized,
)
from kbuild.compiler.check.expressions import assignments, calls, conversions, expressions, members, overloads
from kbuild.compiler.ir.nodes import Value, zero
from kbuild.compiler.ir.types import UINT, VOID, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error


def as_member(requirement: tree.Declaration) -> tree.Declaration:
    """An interface's member as a union has it. A constant becomes a property, since it depends on the tag."""
    if not isinstance(requirement, tree.Variable):
        return requirement
    return tree.Function(requirement.span, f"get {requirement.name}", tree.Prefix(), [], requirement.type, None)


def is_rebound(cx: Context, name: str, body: tree.Node | None) -> bool:
    """Whether a variable of an interface's type may come to hold a second type. If not, it needs no union."""
    if body is None:
        return True
    if body not in cx.program.rebound:
        written: list[tree.Expression] = []
        for node in tree.walk(body):
            if isinstance(node, tree.Assign):
                written.append(node.target)
            elif isinstance(node, tree.Unary) and node.operator == "&":
                written.append(node.operand)
            elif isinstance(node, tree.Call):
                callee = node.callee.base if isinstance(node.callee, tree.Generic) else node.callee
                called = callee.name if isinstance(callee, tree.Name | tree.Member) else None
                for position, given in enumerate(node.arguments):
                    if called is None or (called, position) in cx.program.written_parameters:
                        written.append(given)
        cx.program.rebound[body] = {each.name for each in written if isinstance(each, tree.Name)}
    return name in cx.program.rebound[body]


def _opened(signature: functions.Signature) -> tuple[int, int] | None:
    """A generic argument that is a union, and the one parameter of that type, whose tag then says what `T` is."""
    declaration = signature.declaration
    for position, (generic, given) in enumerate(
        zip(declaration.prefix.generics, signature.generic_arguments, strict=True)
    ):
        subjects = [each.subject for each in declaration.prefix.constraints]
        if not (isinstance(given, Existential) and _mentions(subjects, generic.name)):
            continue
        written = [each.declaration.type for each in signature.parameters]
        users = [index for index, type in enumerate(written) if type and _mentions([type], generic.name)]
        if (
            len(users) == 1
            and isinstance(written[users[0]], tree.Name)
            and signature.parameters[users[0]].mode != "out"
        ):
            return position, users[0]
    return None


def _mentions(types: list[tree.Expression], name: str) -> bool:
    """Whether they name it, other than for an associated type."""
    nodes = [node for type in types for node in tree.walk(type)]
    owners = [node.base for node in nodes if isinstance(node, tree.Member)]
    return any(isinstance(node, tree.Name) and node.name == name and node not in owners for node in nodes)


def define(cx: Context, signature: functions.Signature) -> bool:
    """Gives a function branches for a body, if it needs them."""
    owner, function = signature.symbol.scope.owner, cx.builder.function
    opened = None if signature.symbol.scope.module.is_library else _opened(signature)
    if signature.derived or not (isinstance(owner, Existential) or opened):
        return False
    assert function.calculus
    function.calculus = replace(function.calculus, automatic=True, generated=True)
    given: list[Value | Place] = [
        value if parameter.mode == "in" else Address(value)
        for parameter, value in zip(signature.with_this(), function.parameters, strict=True)
    ]
    this = given.pop(0) if signature.this_mode else None
    if this and isinstance(owner, Existential):
        subject, call = this, partial(_call_method, cx, signature, given)
    else:
        assert opened
        subject, call = given[opened[1]], partial(_call_generic, cx, signature, this, given, *opened)
    packed, span = members.loaded(cx, subject), function.span or signature.declaration.span

    def arm(variant: Type) -> Value:
        held = unions.unpack(cx, packed, variant)
        result = call(held if subject is packed else _seen_as(cx, subject, variant, span), span)
        if signature.result is VOID:
            return Value(VOID)
        argument = expressions.held(cx, result, span)
        if conversions.cost(cx, argument, signature.result) is not None:
            return conversions.convert(cx, argument, signature.result)
        return unions.reshaped(cx, expressions.loaded(cx, argument), signature.result, span)

    branches.branch(cx, packed, arm)
    return True


def _seen_as(cx: Context, given: Value | Place, type: Type, span: Span, subject: str | None = None) -> Value | Place:
    if given.type is type or isinstance(type, Interface | Unsized):
        return given
    if isinstance(given, Value):
        return unions.reshaped(cx, given, type, span, subject)
    return Computed(
        type,
        lambda: unions.reshaped(cx, given.load(cx.builder), type, span, subject),
        lambda value: given.store(cx.builder, unions.reshaped(cx, value, given.type, span)),
    )


def _arguments(cx: Context, given: list[Value | Place], wanted: functions.Signature, span: Span) -> list[Argument]:
    arguments = []
    for each, parameter in zip(given, wanted.parameters, strict=True):
        # What an `out` argument held before the call does not matter.
        subject = None if parameter.mode == "out" else f"`{parameter.declaration.name}` of `{wanted.declaration.name}`"
        arguments.append(expressions.held(cx, _seen_as(cx, each, parameter.type, span, subject), span))
    return arguments


def _call_generic(
    cx: Context,
    signature: functions.Signature,
    this: Value | Place | None,
    given: list[Value | Place],
    generic: int,
    parameter: int,
    held: Value | Place,
    span: Span,
) -> Entity:
    generic_arguments = list(signature.generic_arguments)
    generic_arguments[generic] = held.type
    wanted = functions.signature(cx, signature.symbol, tuple(generic_arguments))
    arguments = _arguments(cx, [*given[:parameter], held, *given[parameter + 1 :]], wanted, span)
    return calls.invoke(cx, Overloads(wanted.declaration.name, [], this), overloads.Match(wanted, 0), arguments, span)


def _call_method(
    cx: Context, signature: functions.Signature, given: list[Value | Place], held: Value | Place, span: Span
) -> Entity:
    """The call for one type. Its interfaces say what `This` and the associated types then are."""
    declaration, generic_arguments = signature.declaration, signature.generic_arguments
    scopes = [interfaces.default_members(cx, held.type, each) for each in interfaces.declared_interfaces(cx, held.type)]
    alike = [each for scope in scopes if scope for each in scope.symbols] + members.find(
        cx, held.type, declaration.name
    )
    parent = signature.symbol.scope.parent
    own = sorted(
        (each for each in alike if each.declaration is declaration), key=lambda each: each.scope.parent is not parent
    )
    wanted = functions.signature(cx, own[0], generic_arguments) if own else signature
    arguments = _arguments(cx, given, wanted, span)
    accessor, _, name = declaration.name.rpartition(" ")
    if name == "operator()":
        return calls.apply(cx, held, arguments, span)
    assigned = arguments.pop() if accessor == "set" else None
    member = members.accessed(cx, held, name, arguments, span) if name == "[]" else members.select(cx, held, name, span)
    if assigned:
        return assignments.store(cx, member, assigned, span)
    if isinstance(member, Overloads):
        return calls.apply(cx, member._replace(generic_arguments=generic_arguments), arguments, span)
    return member


def create_dynamic_object(cx: Context, call: Invocation) -> Value:
    """Reinterprets data as the conforming struct with this number. They count from 0, in the order of declaration."""
    no_data = expressions.held(cx, zero(UINT), call.span)
    number, data = [*call.arguments, no_data] if len(call.arguments) == 1 else call.exactly(2)
    union = storable(cx, call.generic_arguments[0], call.span) if call.generic_arguments else None
    if not isinstance(union, Existential):
        raise error(f"`{call.name}` needs an interface", call.span, f"write `{call.name}<IShape>(number, data)`")
    declared = [structs.instance(cx, symbol, (), call.span) for symbol in cx.program.plain_structs]
    variants = [each for each in declared if interfaces.conforms(cx, each, union.bound)]
    if not variants:
        raise error(f"no struct conforms to `{union}`", call.span)
    index, found = conversions.convert(cx, number, UINT), None
    for position, variant in reversed(list(enumerate(variants))):
        value = bit_casts.reinterpret(
            cx, Invocation(call.name, [data], call.span, (variant, *call.generic_arguments[1:]))
        )
        packed = unions.pack(cx, value, union)
        found = cx.builder.select(cx.builder.eq(index, position), packed, found) if found else packed
    assert found
    return found
