"""One mode from the other's hand-written derivative, which is linear: call it once for each unit vector."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, Value, constant, is_aggregate, zero
from kbuild.compiler.ir.types import Type

MAX_COMPONENTS = 64


def components(type: Type) -> int:
    if isinstance(type, types.Sequence):
        return type.length * components(type.element)
    return sum(map(components, types.member_types(type))) if is_aggregate(type) else types.has_floats(type)


def _floats(builder: Builder, values: Sequence[Value]) -> Iterator[Value]:
    for value in values:
        if types.has_floats(value.type):
            yield from _floats(builder, builder.members(value)) if is_aggregate(value.type) else [value]


def _filled(builder: Builder, type: Type, floats: Iterator[Value]) -> Value:
    if not types.has_floats(type):
        return zero(type)
    if not is_aggregate(type):
        return builder.cast(next(floats), type)
    return builder.make(type, [_filled(builder, member, floats) for member in types.member_types(type)])


def wanted_ports(function: Function, direction: Direction) -> list[calculus.Port]:
    return calculus.active(calculus.outputs(function) if direction == "fwd" else calculus.inputs(function))


def transposed(function: Function, by_value: Function, direction: Direction) -> Function:
    builder = Builder(calculus.blank_derivative(function, direction))
    count, outputs = len(calculus.inputs(function)), calculus.outputs(function)
    inputs, seeds = builder.function.parameters[:count], builder.function.parameters[count:]
    ports = wanted_ports(function, direction)
    total = sum(components(port.type) for port in ports)
    products = []
    for position in range(total):
        unit = iter([constant(types.FLOAT, index == position) for index in range(total)])
        arguments = [*inputs, *(_filled(builder, port.type, unit) for port in ports)]
        row = calculus.call_derivative(builder, function, "bwd" if direction == "fwd" else "fwd", arguments)
        row = row if direction == "fwd" else row[len(outputs) :]
        terms = [
            builder.arithmetic(ops.SCALE, *pair)
            for pair in zip(_floats(builder, seeds), _floats(builder, row), strict=True)
        ]
        products.append(reduce(partial(builder.arithmetic, ops.SUM), terms) if terms else zero(types.FLOAT))
    found = iter(products)
    results = [_filled(builder, port.type, found) for port in ports]
    if direction == "fwd":
        results[:0] = calculus.unpack(builder, builder.call(by_value, *inputs), len(outputs))
    builder.op(ops.RETURN, *calculus.pack(builder, results))
    return builder.function
