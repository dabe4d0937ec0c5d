"""Signatures, and the IR function for each instance of a declared one."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal, NamedTuple

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import custom_derivatives, derivatives
from kbuild.compiler.check.built_ins.built_in_types import storable
from kbuild.compiler.check.context import Context, Origin
from kbuild.compiler.check.declarations import generics, packs, variables
from kbuild.compiler.check.dispatch import methods
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Address,
    Closure,
    Entity,
    Existential,
    Inferred,
    Interface,
    Pack,
    Silent,
    Unknown,
    Unsized,
    argument,
    spell_generic,
)
from kbuild.compiler.check.expressions import closures, conditionals, construction, conversions, expressions
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.check.statements import statements
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, FunctionKind, Region, Value, zero
from kbuild.compiler.ir.types import VOID, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, LimitExceeded, Note, Span, error

MAX_GENERIC_DEPTH = 100
MAX_GENERIC_INSTANCES = 20_000

Mode = Literal["in", "out", "inout", "ref"]

_INLINE_HINTS = {"forceinline": True, "__unsafeforceinlineearly": True, "noinline": False}
_DOC_COMMENT = re.compile(r"[ \t]*///[ ]?(.*)")


class Parameter(NamedTuple):
    declaration: tree.Variable
    type: Type
    mode: Mode


class Signature(NamedTuple):
    symbol: Symbol
    declaration: tree.Function
    generic_arguments: generics.Arguments
    scope: Scope
    this_mode: Mode | None
    parameters: tuple[Parameter, ...]
    result: Type
    derived: tuple[Signature, Direction] | None = None  # what it is the `fwd_diff` or `bwd_diff` of

    @property
    def returned(self) -> Type:
        return types.pointer(self.result) if self.declaration.name.startswith("ref ") else self.result

    @property
    def outline(self) -> Hashable:
        """What two functions have in common if one can stand for the other."""
        return self.returned, *((each.type, each.mode) for each in self.with_this())

    def with_this(self) -> list[Parameter]:
        owner = self.symbol.scope.owner
        if self.this_mode is None or owner is None:
            return list(self.parameters)
        modifiers = {"no_diff"} if "nodiffthis" in self.declaration.prefix.attributes else set()
        this = tree.Variable(self.declaration.span, "this", tree.Prefix(modifiers), None, None)
        return [Parameter(this, owner, self.this_mode), *self.parameters]


def mode_of(parameter: tree.Variable) -> Mode:
    modifiers = parameter.prefix.modifiers
    if "inout" in modifiers or {"in", "out"} <= modifiers:
        return "inout"
    return "out" if "out" in modifiers else "ref" if "__ref" in modifiers else "in"


def kind_of(declaration: tree.Function) -> FunctionKind:
    attributes = declaration.prefix.attributes
    if "cudakernel" in attributes or "autopybindcuda" in attributes:
        return FunctionKind.KERNEL
    return FunctionKind.HOST if "torchentrypoint" in attributes else FunctionKind.HELPER


def this_mode(symbol: Symbol) -> Mode | None:
    declaration = symbol.declaration
    # Even a static method of a union needs the tag.
    is_static = "static" in declaration.prefix.modifiers and not isinstance(symbol.scope.owner, Existential)
    if symbol.scope.owner is None or is_static or declaration.name == "__init":
        return None
    return "inout" if "mutating" in declaration.prefix.attributes else "in"


def heading(symbol: Symbol) -> str:
    """A standard-library function's declaration, up to its body."""
    text, start = symbol.declaration.span.source.text, symbol.declaration.span.start
    return text[start : text.index(")", start) + 1]


def signature(cx: Context, symbol: Symbol, arguments: generics.Arguments) -> Signature:
    declaration = symbol.declaration
    assert isinstance(declaration, tree.Function)

    def resolve() -> Signature:
        inner = Context(cx.program, generics.bind(cx, symbol, arguments))
        parameters = tuple(each for written in declaration.parameters for each in _parameters(inner, symbol, written))
        result = _result_type(inner, symbol)
        found = Signature(symbol, declaration, arguments, inner.scope, this_mode(symbol), parameters, result)
        return _with_inferred_result(cx, found) if isinstance(symbol.scope.owner, Closure) else found

    if not arguments:
        return cx.program.once((symbol, "signature"), declaration, resolve)
    # Not `once`: arguments that make no sense of the signature only rule this overload out.
    if (symbol, arguments) not in cx.program.generic_signatures:
        cx.program.generic_signatures[symbol, arguments] = resolve()
    return cx.program.generic_signatures[symbol, arguments]


def _parameters(cx: Context, symbol: Symbol, written: tree.Variable) -> list[Parameter]:
    """The parameter, or one for each type of its pack."""
    type, mode = _parameter_type(cx, written), mode_of(written)
    if mode == "in" and types.has_role(type, types.Role.RANDOM):
        mode = "inout"  # a copy would make the callee's draws again for the caller
    if not isinstance(type, Pack):
        is_lambda = isinstance(symbol.scope.owner, Closure)
        return [Parameter(written, storable(cx, type, written.span) if is_lambda else type, mode)]
    return [
        Parameter(replace(written, name=f"{written.name} {index}"), storable(cx, each, written.span), mode)
        for index, each in enumerate(packs.spread_arguments([type]))
    ]


def _with_inferred_result(cx: Context, signature: Signature) -> Signature:
    """Checks a lambda's body once for the types that it returns, and keeps none of its ops."""
    result = Inferred()
    trial = Context(cx.program, signature.scope, Builder(Function("", _entry_region(signature))), cx.origin)
    _define(trial, signature._replace(result=result))
    if trial.failed:
        raise Silent
    common = result.returned[0] if result.returned else argument(NO_VALUE, signature.declaration.span)
    for given in result.returned[1:]:
        common = argument(Value(conditionals.common_type(trial, common, given, given.span)), given.span)
    return signature._replace(result=VOID if common.type is VOID else expressions.loaded(trial, common).type)


def _parameter_type(cx: Context, parameter: tree.Variable) -> Type:
    assert parameter.type
    type = expressions.type_of(cx, parameter.type)
    return type if isinstance(type, Interface | Unsized | Pack) else storable(cx, type, parameter.type.span)


def _result_type(cx: Context, symbol: Symbol) -> Type:
    declaration = symbol.declaration
    assert isinstance(declaration, tree.Function)
    if declaration.name == "__init":
        if symbol.scope.owner is None:
            raise error("`__init` belongs in a struct or an extension", declaration.span)
        return symbol.scope.owner
    type = expressions.type_of(cx, declaration.result) if declaration.result else VOID
    return type if type is VOID or not declaration.result else storable(cx, type, declaration.result.span)


def same_parameters(first: Signature, second: Signature) -> bool:
    return [each.type for each in first.parameters] == [each.type for each in second.parameters]


def is_one_line(declaration: tree.Function) -> bool:
    body = declaration.body.statements if declaration.body else []
    return len(body) == 1 and isinstance(body[0], tree.Return | tree.Evaluate) and declaration.name != "__init"


def is_inlined(cx: Context, signature: Signature) -> bool:
    """Whether calls are inlined, as the standard library's one-liners are, so that they fold and emit nothing."""
    if signature.derived or signature.returned is not signature.result or not signature.symbol.scope.module.is_library:
        return False
    return is_one_line(signature.declaration) and signature.declaration not in cx.program.named_primals


def inline(cx: Context, signature: Signature, passed: list[Value]) -> Value:
    inner = cx.within(Scope(signature.scope, builder=cx.builder))
    inner.unreachable, inner.detached = cx.unreachable, cx.detached
    for parameter, value in zip(signature.with_this(), passed, strict=True):
        _bind(inner, parameter.declaration.name, value if parameter.mode == "in" else Address(value))
    assert signature.declaration.body
    (statement,) = signature.declaration.body.statements
    if isinstance(statement, tree.Return) and statement.value:
        return conversions.convert(inner, expressions.operand(inner, statement.value), signature.result)
    assert isinstance(statement, tree.Evaluate)
    expressions.evaluate(inner, statement.expression)
    return NO_VALUE


def _bind(cx: Context, name: str, entity: Entity) -> None:
    cx.scope.names[name] = [entity]
    if name == "this" and isinstance(entity, Value | Address):
        cx.this = entity


def _key(signature: Signature) -> Hashable:
    if signature.derived:
        return _key(signature.derived[0]), signature.derived[1], signature.this_mode
    parameters = tuple((each.type, "no_diff" in each.declaration.prefix.modifiers) for each in signature.parameters)
    return signature.symbol, signature.generic_arguments, parameters


def _name(signature: Signature) -> str:
    if signature.derived:
        return f"{signature.derived[1]}_diff({_name(signature.derived[0])})"
    return spell_generic(signature.symbol.qualified_name, signature.generic_arguments)


def instantiate(cx: Context, signature: Signature, span: Span) -> Function:
    """The IR function for a signature. Its body is filled in later."""
    key = _key(signature)
    if signature.derived and kind_of(signature.declaration) is FunctionKind.KERNEL:
        return calculus.derivative(instantiate(cx, signature.derived[0], span), signature.derived[1])
    if key in cx.program.instances:
        return cx.program.instances[key]
    declaration, in_library = signature.declaration, signature.symbol.scope.module.is_library
    if declaration.body is None and not isinstance(signature.symbol.scope.owner, Existential):
        return instantiate(cx, _definition(cx, signature, span), span)
    name = _name(signature)
    origin = Origin()
    if "<" in name or in_library:
        origin = Origin((Note(f"`{name}` is used here", span), *cx.origin.notes[:3]), cx.origin.depth + 1)
        cx.program.generic_instances += 1
        if origin.depth > MAX_GENERIC_DEPTH or cx.program.generic_instances > MAX_GENERIC_INSTANCES:
            message = (
                f"generics are instantiated more than {MAX_GENERIC_DEPTH} deep, or {MAX_GENERIC_INSTANCES:,} times"
            )
            raise LimitExceeded(Diagnostic(message, span))
    function = cx.program.instances[key] = Function(
        name,
        _entry_region(signature),
        signature.returned,
        kind_of(declaration),
        span=cx.builder.span if in_library or signature.derived else declaration.span,
        calculus=derivatives.calculus_for(cx, signature),
        inline=next((hint for name, hint in _INLINE_HINTS.items() if name in declaration.prefix.attributes), None),
    )
    cx.program.functions.append(function)
    cx.program.pending.append(
        lambda: _define(Context(cx.program, signature.scope, Builder(function), origin), signature)
    )
    return function


def _entry_region(signature: Signature) -> Region:
    return Region(
        *(
            Value(each.type if each.mode == "in" else types.pointer(each.type), each.declaration.name.replace(" ", ""))
            for each in signature.with_this()
        )
    )


def _definition(cx: Context, prototype: Signature, span: Span) -> Signature:
    name = prototype.declaration.name
    for symbol in names.functions_among(prototype.symbol.scope.find(name)):
        declaration = symbol.declaration
        if isinstance(declaration, tree.Function) and declaration.body and not declaration.prefix.generics:
            found = signature(cx, symbol, ())
            if found.outline == prototype.outline and not prototype.derived:
                return found
    raise error(f"`{name}` has no body", span, None, Note("it is declared here", prototype.declaration.span))


def doc_comment(declaration: tree.Function) -> str:
    """The text of the `///` lines just above a function."""
    start = declaration.prefix.start or declaration.span
    lines: list[str] = []
    for number in range(start.line - 1, 0, -1):
        match = _DOC_COMMENT.fullmatch(start.source.line_text(number))
        if match is None:
            break
        lines.insert(0, match[1])
    return "\n".join(lines)


def _define(cx: Context, signature: Signature) -> None:
    function = cx.builder.function
    cx.scope = Scope(signature.scope, builder=cx.builder)
    cx.result, cx.returns_address = signature.result, signature.returned is not signature.result
    cx.generic_arguments = signature.generic_arguments
    if methods.define(cx, signature):
        return
    with cx.recovering():
        if signature.derived:
            derivatives.define_derived(cx, signature, function.span or signature.declaration.span)
        elif derivatives.is_differentiable(cx, signature.declaration):
            custom_derivatives.attach(cx, signature, function)
    if signature.derived:
        return
    for parameter, value in zip(signature.with_this(), function.parameters, strict=True):
        _declare_parameter(cx, parameter, value)
    for written in signature.declaration.parameters:
        if packs.is_variadic(signature.symbol, written):
            pairs = zip(signature.with_this(), cx.parameters, strict=True)
            own = [entity for each, entity in pairs if each.declaration.name.startswith(f"{written.name} ")]
            _bind(cx, written.name, Pack(own))
    if isinstance(signature.symbol.scope.owner, Closure):
        cx.this = None
        for name, value in closures.captures(cx, function.parameters[0]).items():
            _bind(cx, name, value)
    _body(cx, signature.symbol)


def _declare_parameter(cx: Context, parameter: Parameter, value: Value) -> None:
    declaration = parameter.declaration
    entity: Value | Address = value
    if declaration.name and declaration.name in cx.scope.names:
        cx.program.report(Diagnostic(f"there are two parameters named `{declaration.name}`", declaration.span))
    if parameter.mode != "in":
        entity = Address(value)
    elif not declaration.prefix.modifiers & {"const", "constexpr", "__constref"}:
        read_only = "mark the method `[mutating]`" if declaration.name == "this" else None
        entity = variables.local(cx, declaration, cx.builder.variable(value.type, declaration.name, value), read_only)
    else:
        cx.scope.constants[declaration.name] = declaration
    _bind(cx, declaration.name, entity)
    cx.parameters.append(entity)


def _body(cx: Context, symbol: Symbol) -> None:
    declaration, owner = symbol.declaration, symbol.scope.owner
    assert isinstance(declaration, tree.Function) and declaration.body
    if declaration.name == "__init" and owner:
        cx.initialises, initial = True, None
        with cx.recovering():
            initial = construction.field_defaults(cx, owner, declaration.span)
        _bind(cx, "this", Address(cx.builder.variable(owner, "self", initial)))
    cx.body = declaration.body
    statements.execute(cx, declaration.body)
    if cx.builder.terminated:
        return
    cx.at(declaration.body.span)
    if cx.initialises or cx.result is VOID:
        statements.leave(cx)
    elif not cx.failed and not isinstance(cx.result, Unknown | Inferred):
        cx.warn(
            f"`{declaration.name}` may end without returning a value", declaration.body.span, "it then returns zero"
        )
        cx.builder.op(ops.RETURN, zero(cx.builder.function.result))


def check_unused(cx: Context, symbol: Symbol) -> None:
    """Checks what does not depend on a function's generic parameters, and builds nothing."""
    declaration = symbol.declaration
    assert isinstance(declaration, tree.Function)
    cx = Context(cx.program, generics.bind(cx, symbol, generics.placeholders(cx, symbol)), checking_generic=True)
    cx.scope = Scope(cx.scope, builder=cx.builder)
    cx.result, cx.returns_address = Unknown(), declaration.name.startswith("ref ")
    with cx.recovering():
        cx.result = cx.builder.function.result = _result_type(cx, symbol)
    mode = this_mode(symbol) if symbol.scope.owner else None
    if symbol.scope.owner and mode:
        this = cx.builder.variable(symbol.scope.owner)
        _bind(cx, "this", Address(this, "mark the method `[mutating]`" if mode == "in" else None))
    entities: list[Entity] = []
    for parameter in declaration.parameters:
        entities.append(variables.opaque(cx, parameter.type))
        with cx.recovering():
            type = _parameter_type(cx, parameter)
            if isinstance(type, Interface):
                entities[-1] = Unknown(type.name, type.with_bases())
            elif not isinstance(type, Unsized | Pack):
                entities[-1] = Address(cx.builder.variable(type))
    for parameter, entity in zip(declaration.parameters, entities, strict=True):
        _bind(cx, parameter.name, entity)
    if declaration.body:
        _body(cx, symbol)
