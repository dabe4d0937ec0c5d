"""What the builder gives in place of a pure op. No rule here changes a result, not even a zero's sign."""

from __future__ import annotations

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
from kbuild.compiler.ir.types import BOOL, Scalar, Type, has_floats


def simplify(kind: OpKind, operands: tuple[Value, ...], result: Type) -> Value | None:
    """A value that exists already or is constant, and equals the op's result."""
    if kind is ops.EXTRACT:
        return _known_member(operands[0], operands[1], result)
    if kind is ops.MAKE:
        return _known_aggregate(operands, result)
    if kind is ops.SELECT:
        return _known_choice(*operands)
    if kind is ops.DETACH or kind is ops.UNTRACKED:
        return operands[0] if is_constant(operands[0]) or not has_floats(result) else None
    if (kind is ops.CAST or kind is ops.BITCAST) and operands[0].type is result:
        return operands[0]
    if not operands or not isinstance(result, Scalar):
        return None
    if kind is ops.SUM or kind is ops.SCALE:
        nothing = [operand for operand in operands if isinstance(operand, Constant) and operand.number == 0]
        if nothing:
            return zero(result) if kind is ops.SCALE else operands[operands[0] is nothing[0]]
    known = [operand.number for operand in operands if isinstance(operand, Constant)]
    if len(known) == len(operands):
        try:
            number = ops.fold(kind, known, operands[0].type, result)
        except ZeroDivisionError:
            return None  # the evaluator reports it, where the value must be known
        return None if number is None else constant(result, number)
    if known and len(operands) == 2:
        return _identity(kind, operands[0], operands[1], result)
    if kind in (ops.NOT, ops.NEG) and (inner := operands[0].op) and inner.kind is kind:
        return inner.operands[0]
    return None


def _known_member(aggregate: Value, index: Value, result: Type) -> Value | None:
    if isinstance(aggregate, Zero):
        return zero(result)
    if not isinstance(index, Constant) or not 0 <= index.number < types.member_count(aggregate.type):
        return None
    if isinstance(aggregate, ConstantAggregate):
        return aggregate.members[int(index.number)]
    if aggregate.op and aggregate.op.kind is ops.MAKE:
        return aggregate.op.operands[int(index.number)]
    return None


def _known_aggregate(members: tuple[Value, ...], type: Type) -> Value | None:
    if all(map(is_constant, members)):
        return (
            zero(type) if all(member is zero(member.type) for member in members) else ConstantAggregate(type, members)
        )
    whole = members[0].op.operands[0] if members[0].op and members[0].op.kind is ops.EXTRACT else None
    if whole is None or whole.type is not type:
        return None
    reassembled = all(
        member.op and member.op.kind is ops.EXTRACT and member.op.operands == (whole, constant(types.INT, index))
        for index, member in enumerate(members)
    )
    return whole if reassembled else None


def _known_choice(condition: Value, if_true: Value, if_false: Value) -> Value | None:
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
    if right.number == 1 and kind in (ops.MUL, ops.SCALE, ops.DIV):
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
