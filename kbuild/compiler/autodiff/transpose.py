"""One mode from the other's hand-written derivative, which is linear: call it once for each unit vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.autodiff import partials
from kbuild.compiler.autodiff.activity import Activity, spread
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.aggregates import floats_in
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, Op, Value, constant, is_aggregate, zero
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import Role, Type

MAX_COMPONENTS = 64
_WITH_SIDE_EFFECTS = (*ops.ATOMICS, ops.ACCUMULATE, ops.DIFF_STORE, ops.SHARED, ops.STATIC, ops.PRINT)


def _float_count(type: Type) -> int:
    if isinstance(type, types.Sequence):
        return type.length * _float_count(type.element)
    return sum(map(_float_count, types.member_types(type))) if is_aggregate(type) else types.has_floats(type)


def _filled(builder: Builder, type: Type, floats: Iterator[Value]) -> Value:
    if not types.has_floats(type):
        return zero(type)
    if not is_aggregate(type):
        return builder.cast(next(floats), type)
    return builder.make(type, [_filled(builder, member, floats) for member in types.member_types(type)])


def _wanted_ports(function: Function, direction: Direction) -> list[calculus.Port]:
    return calculus.active(calculus.outputs(function) if direction == "fwd" else calculus.inputs(function))


def _has_side_effects(op: Op) -> bool:
    """Whether it changes more than variables."""
    stores_to_tensor = op.kind is ops.STORE and tensor_of(op.operands[0]) is not None
    return stores_to_tensor or op.kind in _WITH_SIDE_EFFECTS or op.kind.cooperates


def is_possible(function: Function, direction: Direction, complete: Callable[[Function], None]) -> bool:
    described = calculus.calculus_of(function)
    (other,) = described.custom.values()
    parts = [part for parameter in function.parameters for part in types.contained_types(parameter.type)]
    if (
        sum(_float_count(port.type) for port in _wanted_ports(function, direction)) > MAX_COMPONENTS
        or any(types.has_role(part, Role.DIFF_TENSOR) for part in parts)
        or described.derivatives.get(direction) in reachable([other])
    ):
        return False
    complete(other)
    return not any(_has_side_effects(op) for each in reachable([other]) for op in each.body.walk())


def is_linear(derivative: Activity, seeds: Sequence[Value]) -> bool:
    """Whether nothing that comes from the seeds is compared, or scales a derivative."""
    seeded = spread(dict.fromkeys(seeds), derivative.flows)
    for op in derivative.prepared.body.walk():
        formulas = [formula for operand, formula in partials.dependencies(op) if operand in seeded]
        factors = [value for formula in formulas for value in partials.inputs(op, formula)]
        is_step = op.kind in ops.ORDERINGS or "0" in op.kind.partials[:1]
        if any(each in seeded for each in (op.operands if is_step else factors)):
            return False
    return True


def _finished(builder: Builder, primal: Function, by_value: Function, derivatives: list[Value]) -> Function:
    """Ends the derivative by returning these derivatives; a forward one returns the primal's outputs first."""
    outputs: list[Value] = []
    if builder.function.derived_from == (primal, "fwd"):
        inputs = builder.function.parameters[: len(calculus.inputs(primal))]
        outputs = calculus.unpack(builder, builder.call(by_value, *inputs), len(calculus.outputs(primal)))
    builder.op(ops.RETURN, *calculus.pack(builder, outputs + derivatives))
    return builder.function


def with_zeros(function: Function, by_value: Function, direction: Direction) -> Function:
    """The derivative of a function that the user says has none."""
    builder = Builder(calculus.blank_derivative(function, direction))
    zeros = [calculus.no_derivative(port.type) for port in _wanted_ports(function, direction)]
    return _finished(builder, function, by_value, zeros)


def transposed(function: Function, by_value: Function, direction: Direction) -> Function:
    builder = Builder(calculus.blank_derivative(function, direction))
    count, outputs = len(calculus.inputs(function)), calculus.outputs(function)
    inputs, seeds = builder.function.parameters[:count], builder.function.parameters[count:]
    ports = _wanted_ports(function, direction)
    total = sum(_float_count(port.type) for port in ports)
    products = []
    for position in range(total):
        unit = iter([constant(types.FLOAT, index == position) for index in range(total)])
        arguments = [*inputs, *(_filled(builder, calculus.derivative_type(port.type), unit) for port in ports)]
        row = calculus.call_derivative(builder, function, "bwd" if direction == "fwd" else "fwd", arguments)
        row = row if direction == "fwd" else row[len(outputs) :]
        terms = [
            builder.arithmetic(ops.SCALE, *pair)
            for pair in zip(floats_in(builder, seeds), floats_in(builder, row), strict=True)
        ]
        products.append(reduce(partial(builder.arithmetic, ops.SUM), terms) if terms else zero(types.FLOAT))
    found = iter(products)
    derivatives = [_filled(builder, calculus.derivative_type(port.type), found) for port in ports]
    return _finished(builder, function, by_value, derivatives)
