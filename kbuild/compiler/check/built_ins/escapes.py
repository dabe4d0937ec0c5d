"""The ways out of Slang: `__target_switch`, `__intrinsic_asm`, `__requirePrelude` and `printf`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

from kbuild.compiler.check.built_ins import c_maths
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import NO_VALUE, Address, Argument, Invocation, Silent, Unknown, argument, describe
from kbuild.compiler.check.expressions import conversions, expressions, members
from kbuild.compiler.check.statements import statements, switches
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import scalars_in
from kbuild.compiler.ir.nodes import Region, Value
from kbuild.compiler.ir.types import DOUBLE, INT, INT64, UINT, UINT64, VOID, Pointer, Scalar, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import error

_TARGET_LABELS: dict[Literal["cuda", "cpu"], str] = {"cuda": "cuda", "cpu": "cpp"}
MAX_PRINTED = 32

_PLACEHOLDER = re.compile(r"\$(?:\[(\d+)]|([TSN*]?)(\d+)|G(\d+))")
_CONVERSION = re.compile(r"%(?:([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(?:hh|h|ll|l|z)?([diuoxXcfFeEgGaAsp])|(%))?")


def target_switch(cx: Context, node: tree.Switch) -> None:
    """Checks a `__target_switch`, but only its cases for CUDA and the CPU: the others may use what kbuild lacks."""
    cases = {label.name if isinstance(label, tree.Name) else None: case for case in node.cases for label in case.labels}
    arms = []
    outer = cx.target
    for target, label in _TARGET_LABELS.items():
        case = cases.get(label) or cases.get(None)
        cx.target = target if label in cases else outer
        with cx.builder.inside(Region()) as arm:
            if case:
                switches.execute_alone(cx, case)
            else:
                cx.at(node.span)
                cx.builder.op(ops.UNAVAILABLE, attribute=f"this `__target_switch` has no `{label}` or `default` case")
                cx.builder.op(ops.UNREACHABLE)
        arms.append(arm)
    cx.target = outer
    cx.at(node.span)
    _add_switch(cx, arms)


def _add_switch(cx: Context, arms: list[Region]) -> None:
    ends = [cx.builder.close(arm) for arm in arms]
    cx.builder.op(ops.TARGET_SWITCH, regions=tuple(arms))
    if all(end.kind is not ops.YIELD for end in ends):
        cx.builder.op(ops.UNREACHABLE)


def asm(cx: Context, node: tree.Asm) -> None:
    """Checks `__intrinsic_asm`, which stands for the rest of its function. Its value is the function's result."""
    if cx.checking_generic or isinstance(cx.result, Unknown):
        raise Silent
    originals = cx.builder.function.parameters
    operands = [
        original
        if isinstance(original.type, Pointer) and isinstance(now, Address) and now.pointer is original
        else members.loaded(cx, now)
        for original, now in zip(originals, cx.parameters, strict=True)
    ]
    generic_arguments = [each if isinstance(each, Type) else int(each.number) for each in cx.generic_arguments]
    counts = len(operands), len(generic_arguments)
    extras = []
    for given in expressions.operands(cx, node.arguments):
        if given.value is None:
            generic_arguments.append(expressions.as_type(cx, given.entity, given.span))
            extras.append(f"$G{len(generic_arguments) - 1}")
        else:
            operands.append(given.value)
            extras.append(f"${len(operands) - 1}")

    def checked(match: re.Match[str]) -> str:
        extra, _, parameter, generic = match.groups()
        limit = len(extras) if extra else counts[0] if parameter else counts[1]
        if len(match[0]) > 8 or int(extra or parameter or generic) >= limit:
            raise error(f"`{match[0]}` refers to nothing here", node.span)
        return extras[int(extra)] if extra else match[0]

    result = VOID if cx.initialises else cx.result
    text = ops.Text(_PLACEHOLDER.sub(checked, node.text), result, cx.target, (), tuple(generic_arguments))

    def add(text: ops.Text) -> None:
        results = cx.builder.op(ops.TEXT, *operands, attribute=text)
        if results:
            cx.builder.op(ops.RETURN, *results)
        else:
            statements.leave(cx)

    if text.target == "cuda" and c_maths.is_plain(text.template, [result, *(each.type for each in operands)]):
        _on_both_targets(cx, add, text, text._replace(target="cpu", preludes=("#include <math.h>",)))
    else:
        add(text)


def _on_both_targets(cx: Context, add: Callable[[ops.Text], None], *texts: ops.Text) -> None:
    arms = []
    for text in texts:
        with cx.builder.inside(Region()) as arm:
            add(text)
        arms.append(arm)
    _add_switch(cx, arms)


def require_prelude(cx: Context, call: Invocation) -> Value:
    text = ops.Text("", VOID, cx.target, (_string(call.exactly(1)[0]),))

    def add(text: ops.Text) -> None:
        cx.builder.op(ops.TEXT, attribute=text)

    if text.target == "cuda" and c_maths.is_header(text.preludes[0]):
        _on_both_targets(cx, add, text, text._replace(target="cpu"))
    else:
        add(text)
    return NO_VALUE


def _string(given: Argument) -> str:
    if not isinstance(given.entity, str):
        raise error(f"expected a string literal, found {describe(given.entity)}", given.span)
    return given.entity


def printf(cx: Context, call: Invocation) -> Value:
    """Checks `printf`, converting each argument to what its format needs, so that a mismatch cannot read garbage."""
    format = call.arguments[0] if call.arguments else call.exactly(1)[0]
    rest = iter(call.arguments[1:])
    operands: list[Value] = []

    def rewritten(match: re.Match[str]) -> str:
        flags, letter, percent = match.groups()
        given = next(rest, None) if letter else None
        if given is None:
            if not percent:
                cx.warn(f"`{match[0]}` is printed as it stands", format.span, "it needs a conversion and an argument")
            return "%%" if percent else f"%{match[0]}"
        if letter == "s":
            return _string(given).replace("%", "%%")
        value = expressions.loaded(cx, given)
        scalars = scalars_in(cx.builder, value) if types.scalar_of(value.type) else [value]
        type = _printed_type(letter, scalars[0].type)
        operands.extend(conversions.cast(cx, argument(each, given.span), type) for each in scalars)
        conversion = "%#llx" if letter == "p" else f"%{flags}{'ll' if type in (INT64, UINT64) else ''}{letter}"
        return " ".join([conversion] * len(scalars))

    text = _CONVERSION.sub(rewritten, _string(format))
    extra = next(rest, None)
    if extra:
        cx.warn("the format has no `%` for this argument", extra.span)
    if len(operands) > MAX_PRINTED:
        raise error(
            f"CUDA prints at most {MAX_PRINTED} numbers at once, not {len(operands)}", call.span, "split the call"
        )
    cx.builder.op(ops.PRINT, *operands, attribute=text)
    return NO_VALUE


def _printed_type(letter: str, given: Type) -> Scalar:
    if letter in "fFeEgGaA":
        return DOUBLE
    wide = letter == "p" or (letter != "c" and isinstance(given, Scalar) and given.bits == 64)
    signed, unsigned = (INT64, UINT64) if wide else (INT, UINT)
    return signed if letter in "dic" else unsigned
