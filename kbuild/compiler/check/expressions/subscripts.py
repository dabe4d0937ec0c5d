"""`base[index]`: array types, elements, rows, pointers, tensors and users' subscripts."""

from __future__ import annotations

from kbuild.compiler.check.built_ins import matrix_layout, tensors
from kbuild.compiler.check.built_ins.built_in_types import array_of, storable
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import (
    Address,
    Argument,
    EmptyArray,
    Entity,
    Overloads,
    Place,
    Template,
    Unsized,
    describe,
)
from kbuild.compiler.check.expressions import calls, conversions, expressions, members, overloads
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Constant, Value
from kbuild.compiler.ir.types import INT, INT64, Pointer, Sequence, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import error


def subscript(cx: Context, node: tree.Index) -> Entity:
    with expressions.or_else_checking(cx, node.indices):
        base = expressions.evaluate(cx, node.base)
    if isinstance(base, Type | Template):
        element = storable(cx, expressions.as_type(cx, base, node.base.span), node.base.span)
        if len(node.indices) > 1:
            raise error("an array has one length", node.span, "write `T[rows][columns]`")
        return (
            array_of(cx, element, expressions.constant_integer(cx, node.indices[0]), node.span)
            if node.indices
            else Unsized(element)
        )
    if not isinstance(base, Value | Place):
        raise error(f"{describe(base)} takes no subscript", node.span)
    indices = expressions.operands(cx, node.indices)
    cx.at(node.span)
    if _has_own_subscript(cx, base, indices, node):
        return members.accessed(cx, base, "[]", indices, node.span)
    methods = members.find(cx, base.type, "operator[]")
    if methods:
        return calls.apply(cx, Overloads("operator[]", [methods], base), indices, node.span)
    if tensors.method_names(base.type):
        return tensors.element(cx, members.loaded(cx, base), indices, node.span)
    if isinstance(base.type, EmptyArray):
        if not cx.unreachable and all(isinstance(each.entity, Constant) for each in indices):
            raise error(f"`{base.type}` has no elements", node.span)
        return Address(cx.builder.variable(base.type.element))
    if not isinstance(base.type, Sequence | Pointer):
        help = "pass it to a kernel with `__dispatch_kernel`" if cx.is_instance(base.type, "TorchTensor") else None
        raise error(f"`{base.type}` takes no subscript", node.span, help)
    if len(indices) != 1:
        help = (
            "write `a[i][j]`" if isinstance(base.type, Sequence) and isinstance(base.type.element, Sequence) else None
        )
        raise error(f"`{base.type}` takes one subscript", node.span, help)
    index = _integer(cx, indices[0])
    if isinstance(base.type, Pointer):
        pointer = cx.builder.value(ops.OFFSET, members.loaded(cx, base), cx.builder.cast(index, INT64))
        return matrix_layout.dereference(cx, pointer)
    if isinstance(index, Constant) and not 0 <= index.number < base.type.length:
        if not cx.unreachable:
            raise error(f"index {index.number} is outside `{base.type}`", indices[0].span)
        return members.part(cx, base, 0)
    return members.part(cx, base, index)


def _has_own_subscript(cx: Context, base: Value | Place, indices: list[Argument], node: tree.Index) -> bool:
    """Whether a user's subscript applies. On a type that has a built-in one too, it must fit closely."""
    declared = members.accessors(cx, base.type, "[]")
    if not declared or not (isinstance(base.type, Sequence) or tensors.method_names(base.type)):
        return bool(declared)
    match = overloads.best(cx, Overloads("[]", [declared], base), indices, node.span)
    return match is not None and match.cost < overloads.CLOSE_FIT


def _integer(cx: Context, given: Argument) -> Value:
    if given.type in rules.INTEGERS:
        return conversions.unwrapped(cx, given, INT)
    return conversions.convert(cx, given, INT)
