"""The kernel as it is where a flat index is split, and a group of neighbours, such as four, lies within one row.

    %t[%i / %n, %i % %n]      ->      %row = (group_start %i) / %n;  if the group is in it { %t[%row, %i - %row * %n] }

They then share one division, and their columns follow each other. The result is right only where its one `if` is taken,
so it serves as the interior of a tiled variant and no more.
"""

from __future__ import annotations

from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.indices.affine import materialise
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import axes_behind, global_axis
from kbuild.compiler.indices.terms import Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, constant
from kbuild.compiler.ir.types import BOOL, INT, UINT
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.passes.tidy import tidy

_LONG_ROW = 1024


def _is_division(op: Op) -> bool:
    return op.kind in (ops.DIV, ops.MOD) and op.result.type in (INT, UINT)


def in_groups(kernel: Function, group: int, axis: int) -> Function:
    divisions = [op for op in kernel.body.walk() if _is_division(op)]
    if not any(axis in axes_behind(op.operands[:1]) for op in divisions):
        return kernel
    return _Splitter(kernel, group, axis).split(divisions) or kernel


def shared_divisors(facts: Facts) -> list[Term]:
    """The sizes that groups divide by in such a kernel, as far as the host can tell them."""
    divisions = [op for op in facts.sites if op.kind is ops.DIV]
    shared = [
        op
        for op in divisions
        if any(each.op and each.op.kind is ops.GROUP_START for each in facts.affines.of(op.operands[0]).atoms)
    ]
    return [size for op in shared if (size := facts.terms.of(op.operands[1]))]


class _Splitter(CanonicalSums):
    def __init__(self, kernel: Function, group: int, axis: int) -> None:
        super().__init__(kernel, {})
        self.group, self.axis = group, axis
        self.threads = Uniformity(kernel, lambda op: False)
        self.assumed: Value = constant(BOOL, True)
        self.sharing: set[Op] = set()  # the divisions that `assumed` covers
        self.assuming = True

    def split(self, divisions: list[Op]) -> Function | None:
        builder = self.builder
        for op in divisions:
            if Varies.TIME not in self.threads.of(op.result):
                self.early(op.result)
        if not self.sharing:
            return None
        self.assuming = False
        with builder.when(self.assumed):
            self.rewrite_all(self.original.body.ops[:-1])
        builder.op(ops.RETURN)
        return tidy(builder.function)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if _is_division(op) and (self.assuming or op in self.sharing) and (row := self._row(op)):
            if op.kind is ops.DIV:
                return (row,)
            index, size = self.operands(op)
            column = self.affines.of(self.builder.sub(index, self.builder.mul(row, size)))
            return (materialise(self.builder, column, index.type),)
        return super().rewrite(op)

    def _row(self, division: Op) -> Value | None:
        builder, (index, size) = self.builder, self.operands(division)
        if Varies.TIME in self.threads.of(division.result) or self.threads.of(division.operands[1]):
            return None
        form = self.affines.of(index)
        own = [atom for atom, step in form.terms if step == 1 and global_axis(atom) == self.axis]
        rest = {atom: step for atom, step in form.terms if atom not in own}
        if len(own) != 1 or self.axis in axes_behind(rest):
            return None
        # Most warps would have a group that is cut in two.
        is_aligned = not any(step % self.group for step in (form.constant, *rest.values()))
        if isinstance(size, Constant) and (size.number % self.group or not is_aligned) and size.number < _LONG_ROW:
            return None
        if form.constant % self.group and not isinstance(size, Constant):
            return None
        terms = (builder.value(ops.GROUP_START, own[0], attribute=self.group), 1), *rest.items()
        start = materialise(builder, form._replace(terms=terms), index.type)
        row = builder.div(start, size)
        if self.assuming:
            self.sharing.add(division)
            last = builder.add(builder.cast(builder.sub(start, builder.mul(row, size)), UINT), self.group - 1)
            fits = builder.and_(builder.lt(0, size), builder.lt(last, builder.cast(size, UINT)))
            self.assumed = builder.and_(self.assumed, builder.and_(fits, builder.lt(-1, builder.cast(start, INT))))
        return row
