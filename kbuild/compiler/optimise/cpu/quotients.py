"""Divides once for a group, where the dividend rises by one from lane to lane and the divisor is the same for all.

    %t[%k / %n, %k % %n]      ->      %q = lane_zero(%k) / %n
                                      if all lanes have that quotient { %t[%q, %k - %q * %n] } else { as before }

It serves inside loops and beside barriers, where segments.py cannot cut the threads up beforehand.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.indices.affine import Affines
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.terms import MAX_INDEX
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.cpu.lane_strides import LANE_ZERO, LaneStrides
from kbuild.compiler.optimise.scalar_accesses import is_access
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.fission import cooperates

_MOST_LANES = 16  # of any instruction set, and a multiple of the others
_MOST_COPIED = 250  # ops, in a whole kernel
_SMALL = 1 << 16


def with_shared_quotients(kernel: Function, strides: LaneStrides) -> tuple[Function, LaneStrides]:
    """The kernel's groups must start at multiples of the number of lanes."""
    if not any(_splits_a_run(op, strides) for op in kernel.body.walk()):
        return kernel, strides
    divided = remove_dead_code(_SharedQuotients(kernel, strides).run(), Effects())
    found = LaneStrides(divided)
    # Copying a loop's exits can hide that its counter still rises by one.
    is_sound = all(found.of(op.operands[0]) == 1 for op in divided.body.walk() if op.kind is LANE_ZERO)
    return (divided, found) if is_sound else (kernel, strides)


def _splits_a_run(op: Op, strides: LaneStrides) -> bool:
    if op.kind not in (ops.DIV, ops.MOD) or op.result.type not in (INT, UINT):
        return False
    dividend, divisor = op.operands
    is_short = isinstance(divisor, Constant) and divisor.number < _MOST_LANES
    return strides.of(dividend) == 1 and strides.uniform(divisor) and not is_short


class _SharedQuotients(Rewriter):
    def __init__(self, kernel: Function, strides: LaneStrides) -> None:
        super().__init__(kernel, {})
        self.strides, self.affines, self.cooperates = strides, Affines(), OpSearch(cooperates)
        self.shared: set[tuple[Value, ...]] = set()  # the operands whose quotient is known here to be one for all lanes
        self.may_test, self.budget = True, _MOST_COPIED

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        old_ops = list(old_ops)
        for at, op in enumerate(old_ops):
            if self._needs_test(op) and self._can_copy(old_ops[at:]):
                super().rewrite_all(old_ops[:at])
                return self._both_ways(old_ops[at:])
        return super().rewrite_all(old_ops)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if is_access(op):
            subscripts = tuple(each.substitute(self.get) for each in op.attribute.subscripts)
            return builder.op(op.kind, *self.operands(op), attribute=op.attribute._replace(subscripts=subscripts))
        if not (_splits_a_run(op, self.strides) and (op.operands in self.shared or self._is_aligned(op))):
            return super().rewrite(op)
        dividend, divisor = self.operands(op)
        quotient = builder.div(builder.value(LANE_ZERO, dividend), divisor)
        return (quotient if op.kind is ops.DIV else builder.sub(dividend, builder.mul(quotient, divisor)),)

    def _is_aligned(self, division: Op) -> bool:
        """Whether no group can straddle a multiple of the divisor, as for `thread / 32`."""
        dividend, divisor = division.operands
        form = self.affines.of(dividend)
        steps = [step for atom, step in form.terms if launch_index(atom) != (ops.THREAD_INDEX, 0)]
        if not isinstance(divisor, Constant):
            return False
        if any(each % _MOST_LANES for each in (divisor.number, form.constant, *steps)):
            return False
        is_small = all(atom.made_by(ops.THREAD_INDEX) and 0 < step < _SMALL for atom, step in form.terms)
        return dividend.type is UINT or (is_small and 0 <= form.constant < _SMALL)  # negative numbers round upwards

    def _needs_test(self, op: Op) -> bool:
        is_open = self.may_test and _splits_a_run(op, self.strides) and op.operands not in self.shared
        return is_open and not self._is_aligned(op)

    def _can_copy(self, rest: Sequence[Op]) -> bool:
        size = sum(1 for op in rest for _ in op.walk())
        if size > self.budget or any(map(self.cooperates, rest)):
            return False
        self.budget -= size
        return True

    def _both_ways(self, rest: Sequence[Op]) -> None:
        builder, division, end = self.builder, rest[0], rest[-1]
        dividend, divisor = self.operands(division)
        first, width = builder.cast(builder.value(LANE_ZERO, dividend), UINT), builder.cast(divisor, UINT)
        is_plain = builder.and_(builder.lt(first, MAX_INDEX - _MOST_LANES), builder.lt(0, builder.cast(divisor, INT)))
        fits = builder.and_(is_plain, builder.lt(builder.add(builder.mod(first, width), _MOST_LANES - 1), width))
        with builder.inside(Region()) as shared:
            self.shared.add(division.operands)
            self.rewrite_all(rest)
            self.shared.remove(division.operands)
        with builder.inside(Region()) as apart:
            self.may_test = False
            self.rewrite_all(rest)
            self.may_test = True
        results = builder.if_(fits, shared, apart)
        if end.kind is ops.YIELD:
            builder.op(ops.YIELD, *results)
