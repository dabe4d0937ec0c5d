"""Checks every declaration, used or not."""

from __future__ import annotations

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import custom_derivatives
from kbuild.compiler.check.context import Context, Program
from kbuild.compiler.check.declarations import entry_points, functions, generics, interfaces, structs, variables
from kbuild.compiler.check.entities import Interface, Namespace, Unsized
from kbuild.compiler.check.expressions import expressions
from kbuild.compiler.check.reachability import is_bound
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir.nodes import Function, FunctionKind
from kbuild.compiler.ir.types import Struct
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.diagnostics import Note, error, suggest

_ATTRIBUTES = """
    AutoPyBindCUDA CUDAKernel TorchEntryPoint CudaDeviceExport CudaHost PyExport mutating nonmutating require
    Differentiable ForwardDifferentiable BackwardDifferentiable ForwardDerivative BackwardDerivative ForwardDerivativeOf
    BackwardDerivativeOf PrimalSubstitute PrimalSubstituteOf TreatAsDifferentiable PreferRecompute PreferCheckpoint
    NoDiffThis DerivativeMember MaxIters ForceUnroll unroll loop fastopt allow_uav_condition branch flatten
    ForceInline __unsafeForceInlineEarly noinline __readNone __NoSideEffect constref __ref UnscopedEnum Flags
    __implicit_conversion
    anyValueSize sealed open deprecated allow numthreads __AttributeUsage OverloadRank NonCopyable NoDiscard shader
"""
_KNOWN_ATTRIBUTES = {name.lower(): name for name in _ATTRIBUTES.split()}


def check_attributes(cx: Context, attributes: dict[str, tree.Attribute]) -> None:
    for name, attribute in attributes.items():
        if name not in _KNOWN_ATTRIBUTES and not cx.scope.module.is_library:
            help = suggest(attribute.span.text, _KNOWN_ATTRIBUTES.values())
            cx.warn(f"unknown attribute `{attribute.span.text}`", attribute.span, help)


def survey(program: Program, scope: Scope) -> None:
    """Notes what takes effect without being named: extensions, operators and `...DerivativeOf`."""
    for inner in _with_namespaces(scope):
        for symbol in inner.symbols:
            _survey(program, symbol)
            if isinstance(symbol.declaration, tree.Struct) and not symbol.declaration.prefix.generics:
                program.plain_structs.append(symbol)


def _survey(program: Program, symbol: Symbol) -> None:
    containers = [symbol.declaration] if isinstance(symbol.declaration, tree.Container) else []
    if isinstance(symbol.declaration, tree.Extension):
        containers = interfaces.add_extension(program, symbol)
    if symbol.declaration.prefix.attributes.keys() & custom_derivatives.NAMING_THEIR_PRIMAL:
        program.derivatives_of.append(symbol)
    if isinstance(symbol.declaration, tree.Struct | tree.Extension):
        for member in symbol.declaration.members:
            for name in member.prefix.attributes.keys() & custom_derivatives.NAMING_THEIR_PRIMAL:
                custom_derivatives.register_member(program, Symbol(member, symbol.scope), containers, name)
    pending = [symbol.declaration]
    for declaration in pending:
        if declaration.name.startswith("operator"):
            program.operators.add(declaration.name)
        for position, parameter in enumerate(declaration.parameters if isinstance(declaration, tree.Function) else ()):
            if functions.mode_of(parameter) != "in":
                program.written_parameters.add((declaration.name, position))
        if isinstance(declaration, tree.Container):
            pending += declaration.members


def _with_namespaces(scope: Scope) -> list[Scope]:
    found = [scope]
    for each in found:
        found += [entry.scope for entries in each.names.values() for entry in entries if isinstance(entry, Namespace)]
    return found


def declare_in_function(cx: Context, declaration: tree.Declaration) -> None:
    if isinstance(declaration, tree.Function | tree.Extension | tree.Namespace | tree.Import):
        help = "write a lambda" if isinstance(declaration, tree.Function) else "move it out of the function"
        raise unsupported("this kind of declaration inside a function", declaration.span, help)
    symbol = cx.scope.declare(declaration)
    _survey(cx.program, symbol)
    _check(cx, symbol, [])


def check_scope(program: Program, scope: Scope, found: list[tuple[tree.Function, Function]]) -> None:
    """Adds the kernels and host functions that it finds to `found`."""
    for inner in _with_namespaces(scope):
        for symbol in list(inner.symbols):
            cx = Context(program, inner)
            with cx.recovering():
                _check(cx, symbol, found)


def _check(cx: Context, symbol: Symbol, found: list[tuple[tree.Function, Function]]) -> None:
    declaration = symbol.declaration
    check_attributes(cx, declaration.prefix.attributes)
    with cx.recovering():
        _check_unique(cx, symbol)
    if isinstance(declaration, tree.Function):
        _check_function(cx, symbol, declaration, found)
    elif isinstance(declaration, tree.Variable):
        if symbol.scope.owner is None or "static" in declaration.prefix.modifiers:
            variables.global_variable(cx, symbol)
        elif declaration.initial:
            with cx.program.expanding(symbol.scope, declaration):
                variables.typed_initial(cx, declaration)
    elif isinstance(declaration, tree.Extension):
        _check_extension(cx, symbol, declaration)
    elif isinstance(declaration, tree.Using):
        names.used_namespace(cx, symbol)
    elif isinstance(declaration, tree.Struct | tree.Enum | tree.Interface | tree.Alias):
        type = structs.instance(cx, symbol, generics.placeholders(cx, symbol), declaration.span)
        if isinstance(type, Struct) and not isinstance(declaration, tree.Alias):
            check_scope(cx.program, cx.program.structs[type].scope, found)
            if "pyexport" in declaration.prefix.attributes and not declaration.prefix.generics:
                cx.program.exported_structs.append(type)


def _check_unique(cx: Context, symbol: Symbol) -> None:
    declaration = symbol.declaration
    if isinstance(declaration, tree.Broken | tree.Namespace | tree.Import) or not declaration.name:
        return
    first = symbol.scope.names[declaration.name][0]
    if isinstance(declaration, tree.Function) and names.is_function(first):
        if declaration.prefix.generics or declaration.body is None or len(symbol.scope.names[declaration.name]) == 1:
            return
        types = tuple(each.type for each in functions.signature(cx, symbol, ()).parameters)
        first = cx.program.definitions.setdefault((symbol.scope, declaration.name, types), symbol)
    if first is not symbol and isinstance(first, Symbol) and not isinstance(first.declaration, tree.Broken):
        note = Note("the first is here", first.declaration.span)
        raise error(f"`{declaration.name}` is defined twice", declaration.span, None, note)


def _check_extension(cx: Context, symbol: Symbol, declaration: tree.Extension) -> None:
    inner = cx.within(generics.bind(cx, symbol, generics.placeholders(cx, symbol)))
    target = expressions.type_of(inner, declaration.target)
    scope = None if isinstance(target, Interface) else interfaces.extend(cx, symbol, target)
    if scope:
        interfaces.check_conformances(cx, target, declaration)
        check_scope(cx.program, scope, [])


def _check_function(
    cx: Context, symbol: Symbol, declaration: tree.Function, found: list[tuple[tree.Function, Function]]
) -> None:
    if (
        declaration.prefix.attributes.keys() & {"shader", "numthreads"}
        and functions.kind_of(declaration) is FunctionKind.HELPER
    ):
        cx.warn("kbuild does not build shader entry points", declaration.span, "a kernel is marked `[CUDAKernel]`")
    signature = None
    if not declaration.prefix.generics:
        with cx.recovering():
            signature = functions.signature(cx, symbol, ())
    open_ended = (
        [each for each in signature.parameters if isinstance(each.type, Interface | Unsized)] if signature else []
    )
    if signature and open_ended:
        entry_points.check_open_ended(cx, signature, open_ended[0])
        signature = None
    generic = signature is None or any(scope.is_placeholder for scope in symbol.scope.chain())
    kind = functions.kind_of(declaration)
    is_entry = kind is not FunctionKind.HELPER or entry_points.is_plain(cx, symbol)
    if generic or signature is None or declaration.body is None:
        functions.check_unused(cx, symbol)
        dtypes = [dtype for name, dtype in cx.program.options.instances if name == declaration.name]
        if cx.failed or not is_entry or declaration.body is None:
            return
        if dtypes and kind is not FunctionKind.HOST and declaration.prefix.generics:
            found += [entry_points.instance_for(cx, symbol, dtype) for dtype in dtypes]
        elif kind is FunctionKind.HELPER or is_bound(declaration):
            help = "call it from one that is not, or list its `dtypes` in an entry point"
            raise error("a function that Python calls cannot be generic", declaration.span, help)
        return
    function = functions.instantiate(cx, signature, declaration.span)
    if kind is FunctionKind.HELPER and "cudadeviceexport" in declaration.prefix.attributes:
        cx.program.device_exports.append(function)
    if is_entry:
        found.append((declaration, entry_points.declared(cx, signature)))
