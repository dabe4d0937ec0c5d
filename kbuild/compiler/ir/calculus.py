"""The calling convention of derivatives, which the checker and the differentiator share.

A function's inputs are its `in` and `inout` parameters; its outputs are its result, then its `out` and `inout` ones.
All pass by value. A derivative has the type of its primal, but with `float` in place of each narrower float:

    forward(inputs..., tangents of the active inputs...)   ->  outputs..., tangents of the active outputs...
    backward(inputs..., adjoints of the active outputs...) ->  adjoints of the active inputs...
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from kbuild.compiler.ir import types
from kbuild.compiler.ir.aggregates import converted
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Calculus, Direction, Function, Region, Value, zero
from kbuild.compiler.ir.rewriter import callees
from kbuild.compiler.ir.types import FLOAT, VOID, Array, Derivative, Field, Pointer, Struct, Type


class Port(NamedTuple):
    name: str | None
    type: Type
    derivative: Derivative
    parameter: int | None  # None for the result

    @property
    def active(self) -> bool:
        return self.derivative is Derivative.CARRIED


def calculus_of(function: Function) -> Calculus:
    """A function's `Calculus`. One that the compiler made up takes everything by value, and has no derivative."""
    count = len(function.parameters)
    return function.calculus or Calculus(("in",) * count, (Derivative.LOST,) * count, Derivative.LOST)


def _ports(function: Function, *modes: str) -> list[Port]:
    calculus, found = calculus_of(function), []
    for index, (parameter, mode) in enumerate(zip(function.parameters, calculus.modes, strict=True)):
        if mode in modes:
            type = parameter.type.pointee if mode != "in" and isinstance(parameter.type, Pointer) else parameter.type
            found.append(Port(parameter.name, type, calculus.parameters[index], index))
    return found


def inputs(function: Function) -> list[Port]:
    return _ports(function, "in", "inout")


def outputs(function: Function) -> list[Port]:
    result = Port("result", function.result, calculus_of(function).result, None)
    written = _ports(function, "out", "inout")
    return written if function.result is VOID else [result, *written]


def active(ports: list[Port]) -> list[Port]:
    return [port for port in ports if port.active]


class _Bundle(Struct):
    pass


@cache
def bundle(*members: Type) -> Type:
    """The type in which a function returns values of these types."""
    if len(members) < 2:
        return members[0] if members else VOID
    return _Bundle("Results", tuple(Field(f"_{index}", type, Derivative.CARRIED) for index, type in enumerate(members)))


@cache
def derivative_type(type: Type) -> Type:
    """The type in which its derivatives are carried. Sums and products of narrow ones would stall or overflow."""
    if isinstance(type, Array):
        return types.array(derivative_type(type.element), type.length)
    if isinstance(type, _Bundle):
        return bundle(*map(derivative_type, types.member_types(type)))
    if isinstance(type, Struct):
        fields = tuple(field._replace(type=derivative_type(field.type)) for field in type.fields)
        return type if fields == type.fields else Struct(f"d_{type}", fields)
    scalar = types.scalar_of(type)
    return types.with_scalar(type, FLOAT) if scalar and scalar.is_float and scalar.bits < FLOAT.bits else type


@cache
def diff_tensor(element: Type) -> Struct:
    """A type with the layout of `DiffTensorView<element>`, for the kernels that the compiler makes."""
    holder = Struct("AtomicAdd", (Field("diff", types.tensor(derivative_type(element))),))
    fields = Field("primal", types.tensor(element)), Field("diff", holder)
    return Struct(f"DiffTensorView<{element}>", fields, types.Role.DIFF_TENSOR)


def no_derivative(type: Type) -> Value:
    """The derivative of a constant of this type."""
    return zero(derivative_type(type))


def widened(builder: Builder, derivative: Value) -> Value:
    """A derivative that came with the type of its primal, in the type that it is carried in."""
    return converted(builder, derivative, derivative_type(derivative.type))


def pack(builder: Builder, values: Sequence[Value]) -> Sequence[Value]:
    """The operands of the `return`."""
    return [builder.make(bundle(*(value.type for value in values)), values)] if len(values) > 1 else values


def unpack(builder: Builder, results: Sequence[Value], count: int) -> list[Value]:
    return builder.members(results[0]) if count > 1 else list(results)


def call_derivative(
    builder: Builder, function: Function, direction: Direction, arguments: Sequence[Value]
) -> list[Value]:
    results = builder.call(derivative(function, direction), *arguments)
    return unpack(builder, results, len(_signature(function, direction)[1]))


def _signature(function: Function, direction: Direction) -> tuple[list[Port], list[Port]]:
    def derivatives(ports: list[Port]) -> list[Port]:
        return [port._replace(name=f"d_{port.name}", type=derivative_type(port.type)) for port in active(ports)]

    given, made = inputs(function), outputs(function)
    if direction == "fwd":
        return given + derivatives(given), made + derivatives(made)
    return given + derivatives(made), derivatives(given)


def blank_derivative(function: Function, direction: Direction) -> Function:
    """A function with the signature of that derivative, and an empty body."""
    given, made = _signature(function, direction)
    calculus = Calculus(("in",) * len(given), tuple(port.derivative for port in given), Derivative.CARRIED, True, True)
    calculus.seeded_with_zeros = direction == "fwd" or len(active(outputs(function))) > 1
    return Function(
        f"{function.name}.{direction}",
        Region(*(Value(port.type, port.name) for port in given)),
        bundle(*(port.type for port in made)),
        function.kind,
        span=function.span,
        calculus=calculus,
        derived_from=(function, direction),
    )


def derivative(function: Function, direction: Direction) -> Function:
    """The one function that stands for this derivative. The differentiator fills in its body."""
    assert function.calculus
    if direction not in function.calculus.derivatives:
        function.calculus.derivatives[direction] = blank_derivative(function, direction)
    return function.calculus.derivatives[direction]


def awaited_primals(functions: Iterable[Function]) -> list[Function]:
    """Those whose derivatives are yet to be made, and are called by the functions or by hand-written derivatives."""
    return [primal for function in _with_derivatives(functions) for primal in _primal_if_awaited(function)]


def hand_written_derivatives(functions: Iterable[Function]) -> list[Function]:
    """Those that the functions, or their derivatives, may come to call."""
    return [custom for function in _with_derivatives(functions) for custom in calculus_of(function).custom.values()]


def _primal_if_awaited(function: Function) -> list[Function]:
    return [function.derived_from[0]] if function.derived_from and not function.body.terminator else []


def _with_derivatives(functions: Iterable[Function]) -> list[Function]:
    """The functions, and all that they or their derivatives are made from."""
    pending, found = list(functions), dict[Function, None]()
    for function in pending:
        if function not in found:
            found[function] = None
            pending += [*_primal_if_awaited(function), *callees(function), *calculus_of(function).custom.values()]
    return list(found)
