"""Variables: local, global, static and groupshared."""

from __future__ import annotations

from kbuild.compiler.check.built_ins.built_in_types import array_of, storable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.dispatch import methods
from kbuild.compiler.check.entities import Address, Braces, Entity, Interface, Underived, Unknown, Unsized
from kbuild.compiler.check.expressions import construction, conversions, expressions
from kbuild.compiler.check.scopes import Symbol
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.evaluator import Evaluator
from kbuild.compiler.ir.nodes import Function, Region, SharedVariable, StaticVariable, Value, is_constant, zero
from kbuild.compiler.ir.types import VOID, Role, Struct, Type
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.diagnostics import error


def typed_initial(cx: Context, variable: tree.Variable) -> tuple[Type, Value | None]:
    """A variable's type, and its initial value if it has one."""
    if variable.type is None or (isinstance(variable.type, tree.Name) and variable.type.name == "auto"):
        if variable.initial is None:
            raise error(f"`{variable.name}` needs a type or an initial value", variable.span)
        given = expressions.operand(cx, variable.initial)
        is_ignored = given.type is VOID and "let" in variable.prefix.modifiers and cx.body
        value = Value(VOID) if is_ignored else expressions.loaded(cx, given)
        return value.type, value
    type = expressions.type_of(cx, variable.type)
    if variable.initial is None:
        type = storable(cx, type, variable.type.span)
        if types.has_role(type, Role.RANDOM):
            message = f"`{variable.name}` has no seed, so it would draw the same numbers everywhere"
            raise error(message, variable.span, "take a `Random` as a parameter of the plain function")
        return type, construction.initial_value(cx, type, variable.span)
    initial = expressions.operand(cx, variable.initial)
    if isinstance(type, Unsized) and isinstance(initial.entity, Braces):
        type = array_of(cx, type.element, construction.element_count(cx, type.element, initial.entity), variable.span)
    elif initial.type and conversions.fills(cx, initial.type, type):
        may_change = isinstance(type, Interface) and "const" not in variable.prefix.modifiers
        type = type if may_change and methods.is_rebound(cx, variable.name, cx.body) else initial.type
    type = storable(cx, type, variable.type.span)
    return type, conversions.convert(cx, initial, type)


def declare_local(cx: Context, variable: tree.Variable) -> None:
    modifiers = variable.prefix.modifiers
    if "groupshared" in modifiers or ("static" in modifiers and "const" not in modifiers):
        global_variable(cx, cx.scope.declare(variable))
        return
    if variable.name in cx.scope.names:
        raise error(f"`{variable.name}` is already declared in this block", variable.span)
    entity: Entity = opaque(cx, variable.type)
    try:
        type, initial = typed_initial(cx, variable)
        cx.at(variable.span)
        if "const" not in modifiers:
            entity = local(cx, variable, cx.builder.variable(type, variable.name, initial))
        elif initial is None:
            raise error(f"the constant `{variable.name}` needs a value", variable.span)
        else:
            cx.scope.constants[variable.name] = variable
            entity = cx.builder.named(unchanging(cx, variable, initial), variable.name)
    finally:
        cx.scope.names[variable.name] = [entity]


def local(cx: Context, variable: tree.Variable, pointer: Value, read_only: str | None = None) -> Address:
    if cx.differentiable and "no_diff" in variable.prefix.modifiers:
        return Underived(pointer, read_only, None)
    return Address(pointer, read_only)


def unchanging(cx: Context, variable: tree.Variable, value: Value) -> Value:
    return cx.builder.value(ops.DETACH, value) if "no_diff" in variable.prefix.modifiers else value


def opaque(cx: Context, type: tree.Expression | None) -> Unknown:
    """What stands for a variable whose declaration does not check: its generic parameter, if that is its type."""
    entry = cx.scope.nearest(type.name) if isinstance(type, tree.Name) else None
    return entry if isinstance(entry, Unknown) else Unknown()


def global_variable(cx: Context, symbol: Symbol) -> Entity:
    stored = cx.program.once(symbol, symbol.declaration, lambda: _storage(Context(cx.program, symbol.scope), symbol))
    if isinstance(stored, Value):
        return stored
    if isinstance(stored, Function):
        return cx.builder.call(stored)[0]
    return Address(cx.builder.value(ops.SHARED if isinstance(stored, SharedVariable) else ops.STATIC, attribute=stored))


def _storage(cx: Context, symbol: Symbol) -> Value | Function | SharedVariable | StaticVariable:
    """What holds a global variable. A constant that does not fold becomes a function that computes it."""
    variable, owner = symbol.declaration, symbol.scope.owner
    assert isinstance(variable, tree.Variable)
    modifiers = variable.prefix.modifiers
    if isinstance(owner, Struct) and owner.role is Role.ENUM and symbol.scope is cx.program.structs[owner].scope:
        return _enum_case(cx, symbol, owner)
    if "groupshared" in modifiers:
        if variable.initial or variable.type is None:
            raise error("a `groupshared` variable takes a type, and no initial value", variable.span)
        return SharedVariable(
            variable.name, storable(cx, expressions.type_of(cx, variable.type), variable.span), variable.span
        )
    if variable.initial is None and ("const" in modifiers or "static" not in modifiers):
        if "static" in modifiers:
            raise error(f"the constant `{variable.name}` needs a value", variable.span)
        raise unsupported("global shader parameters", variable.span, "pass it to the kernel, or make it `static`")
    cx.builder = Builder(Function(symbol.qualified_name, Region(), span=variable.span))
    type, initial = typed_initial(cx, variable)
    initial = initial or zero(type)
    if isinstance(type, types.Scalar):
        Evaluator().evaluate(initial)  # reports a division by zero
    if "const" in modifiers and is_constant(initial):
        return initial
    cx.builder.op(ops.RETURN, initial)
    function = cx.builder.function
    function.result = type
    cx.program.functions.append(function)
    return function if "const" in modifiers else StaticVariable(variable.name, type, function)


def _enum_case(cx: Context, symbol: Symbol, enum: Struct) -> Value:
    """An enum case's value, counted on from the nearest earlier case that has one, so it needs no deep stack."""
    declaration, info = symbol.declaration, cx.program.structs[enum]
    assert isinstance(declaration, tree.Variable) and info.symbol
    if declaration.initial:
        number = expressions.constant_integer(cx, declaration.initial)
    else:
        anchor, steps = cx.program.once((enum, "anchors"), declaration, lambda: _anchors(info.scope.symbols))[symbol]
        flags = "flags" in info.symbol.declaration.prefix.attributes
        start = expressions.integer_of(cx, global_variable(cx, anchor), declaration.span) if anchor else int(flags)
        if flags and not start:  # the flag after 0 is 1
            start, steps = 1, steps - 1
        number = start << min(steps, 64) if flags else start + steps
    return cx.builder.make(enum, [expressions.fitting_constant(enum.fields[0].type, number, declaration.span)])


def _anchors(cases: list[Symbol]) -> dict[Symbol, tuple[Symbol | None, int]]:
    """For each case, the last one up to it that has a value, and how far back that is."""
    found: dict[Symbol, tuple[Symbol | None, int]] = {}
    anchor, steps = None, 0
    for case in cases:
        if isinstance(case.declaration, tree.Variable) and case.declaration.initial:
            anchor, steps = case, 0
        found[case] = anchor, steps
        steps += 1
    return found
