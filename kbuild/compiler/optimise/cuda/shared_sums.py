"""Sums over the warp what its lanes add to one place in shared memory, as the reverse of a broadcast load does.

    atomic add tile[%j][0], %a;  atomic add tile[%j][1], %b      ->      add_together<0, 1> tile[%j][0], [%a, %b]

A float add to shared memory is a loop of compare-and-swap, which lanes with one address would take in turn. Where
the address moves with a long loop that only adds, each lane starts at an iteration of its own instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.uniformity import Varies, among_threads, inputs_of
from kbuild.compiler.indices.accesses import locate
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.collectives import own_lane
from kbuild.compiler.ir.control import carried, is_stepped, max_trip_count
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import DOUBLE, FLOAT, UINT, VOID, WARP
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
    rotated = {op for op in kernel.body.walk() if _may_rotate(op, chosen, unread)}
    chosen -= {op for loop in rotated for op in loop.regions[0].ops}
    return tidy(_Summer(kernel, chosen, unread, rotated).run()) if chosen or rotated else kernel


def _may_rotate(loop: Op, chosen: set[Op], unread: set[Op]) -> bool:
    """Whether it is a loop that only adds, and whose lanes would not meet if each began at an iteration of its own."""
    if loop.kind is not ops.FOR or carried(loop) or is_stepped(loop) or not WARP <= max_trip_count(loop) < math.inf:
        return False
    (body,), (start, stop, step) = loop.regions, loop.operands
    if not isinstance(stop, Constant) or start is not zero(start.type) or step is not constant(step.type, 1):
        return False
    added = {locate(op.operands[0]).root for op in body.ops if op in unread}

    def is_order_free(op: Op) -> bool:
        if op.kind is ops.LOAD:
            return origin_of(op.operands[0]) in (ops.SHARED, ops.VARIABLE) and locate(op.operands[0]).root not in added
        return op.kind.is_pure or op.kind is ops.CONTINUE or op in unread

    own = [op for op in body.ops if op in chosen]
    return (
        bool(own)
        and all(map(is_order_free, body.ops))
        and all(body.arguments[0] in inputs_of(op.operands[:1]) for op in own)
    )


def _is_shared_add(op: Op) -> bool:
    return op.attribute is ops.ADD and op.result.type in (FLOAT, DOUBLE) and origin_of(op.operands[0]) is ops.SHARED


class _Summer(Rewriter):
    def __init__(self, kernel: Function, chosen: set[Op], unread: set[Op], rotated: set[Op]) -> None:
        """`unread` has all the adds to shared memory that give nothing, and so may come in any order."""
        super().__init__(kernel, {})
        self.chosen, self.unread, self.affines = chosen, unread, Affines()
        self.rotated = {loop.regions[0]: loop.operands[1] for loop in rotated}  # with their lengths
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

    def rewrite_region(self, old: Region) -> Region:
        if old not in self.rotated:
            return super().rewrite_region(old)
        builder, (counter,) = self.builder, old.arguments
        with builder.inside(self.region_like(old)) as new:
            shifted = builder.add(builder.cast(new.arguments[0], UINT), own_lane(builder))
            self.values[counter] = builder.cast(
                builder.mod(shifted, builder.cast(self.rotated[old], UINT)), counter.type
            )
            self.rewrite_all(old.ops)
        return new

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
