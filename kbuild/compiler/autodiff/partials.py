"""Builds the partial derivatives that the op table states. Both modes use them."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cache, reduce
from math import isnan

from kbuild.compiler.autodiff.overflow import IN_DIVISOR, PARTIAL_IN_DIVISOR
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.calculus import derivative_type
from kbuild.compiler.ir.collectives import is_active_mask
from kbuild.compiler.ir.nodes import Constant, Op, OpKind, Value, constant

_OPERATORS: dict[type[ast.AST], OpKind] = {ast.Add: ops.ADD, ast.Sub: ops.SUB, ast.Mult: ops.MUL, ast.Div: ops.DIV}
_OPERATORS |= {ast.Eq: ops.EQ, ast.Lt: ops.LT, ast.LtE: ops.LE, ast.Gt: ops.GT, ast.And: ops.AND, ast.Or: ops.OR}
# The same as the table's, but with no need of the result.
_BESIDE_A_NUMBER = {ops.MAX: "0.5 if x == y else 1 if x > y else 0", ops.MIN: "0.5 if x == y else 1 if x < y else 0"}


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def is_collective(op: Op) -> bool:
    return op.kind in ops.TRANSPOSES


def dependencies(op: Op) -> list[tuple[Value, str]]:
    """Each operand that the result varies with, and the formula."""
    if is_collective(op):
        return [(op.operands[combined(op)], ops.COMBINER_PARTIALS[op.attribute])]
    if op.kind is ops.EXP and op.attribute == IN_DIVISOR:
        return [(op.operands[0], PARTIAL_IN_DIVISOR)]
    if op.kind in _BESIDE_A_NUMBER and isinstance(last := op.operands[1], Constant) and not isnan(last.number):
        return [(op.operands[0], _BESIDE_A_NUMBER[op.kind])]
    return [(each, formula) for each, formula in zip(op.operands, op.kind.partials, strict=False) if formula != "0"]


def combined(op: Op) -> int:
    """The position of the operand that a collective combines."""
    return 0 if op.kind in ops.BLOCK_COLLECTIVES else 1


def _named(op: Op) -> dict[str, Value]:
    operands = op.operands[combined(op) :] if is_collective(op) else op.operands
    return dict(zip("xyz", operands, strict=False)) | {"r": op.result}


def inputs(op: Op, formula: str) -> list[Value]:
    """The primal values that the formula needs."""
    named = _named(op)
    return [named[node.id] for node in ast.walk(_parsed(formula)) if isinstance(node, ast.Name) and node.id in named]


def across(builder: Builder, kind: OpKind, op: Op, value: Value, primal: Callable[[Value], Value]) -> Value:
    """`value` through the sum of that kind, among the threads of the collective `op`."""
    operands = [
        value if at == combined(op) else builder.value(ops.ACTIVE_MASK) if is_active_mask(each) else primal(each)
        for at, each in enumerate(op.operands)
    ]
    return builder.value(kind, *operands, attribute=op.attribute and ops.ADD)


def partial(builder: Builder, op: Op, formula: str, primal: Callable[[Value], Value]) -> Value:
    """The partial, in the type of derivatives. `primal` gives what stands here for an operand, or for the result."""
    scalar = derivative_type(op.result.type)
    named = _named(op)

    def build(node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=int() | float() as number):
                return constant(scalar, number)
            case ast.Name():
                return builder.cast(primal(named[node.id]), scalar)
            case ast.UnaryOp():
                return builder.value(ops.NEG, build(node.operand))
            case ast.BinOp():
                return builder.value(_OPERATORS[type(node.op)], build(node.left), build(node.right))
            case ast.Compare():
                return builder.value(_OPERATORS[type(node.ops[0])], build(node.left), build(node.comparators[0]))
            case ast.BoolOp():
                return reduce(builder.and_ if isinstance(node.op, ast.And) else builder.or_, map(build, node.values))
            case ast.IfExp():
                return builder.select(build(node.test), build(node.body), build(node.orelse))
            case ast.Call(func=ast.Name(id="total")):
                return across(builder, op.kind, op, build(node.args[0]), primal)
            case ast.Call(func=ast.Name(id=name)):
                return builder.value(ops.BUILT_INS[name], *map(build, node.args))
        raise AssertionError(f"cannot read {formula}")

    return build(_parsed(formula))
