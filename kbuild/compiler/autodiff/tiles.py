"""The derivatives of the ops on tiles. Each is made of the same ops, so it too runs on the tensor cores.

    %y = layer W, %x      ->      %dx += layer [transposed] W, %dy;  add_to_layer W.grad, %dy, %x

A derivative is rounded to the factors' type before it is multiplied, as in torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce

from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.autodiff.derivation import Derivation
from kbuild.compiler.ir import calculus, ops, tiles, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.calculus import derivative_type, no_derivative
from kbuild.compiler.ir.nodes import Function, Op, OpKind, Value, constant, pointee, zero
from kbuild.compiler.ir.tiles import as_elements, corner_of, rearranged, sheet_of, tile_of
from kbuild.compiler.ir.types import INT, VOID, Tile, Use, has_floats

DERIVED = (ops.MAP, ops.LAYER, ops.BIAS, ops.MULTIPLY, ops.FLIP)

# Given the op that makes a corner in a DiffTensorView, and what to read at a corner: that, among the view's tangents.
ReadTangents = Callable[[Op, Callable[[Value], Value]], Value]


def added(builder: Builder, one: Value, other: Value) -> Value:
    """The sum of two derivatives, which are scalars or tiles."""
    if zero(one.type) in (one, other):
        return other if one is zero(one.type) else one
    return builder.lift(partial(builder.value, ops.SUM), one, other)


def tangent_of(mode: Derivation, op: Op, tangent: Callable[[Value], Value], read_tangents: ReadTangents) -> Value:
    builder, result = mode.builder, derivative_type(op.result.type)
    if op.kind is ops.MAP:
        given = op.operands[1:]
        tangents = [tangent(each) for each in given if has_floats(each.type)]
        call = partial(calculus.call_derivative, builder, op.attribute, "fwd")
        return builder.map(result, lambda *scalars: call(scalars)[-1], *map(mode.get, given), *tangents)
    if op.kind is ops.FLIP:
        return tiles.flip(builder, tangent(op.operands[1]), result)
    if op.kind is ops.MULTIPLY:
        _, a, b, c = op.operands
        total, factor = tangent(c), tile_of(a).element
        for varied in filter(mode.varied.__contains__, dict.fromkeys([a, b])):
            pair = [
                as_elements(builder, tangent(each), factor) if each is varied else mode.get(each) for each in (a, b)
            ]
            total = tiles.multiply(builder, pair[0], pair[1], total)
        return total

    def applied(corner: Value, *given: Value) -> Value:
        attribute = op.attribute if given else ops.TileOp(types.with_scalar(result, _scalar_at(corner)))
        found = builder.value(op.kind, corner, *given, attribute=attribute)
        return calculus.widened(builder, found)

    terms = [no_derivative(op.result.type)]
    if corner_of(op).kind is ops.DIFF_ELEMENT:
        terms.append(read_tangents(op, lambda corner: applied(corner, *mode.operands(op)[1:])))
    for x in filter(mode.varied.__contains__, op.operands[1:]):
        terms.append(applied(mode.get(op.operands[0]), as_elements(builder, tangent(x), tile_of(x).element)))
    return reduce(partial(added, builder), terms)


def _scalar_at(corner: Value) -> types.Scalar:
    scalar = pointee(corner)
    assert isinstance(scalar, types.Scalar)
    return scalar


def adjoints_of(
    mode: Derivation, op: Op, adjoint: Value, complete: Callable[[Function], None]
) -> Iterator[tuple[Value, Value]]:
    """A term for each operand that carries a derivative. It also adds to the gradient of a view that the op reads."""
    builder = mode.builder
    if op.kind is ops.MAP:
        yield from _through_map(mode, op, adjoint, complete)
    elif op.kind is ops.FLIP:
        yield op.operands[1], tiles.flip(builder, adjoint, derivative_type(op.operands[1].type))
    elif op.kind is ops.MULTIPLY:
        yield from _through_product(mode, op, adjoint)
    elif op.kind is ops.BIAS:
        _add_to_gradient(mode, op, ops.ADD_TO_BIAS, adjoint)
    else:
        corner, x = mode.operands(op)
        rounded, is_transposed = as_elements(builder, adjoint, tile_of(x).element), op.attribute.is_transposed
        _add_to_gradient(mode, op, ops.ADD_TO_LAYER, *((x, rounded) if is_transposed else (rounded, x)))
        if op.operands[1] in mode.varied:
            yield op.operands[1], tiles.layer(builder, corner, rounded, tile_of(x).length, not is_transposed)


def _add_to_gradient(mode: Derivation, read: Op, kind: OpKind, *factors: Value) -> None:
    if corner_of(read).kind is ops.DIFF_ELEMENT:
        view, *subscripts = mode.operands(corner_of(read))
        with mode.gradient_element(view, subscripts) as corner:
            mode.builder.op(kind, corner, *factors, attribute=ops.TileOp(VOID))


def _through_map(
    mode: Derivation, op: Op, adjoint: Value, complete: Callable[[Function], None]
) -> Iterator[tuple[Value, Value]]:
    builder, backward = mode.builder, calculus.derivative(op.attribute, "bwd")
    calculus.calculus_of(backward).seeded_with_zeros = True
    complete(backward)
    # What the derivative does not read need not be kept, nor even computed.
    read = operands_in(backward.body.ops)
    pairs = zip(op.operands[1:], backward.parameters, strict=False)
    given = [mode.get(operand) if parameter in read else zero(parameter.type) for operand, parameter in pairs]
    call = partial(calculus.call_derivative, builder, op.attribute, "bwd")
    for position, operand in enumerate(each for each in op.operands[1:] if has_floats(each.type)):
        if operand in mode.varied:
            model = operand.type if isinstance(operand.type, Tile) else adjoint.type
            term = builder.map(model, lambda *scalars, at=position: call(scalars)[at], *given, adjoint)
            yield operand, term if isinstance(operand.type, Tile) else _sum_of_elements(builder, term)


def _sum_of_elements(builder: Builder, tile: Value) -> Value:
    type = tile_of(tile)
    total = builder.variable(type.element, "total", zero(type.element))
    with builder.counting(constant(INT, type.length), "index", hints=ops.Loop(unroll=0)) as index:
        builder.store(total, builder.value(ops.SUM, builder.load(total), builder.extract(tile, index)))
    return builder.load(total)


def _through_product(mode: Derivation, op: Op, adjoint: Value) -> Iterator[tuple[Value, Value]]:
    builder, (_, a, b, c) = mode.builder, op.operands
    rounded = as_elements(builder, adjoint, tile_of(a).element)
    yield c, adjoint
    for operand, factors in ((a, (None, b)), (b, (a, None))):
        if operand in mode.varied:
            left, right = (
                rearranged(builder, mode.get(each) if each else rounded, use, transposes=bool(each))
                for each, use in zip(factors, (Use.MatrixA, Use.MatrixB), strict=True)
            )
            sheet = sheet_of(operand.type)
            nothing = zero(types.tile(tile_of(adjoint).element, sheet._replace(use=Use.MatrixAccumulator)))
            yield operand, rearranged(builder, tiles.multiply(builder, left, right, nothing), sheet.use)
