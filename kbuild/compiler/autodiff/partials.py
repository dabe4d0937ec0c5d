"""Builds the partial derivatives that the op table states. Both modes use them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cache, reduce

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.calculus import derivative_type
from kbuild.compiler.ir.nodes import Op, OpKind, Value, constant

_OPERATORS: dict[type[ast.AST], OpKind] = {ast.Add: ops.ADD, ast.Sub: ops.SUB, ast.Mult: ops.MUL, ast.Div: ops.DIV}
_OPERATORS |= {ast.Eq: ops.EQ, ast.Lt: ops.LT, ast.LtE: ops.LE, ast.Gt: ops.GT, ast.And: ops.AND, ast.Or: ops.OR}


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def dependencies(op: Op) -> Iterator[tuple[Value, str]]:
    """Each operand that the result varies with, and the formula."""
    return (
        (operand, formula) for operand, formula in zip(op.operands, op.kind.partials, strict=False) if formula != "0"
    )


def partial(builder: Builder, op: Op, formula: str, primal: Callable[[Value], Value]) -> Value:
    """The partial, in the type of derivatives. `primal` gives what stands here for an operand, or for the result."""
    scalar = derivative_type(op.result.type)
    named = dict(zip("xyz", op.operands, strict=False)) | {"r": op.result}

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
            case ast.Call(func=ast.Name(id=name)):
                return builder.value(ops.BUILT_INS[name], *map(build, node.args))
        raise AssertionError(f"cannot read {formula}")

    return build(_parsed(formula))
