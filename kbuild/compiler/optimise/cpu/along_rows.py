"""Takes four turns at a time of a loop in which each thread walks along a row of its own, so rows.py can join them.

for %j in 0..%n { %t[%i, %j] }    ->    for %j in 0..%n - %n % 4 by 4 { %t[%i, %j] ... %t[%i, %j + 3] }
                                        for %j in the rest { %t[%i, %j] }
"""

from __future__ import annotations

from kbuild.compiler.analysis.affine import Affines, subscript_form
from kbuild.compiler.analysis.threads import Threads, Varies
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.cpu.rows import LONGEST

_MAX_OPS = 80


class UnrollAlongRows(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.threads = Threads(kernel, lambda op: op.kind is ops.LOAD)
        self.affines = Affines()

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is not ops.FOR or not self._walks_along_rows(op):
            return super().rewrite(op)
        builder, (old,), (start, stop, step, *carried) = self.builder, op.regions, self.operands(op)
        spare = builder.mod(builder.cast(builder.sub(stop, start), UINT), LONGEST)
        middle = builder.select(builder.lt(start, stop), builder.sub(stop, builder.cast(spare, stop.type)), start)
        with builder.inside(Region(*(Value(each.type, each.name) for each in old.arguments))) as body:
            counter, *passed = body.arguments
            for turn in range(LONGEST):
                self.values.update(zip(old.arguments, [builder.add(counter, turn), *passed], strict=True))
                self.rewrite_all(old.ops[:-1])
                passed = self.operands(old.ops[-1])
            builder.op(ops.CONTINUE, *passed)
        partial = builder.for_(body, start, middle, constant(step.type, LONGEST), *carried)
        return builder.for_(self.rewrite_region(old), middle, stop, step, *partial)

    def _walks_along_rows(self, loop: Op) -> bool:
        (body,), step = loop.regions, loop.operands[2]
        inner = list(body.walk())
        return (
            step in (constant(INT, 1), constant(UINT, 1))
            and len(inner) <= _MAX_OPS
            and not any(op.kind in (ops.FOR, ops.LOOP, ops.BARRIER, ops.RETURN) for op in inner)
            and list(loop_exits(body)) == body.ops[-1:]
            and any(op.kind is ops.TENSOR_ELEMENT and self._is_along_row(op, body.arguments[0]) for op in inner)
        )

    def _is_along_row(self, element: Op, counter: Value) -> bool:
        *outer, last = element.operands[1:] or [counter]
        form = subscript_form(self.affines, last)
        if abs(form.coefficient(counter)) != 1:
            return False
        # Where only the last subscript varies, and by one from thread to thread, lanes are contiguous as they are.
        apart = [atom for atom, factor in form.terms if factor != 1 or not atom.op or atom.op.operands]
        return bool(self.threads.of(*outer, *apart) & Varies.X)
