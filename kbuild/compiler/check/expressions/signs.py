"""Warns where C's conversions turn a number that is meant to be negative into a large unsigned one.

`size()` is unsigned, so the obvious ways to write padding meet them. Others, such as `uint(i) < n`, rely on them.
"""

from __future__ import annotations

from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import Argument
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Value
from kbuild.compiler.ir.types import Scalar, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span

_CURE = "make the unsigned value an `int`, as in `int(x.size(0))`"


def _is(kind: str, type: Type | None) -> bool:
    return isinstance(type, Scalar) and type.kind == kind


def check_lower_bound(cx: Context, name: str, arguments: list[Argument], result: Type, span: Span) -> None:
    """For a call of the library's `max` or `clamp`."""
    if name not in ("max", "clamp") or len(arguments) < 2 or not _is("uint", result):
        return
    value, bound = arguments[:2]
    if _is("int", value.type) and not isinstance(value.entity, Constant):
        if isinstance(bound.entity, Constant) and bound.entity.number == 0:
            cx.warn(f"this `{name}` is unsigned, so a negative value counts as a large one, and not as 0", span, _CURE)


def check_conversion(cx: Context, value: Value, target: Type | None, span: Span) -> None:
    is_negated = value.op is not None and value.op.kind is ops.NEG and _is("uint", value.type)
    if is_negated and target and types.has_floats(target):
        cx.warn(f"a negated `{value.type}` is a large positive number", span, _CURE)


def check_loop_test(cx: Context, loop: tree.Loop, test: Value) -> None:
    """For a counter that starts at a negated value, and is compared as unsigned."""
    comparison, condition = test.op, loop.condition
    if not (comparison and comparison.kind in (ops.LT, ops.LE) and _is("uint", comparison.operands[0].type)):
        return
    conversion = comparison.operands[0].op
    if not (conversion and conversion.kind is ops.CAST and isinstance(condition, tree.Binary)):
        return
    for counter in loop.initial:
        if isinstance(counter, tree.Variable) and isinstance(condition.left, tree.Name):
            is_negated = isinstance(counter.initial, tree.Unary) and counter.initial.operator == "-"
            if is_negated and counter.name == condition.left.name:
                message = f"this comparison is unsigned, so the loop does not run if `{counter.name}` starts below 0"
                cx.warn(message, condition.span, _CURE)
