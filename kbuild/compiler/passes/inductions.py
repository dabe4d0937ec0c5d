"""Leaves a counted loop with one induction variable, of 32 bits where its bounds have no more.

    for 0, int64(%n), 1, %a (%j, %k) { use %j, %k;  continue %k + 2 }
    ->  for 0, %n, 1 (%j) { use int64(%j), %a + 2 * %j }

A second counter, such as that of a `Random`'s draws, would otherwise tie each iteration to the one before.
"""

from __future__ import annotations

from kbuild.compiler.indices.affine import Affines
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, exits_by, origins_through_branches
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64, Scalar, Type
from kbuild.compiler.passes.tidy import tidy


def with_one_counter(function: Function) -> Function:
    rewriter = _Inductions(function)
    return tidy(rewriter.run()) if rewriter.loops else function


def _narrowed(bound: Value, type: Type) -> Value | None:
    """The same number in that type, if the bound is a constant that fits or was cast from it."""
    assert isinstance(type, Scalar)
    if isinstance(bound, Constant):
        return constant(type, bound.number) if bound.number in integer_range(type) else None
    cast = bound.made_by(ops.CAST)
    return cast.operands[0] if cast and cast.operands[0].type is type else None


def _counter_type(loop: Op) -> Type:
    counter, bounds = loop.regions[0].arguments[0], loop.operands[:2]
    narrower = (UINT, INT) if counter.type is INT64 else (UINT,) if counter.type is UINT64 else ()
    return next((type for type in narrower if all(_narrowed(bound, type) for bound in bounds)), counter.type)


def _steps(loop: Op, affines: Affines) -> dict[int, int]:
    """What every iteration adds to a carried integer, by its position, where that is a constant."""
    found = {}
    for at, value in enumerate(carried(loop) if not exits_by(loop, ops.BREAK) else ()):
        if value.type in (INT, UINT):
            following = origins_through_branches(end.operands[at] for end in exits_by(loop, ops.CONTINUE))
            forms = set(map(affines.of, following))
            if len(forms) == 1 and (form := forms.pop()).terms == ((value, 1),) and form.constant:
                found[at] = form.constant
    return found


class _Inductions(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function, {})
        affines = Affines()
        self.loops: dict[Op, tuple[Type, dict[int, int]]] = {}
        for op in function.body.walk():
            if op.kind is ops.FOR and op.operands[2] is constant(op.operands[2].type, 1) and not op.attribute.test:
                type, steps = _counter_type(op), _steps(op, affines)
                if steps or type is not op.operands[0].type:
                    self.loops[op] = type, steps

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.loops:
            return super().rewrite(op)
        builder, (type, steps), (old,) = self.builder, self.loops[op], op.regions
        start, stop = (self.get(_narrowed(bound, type) or bound) for bound in op.operands[:2])
        initial = self.operands(op)[3:]

        def after(iterations: Value, at: int) -> Value:
            first = initial[at]
            return builder.add(first, builder.mul(builder.cast(iterations, first.type), steps[at]))

        counter = Value(type, old.arguments[0].name)
        with builder.inside(Region(counter, *self.region_like(old).arguments[1:])) as body:
            self.values[old.arguments[0]] = builder.cast(counter, old.arguments[0].type)
            self.values |= {carried(op)[at]: after(builder.sub(counter, start), at) for at in steps}
            self.rewrite_all(old.ops)
        builder.span = op.span
        results = list(builder.for_(body, start, stop, constant(type, 1), *initial, hints=op.attribute))
        for at in steps:
            results[at] = after(builder.select(builder.lt(start, stop), builder.sub(stop, start), zero(type)), at)
        return tuple(results)
