"""Sums over the warp what its lanes add to one place in shared memory, as the reverse of a broadcast load does.

    atomic add tile[%j][0], %a;  atomic add tile[%j][1], %b      ->      add_together<0, 1> tile[%j][0], [%a, %b]

A float add to shared memory is a loop of compare-and-swap, which lanes with one address would take in turn.
"""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.uniformity import Varies, among_threads
from kbuild.compiler.indices.accesses import locate
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import DOUBLE, FLOAT, VOID, WARP
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, helper
from kbuild.compiler.passes.tidy import tidy


def sum_shared_adds(kernel: Function, is_merged: bool = False) -> Function:
    """The same object if it has no such add. A warp that `is_merged` runs several of the user's, which add alike."""
    adds = [op for op in kernel.body.walk() if op.kind is ops.ATOMIC and _is_shared_add(op)]
    if not adds:
        return kernel
    used, threads = {each for op in kernel.body.walk() for each in op.operands}, among_threads(kernel)
    affines = Affines()

    def is_likely_shared(atom: Value) -> bool:
        """A reversed loop's counter varies with the loop's length, which most lanes agree on."""
        is_length = atom.op is not None and atom.op.kind in (ops.SELECT, ops.MIN, ops.LOOP)
        return not threads.of(atom) & Varies.X or is_length or is_merged

    unread = {op for op in adds if op.result not in used}
    chosen = {op for op in unread if all(map(is_likely_shared, locate(op.operands[0]).offset(affines, 1)[0].atoms))}
    return tidy(_Summer(kernel, chosen, unread).run()) if chosen else kernel


def _is_shared_add(op: Op) -> bool:
    return op.attribute is ops.ADD and op.result.type in (FLOAT, DOUBLE) and origin_of(op.operands[0]) is ops.SHARED


class _Summer(Rewriter):
    def __init__(self, kernel: Function, chosen: set[Op], unread: set[Op]) -> None:
        """`unread` has all the adds to shared memory that give nothing, and so may come in any order."""
        super().__init__(kernel, {})
        self.chosen, self.unread, self.affines = chosen, unread, Affines()
        # The adds that are still to be made, by their base; each with its distance from that.
        self.waiting: dict[tuple[Value, Affine, types.Type], list[tuple[int, Op]]] = {}

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        for op in old_ops:
            if op in self.chosen:
                location = locate(op.operands[0])
                offset, _ = location.offset(self.affines, 1)
                key = location.root, offset._replace(constant=0), op.result.type
                self.waiting.setdefault(key, []).append((offset.constant, op))
                continue
            if self._must_follow(op):
                self._send()
            super().rewrite_all([op])

    def _must_follow(self, op: Op) -> bool:
        """Whether it may need the adds to have been made."""
        if op.kind is ops.LOAD:
            return origin_of(op.operands[0]) not in (ops.VARIABLE, ops.TENSOR_ELEMENT, ops.SHARED) or any(
                locate(op.operands[0]).root is root for root, _, _ in self.waiting
            )
        return not (op.kind.is_pure or op in self.unread)

    def _send(self) -> None:
        builder, waiting, self.waiting = self.builder, self.waiting, {}
        for (_, _, type), adds in waiting.items():
            for start in range(0, len(adds), WARP):
                (first, op), *_ = batch = adds[start : start + WARP]
                terms = builder.make(types.array(type, len(batch)), [self.get(each.operands[1]) for _, each in batch])
                distances = tuple(distance - first for distance, _ in batch)
                helper(builder, ACTING, "add_together", distances, VOID, self.get(op.operands[0]), terms)
