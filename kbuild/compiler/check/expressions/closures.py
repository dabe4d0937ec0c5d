"""Lambdas and functions' names as values. Each is a struct of what it captures, which can be called."""

from __future__ import annotations

from kbuild.compiler.check.built_ins import differentials, tensors
from kbuild.compiler.check.context import Context, StructInfo
from kbuild.compiler.check.declarations import functions
from kbuild.compiler.check.entities import Closure, Overloads, Pack, Place, Silent
from kbuild.compiler.check.expressions import members
from kbuild.compiler.check.scopes import Scope
from kbuild.compiler.ir.nodes import Value, is_constant
from kbuild.compiler.ir.types import Derivative, Field, Type
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported


def _closure(cx: Context, name: str, captured: dict[str, Value], outside: Scope) -> Closure:
    fields = tuple(
        Field(
            name, value.type, Derivative.CARRIED if differentials.is_differentiable(cx, value.type) else Derivative.LOST
        )
        for name, value in captured.items()
    )
    closure = Closure(name, fields)
    cx.program.structs[closure] = StructInfo(None, (), Scope(outside, closure))
    return closure


def lambda_(cx: Context, node: tree.Lambda) -> Value:
    """Captures copies of the local variables that it names, as they are now."""
    if cx.checking_generic:
        raise Silent
    local_scopes = [scope for scope in cx.scope.chain() if scope.builder is cx.builder]
    # Later declarations in the same block are not for the lambda to see.
    outside = Scope(local_scopes[-1].parent if local_scopes else cx.scope)
    outside.usings = [using for scope in local_scopes for using in scope.usings]
    used = {each.name: each.span for each in tree.walk(node) if isinstance(each, tree.Name)}
    if cx.this and any(_is_member(cx, cx.this.type, name) for name in used):
        used["this"] = node.span
    captured: dict[str, Value] = {}
    for name, span in used.items():
        entries = next((scope.names[name] for scope in local_scopes if name in scope.names), None)
        if not entries or any(name == each.name for each in node.function.parameters):
            continue
        if isinstance(entries[0], Pack):
            raise unsupported("capturing a pack", span, "make a tuple of it first")
        if isinstance(entries[0], Place) or (isinstance(entries[0], Value) and not is_constant(entries[0])):
            captured[name] = members.loaded(cx, entries[0])
        else:
            outside.names[name] = entries
    closure = _closure(cx, "lambda", captured, outside)
    functions.signature(cx, cx.program.structs[closure].scope.declare(node.function), ())
    return cx.builder.make(closure, list(captured.values()))


def _is_member(cx: Context, type: Type, name: str) -> bool:
    return bool(members.find(cx, type, name) or members.accessors(cx, type, name) or name in tensors.method_names(type))


def captures(cx: Context, closure: Value) -> dict[str, Value]:
    assert isinstance(closure.type, Closure)
    return {field.name: cx.builder.extract(closure, index) for index, field in enumerate(closure.type.fields)}


def of_function(cx: Context, function: Overloads) -> Value:
    """A method's closure holds a copy of its object."""
    symbols = [symbol for level in function.levels for symbol in level]
    is_bound = function.this and any(map(functions.this_mode, symbols))
    captured = {"this": members.loaded(cx, function.this)} if function.this and is_bound else {}
    key = *symbols, function.generic_arguments, function.derivation, *(each.type for each in captured.values())
    if key not in cx.program.closures:
        cx.program.closures[key] = _closure(cx, function.name, captured, cx.scope.module)
        cx.program.closures[key].function = function
    return cx.builder.make(cx.program.closures[key], list(captured.values()))


def functions_of(cx: Context, type: Type) -> Overloads | None:
    """What a call of a value of this type runs."""
    if isinstance(type, Closure) and type.function:
        return type.function
    found = members.find(cx, type, "operator()")
    return Overloads("operator()", [found]) if found else None


def called(cx: Context, callee: Value | Place) -> Overloads | None:
    found = functions_of(cx, callee.type)
    if isinstance(callee.type, Closure) and callee.type.function:
        return callee.type.function._replace(this=captures(cx, members.loaded(cx, callee)).get("this"))
    return found and found._replace(this=callee)


def result_and_parameters(cx: Context, type: Type) -> tuple[Type, ...] | None:
    """The arguments of the `IFunc` that a type conforms to, if it can be called in only one way."""
    found = functions_of(cx, type)
    symbols = [symbol for level in found.levels for symbol in level] if found and not found.derivation else []
    if not found or len(symbols) != 1 or len(symbols[0].declaration.prefix.generics) != len(found.generic_arguments):
        return None
    signature = functions.signature(cx, symbols[0], found.generic_arguments)
    return signature.result, *(each.type for each in signature.parameters)
