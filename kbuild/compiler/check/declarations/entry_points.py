"""Checks what Python may call: kernels, host functions, and the plain functions that entry points name."""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import functions, generics
from kbuild.compiler.check.dispatch import unions
from kbuild.compiler.check.entities import Interface, Literal, Unsized
from kbuild.compiler.check.expressions import calls, conversions
from kbuild.compiler.check.reachability import is_bound
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.evaluator import Evaluator
from kbuild.compiler.ir.nodes import Function, FunctionKind, Value, zero
from kbuild.compiler.ir.types import (
    DOUBLE,
    SCALARS,
    VOID,
    Role,
    Scalar,
    Sequence,
    contained_types,
    has_floats,
    has_role,
)
from kbuild.compiler.options import instance_name
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.diagnostics import UserError, error

_SHADER_RESOURCES = ("StructuredBuffer", "RWStructuredBuffer", "RaytracingAccelerationStructure")


class _NotConstant(Exception):
    pass


def is_plain(cx: Context, symbol: Symbol) -> bool:
    """Whether it is a function that an entry point with no launch names."""
    declaration = symbol.declaration
    assert isinstance(declaration, tree.Function)
    is_free = symbol.scope.owner is None and declaration.body is not None
    is_helper = functions.kind_of(declaration) is FunctionKind.HELPER
    return is_free and is_helper and declaration.name in cx.program.options.plain_functions


def _open_ended(parameter: functions.Parameter) -> UserError:
    name, span = parameter.declaration.name, parameter.declaration.span
    if isinstance(parameter.type, Unsized):
        help = "give it a length, or take a `TensorView`"
        return error(f"`{name}` has no length, so Python cannot pass it", span, help)
    help = "take a struct that conforms to it, or a number to choose by"
    return error(f"`{name}` is of an interface's type, so Python cannot pass it", span, help)


def check_open_ended(cx: Context, signature: functions.Signature, parameter: functions.Parameter) -> None:
    """Reports a parameter that takes its type from its argument, if only Python could give it one."""
    declaration, problem = signature.declaration, _open_ended(parameter)

    def warn_unless_launched() -> None:
        if not any(each.span is declaration.span for each in cx.program.functions):
            cx.program.report(problem.diagnostics[0]._replace(severity="warning"))

    if is_bound(declaration) or is_plain(cx, signature.symbol):
        raise problem
    if functions.kind_of(declaration) is FunctionKind.KERNEL:
        cx.program.finishing.append(warn_unless_launched)


def instance_for(cx: Context, symbol: Symbol, dtypes: str) -> tuple[tree.Function, Function]:
    """A generic function with dtypes from the manifest as its first arguments, under a name of its own."""
    declaration = symbol.declaration
    assert isinstance(declaration, tree.Function)
    scalars = tuple(scalar for dtype in dtypes.split(",") for scalar in SCALARS if scalar.dtype == dtype)
    for generic in declaration.prefix.generics[len(scalars) :]:
        if generic.default is None and not generic.is_pack:
            help = "give it a default; the manifest's `dtypes` can give only types, as lists"
            raise error(f"nothing gives `{generic.name}` of `{declaration.name}` a value", generic.span, help)
    signature = functions.signature(cx, symbol, generics.complete(cx, symbol, scalars, declaration.span))
    for parameter in signature.parameters:
        if isinstance(parameter.type, Interface | Unsized):
            raise _open_ended(parameter)
    return replace(declaration, name=instance_name(declaration.name, dtypes)), declared(cx, signature)


def declared(cx: Context, signature: functions.Signature) -> Function:
    """The signature's function, with what its declaration tells a caller in Python."""
    _check(cx, signature)
    function = functions.instantiate(cx, signature, signature.declaration.span)
    function.doc = functions.doc_comment(signature.declaration)
    marked = [each.declaration for each in signature.parameters if "uniform" in each.declaration.prefix.modifiers]
    function.uniform = frozenset(each.name for each in marked)
    for parameter in signature.parameters:
        if parameter.declaration.initial:
            try:
                function.defaults[parameter.declaration.name] = _default(cx, signature, parameter)
            except _NotConstant:
                continue  # so Python must give it
    return function


def _check(cx: Context, signature: functions.Signature) -> None:
    declaration, kind = signature.declaration, functions.kind_of(signature.declaration)
    if kind is FunctionKind.KERNEL and signature.result is not VOID:
        raise error("a kernel returns `void`", declaration.span, "write its results to a tensor")
    unions.reject(signature.result, "returning it to Python", declaration.span)
    for parameter in signature.with_this():
        span, modifiers = parameter.declaration.span, parameter.declaration.prefix.modifiers
        unions.reject(parameter.type, "passing it from Python", span, "pass a number, and choose the type by it")
        for type in contained_types(parameter.type):
            if any(cx.is_instance(type, name) for name in _SHADER_RESOURCES):
                raise unsupported(f"passing a `{type}`", span, "take a `TensorView`")
            if has_role(type, Role.RANDOM) and (kind is not FunctionKind.HELPER or type is not parameter.type):
                message = "only a plain function's own parameter gets a `Random`"
                raise error(message, span, "name a function with no [CUDAKernel] in an entry point")
        if "semantic" in modifiers:
            raise unsupported("shader semantics", span, "use `cudaThreadIdx()` and its kin")
        if kind is not FunctionKind.HELPER and (parameter.mode != "in" or parameter.declaration.name == "this"):
            what = "a kernel" if kind is FunctionKind.KERNEL else "a `[TorchEntryPoint]`"
            raise error(f"{what} cannot be a method, nor have `out` or `inout` parameters", span)


def _default(cx: Context, signature: functions.Signature, parameter: functions.Parameter) -> object:
    inner = Context(cx.program, signature.scope, origin=cx.origin)
    given = calls.default_argument(inner, signature, parameter)
    # The literal's own digits suit every dtype.
    is_literal = isinstance(given.entity, Literal) and isinstance(parameter.type, Scalar) and has_floats(parameter.type)
    return _as_python(inner.builder, conversions.convert(inner, given, DOUBLE if is_literal else parameter.type))


def _as_python(builder: Builder, value: Value) -> object:
    type = value.type
    if isinstance(type, Scalar):
        number = Evaluator().evaluate(value)
        if number is None:
            raise _NotConstant
        return number
    if has_role(type, Role.OPTIONAL):
        is_absent = value is zero(type) or not _as_python(builder, builder.extract(value, 1))
        return None if is_absent else _as_python(builder, builder.extract(value, 0))
    if has_role(type, Role.ENUM):
        return _as_python(builder, builder.extract(value, 0))
    if isinstance(type, Sequence) or has_role(type, Role.PLAIN):
        return tuple(_as_python(builder, member) for member in builder.members(value))
    raise _NotConstant
