"""Constant folding and identities for the builder. No rule here changes a result, not even a zero's sign."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import (
    FALSE,
    TRUE,
    Constant,
    ConstantAggregate,
    OpKind,
    Value,
    Zero,
    constant,
    is_constant,
    zero,
)
from kbuild.compiler.ir.types import BOOL, Pointer, Scalar, Type, has_floats


def simplify(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    """A value that exists already or is constant, and equals the op's result."""
    if kind in _RULES:
        return _RULES[kind](kind, operands, result)
    for operand in operands:
        if type(operand) is Constant:
            return _with_constants(kind, operands, result)
    return None


def only_member(value: Value) -> Value | None:
    """The scalar that a tile is known to have everywhere."""
    if not isinstance(value.type, types.Tile):
        return None
    if isinstance(value, Zero):
        return zero(value.type.element)
    made = value.op.operands if value.op and value.op.kind is ops.MAKE else ()
    members = value.members if isinstance(value, ConstantAggregate) else made
    return members[0] if len(set(members)) == 1 else None


def _with_constants(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    known = [operand.number for operand in operands if type(operand) is Constant]
    if not known or not isinstance(result, Scalar):
        return None
    if len(known) < len(operands):
        return _identity(kind, operands[0], operands[1], result) if len(operands) == 2 else None
    try:
        number = ops.fold(kind, known, operands[0].type, result)
    except ZeroDivisionError:
        return None  # the evaluator reports it, where the value must be known
    return None if number is None else constant(result, number)


def _conversion(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    (value,) = operands
    earlier = value.made_by(ops.BITCAST) if isinstance(value.type, Pointer) else None
    if earlier and earlier.operands[0].type is result:
        return earlier.operands[0]
    return value if value.type is result else _with_constants(kind, operands, result)


def _without_derivative(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    return operands[0] if is_constant(operands[0]) or not has_floats(result) else None


def _on_derivatives(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    for operand, other in (operands, operands[::-1]):
        if isinstance(operand, Constant) and operand.number == 0:
            return zero(result) if kind is ops.SCALE else other
    return _with_constants(kind, operands, result)


def _own_inverse(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    inner = operands[0].op
    return inner.operands[0] if inner and inner.kind is kind else _with_constants(kind, operands, result)


def _known_member(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    aggregate, index = operands
    if isinstance(aggregate, Zero):
        return zero(result)
    if not isinstance(index, Constant) or not 0 <= index.number < types.member_count(aggregate.type):
        return None
    if isinstance(aggregate, ConstantAggregate):
        return aggregate.members[int(index.number)]
    if aggregate.op and aggregate.op.kind is ops.MAKE:
        return aggregate.op.operands[int(index.number)]
    return None


def _known_aggregate(kind: OpKind, members: tuple[Value, ...], type: Type) -> Value | None:
    if all(map(is_constant, members)):
        is_zero = all(member is zero(member.type) for member in members)
        return zero(type) if is_zero else ConstantAggregate(type, members)
    whole = members[0].op.operands[0] if members[0].op and members[0].op.kind is ops.EXTRACT else None
    if whole is None or whole.type is not type:
        return None
    reassembled = all(
        member.op and member.op.kind is ops.EXTRACT and member.op.operands == (whole, constant(types.INT, index))
        for index, member in enumerate(members)
    )
    return whole if reassembled else None


def _known_choice(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    condition, if_true, if_false = operands
    if isinstance(condition, Constant):
        return if_true if condition.number else if_false
    if if_true is TRUE and if_false is FALSE:
        return condition
    return if_true if if_true is if_false else None


def _identity(kind: OpKind, left: Value, right: Value, type: Scalar) -> Value | None:
    if isinstance(left, Constant) and kind in (ops.ADD, ops.MUL, ops.SCALE, ops.AND, ops.OR, ops.XOR):
        left, right = right, left
    if not isinstance(right, Constant):
        return None
    if kind is ops.NE and right is FALSE:
        return left
    if right.number == 1 and kind in (ops.MUL, ops.SCALE, ops.DIV, ops.POW):
        return left
    if type.is_float:
        return None
    if right.number == 0:
        if kind in (ops.ADD, ops.SUB, ops.OR, ops.XOR, ops.SHL, ops.SHR):
            return left
        return right if kind in (ops.MUL, ops.AND) else None
    if type is BOOL:
        return left if kind is ops.AND else right if kind is ops.OR else None
    return None


_RULES: dict[OpKind, Callable[[OpKind, tuple[Value, ...], Type], Value | None]] = {
    ops.EXTRACT: _known_member,
    ops.MAKE: _known_aggregate,
    ops.SELECT: _known_choice,
    **dict.fromkeys([ops.CAST, ops.BITCAST], _conversion),
    **dict.fromkeys([ops.DETACH, ops.UNTRACKED], _without_derivative),
    **dict.fromkeys([ops.SUM, ops.SCALE], _on_derivatives),
    **dict.fromkeys([ops.NOT, ops.NEG], _own_inverse),
}
