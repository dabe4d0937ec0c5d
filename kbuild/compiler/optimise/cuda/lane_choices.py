"""Gives each lane of a warp one of several values, and makes the choices that never change once, before any loop.

lane == 0 ? %k * %a : %k * %b + 4      ->      %k * (lane == 0 ? %a : %b) + (lane == 0 ? 0 : 4)
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.analysis.sites import sites_in
from kbuild.compiler.analysis.uniformity import is_fixed_in
from kbuild.compiler.indices.affine import WORDS, Affines
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, OpKind, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, helper, lane_number

CHOSEN = OpKind("chosen", rules.identity)  # marks the result of a choice, until `with_early_choices`

_Linear = dict[Value, Value]  # the factor of each variable, which follows from the kernel's parameters
_ONE = constant(UINT, 1)  # the variable whose factor is the rest


def by_lane(builder: Builder, values: Sequence[Value]) -> Value:
    """The nth in lane n, and the last in the lanes after that."""
    chosen = values[-1]
    for lane in reversed(range(len(values) - 1)):
        if values[lane] is not values[lane + 1]:
            chosen = builder.select(builder.lt(lane_number(builder), lane + 1), values[lane], chosen)
    return chosen if len(set(values)) == 1 else builder.value(CHOSEN, chosen)


def with_early_choices(kernel: Function) -> Function:
    return _Lifter(kernel).run() if any(op.kind is CHOSEN for op in kernel.body.walk()) else kernel


class _Lifter(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        known: dict[Value, Value] = {}
        in_loops = [op for op, site in sites_in(kernel).items() if op.kind is CHOSEN and site.loops]
        early = {op: self.recompute(op.operands[0], known) for op in in_loops if is_fixed_in(kernel, op.result)}
        pinned = {
            each: helper(self.builder, ACTING, "pinned", (), each.type, each)[0]
            for each in dict.fromkeys(early.values())
        }
        self.lifted = {op: pinned[each] for op, each in early.items()}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return (self.lifted.get(op) or self.get(op.operands[0]),) if op.kind is CHOSEN else super().rewrite(op)


def offset_by_lane(builder: Builder, offsets: Sequence[Value]) -> Value:
    """The same for offsets, which mostly differ only in the strides that multiply their subscripts."""
    affines = Affines()
    forms, total = [_linear(builder, affines, each) for each in offsets], zero(UINT)
    for variable in dict.fromkeys(variable for form in forms for variable in form):
        factor = by_lane(builder, [form.get(variable, zero(UINT)) for form in forms])
        total = builder.add(total, builder.mul(variable, factor))
    return total


def _linear(builder: Builder, affines: Affines, value: Value) -> _Linear:
    def of_atom(atom: Value) -> _Linear:
        if is_fixed_in(builder.function, atom):
            return {_ONE: builder.cast(atom, UINT)}
        product = atom.made_by(ops.MUL) if atom.type in WORDS else None
        for one, other in (product.operands, product.operands[::-1]) if product else ():
            if is_fixed_in(builder.function, other):
                scale = builder.cast(other, UINT)
                return {
                    variable: builder.mul(factor, scale) for variable, factor in _linear(builder, affines, one).items()
                }
        return {builder.cast(atom, UINT): _ONE}

    form = affines.of(value)
    found: _Linear = {_ONE: constant(UINT, form.constant % (1 << 32))}
    for atom, coefficient in form.terms:
        for variable, factor in of_atom(atom).items():
            term = builder.mul(factor, constant(UINT, coefficient % (1 << 32)))
            found[variable] = builder.add(found.get(variable, zero(UINT)), term)
    return found
