"""Works out `active_mask` for CUDA, whose own `__activemask()` gives whichever lanes happen to run together.

    if %c {                                 %taken = wave_ballot %mask, %c
      %lanes = active_mask           =>     if %c {
      wave_reduce %lanes, %x                  wave_reduce %taken, %x
    }                                       }

The mask starts as the lanes that exist. Lanes vote wherever they may diverge before a wave op, and a loop carries the
mask of those still in it. A mask that the user gives is cut down to the lanes that are here, as on the CPU.
"""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.collectives import ALL_LANES, place_in_block
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import TRUE, Constant, Function, Op, Region, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.passes.exits import Exits, hoist_loop_exits, open_counted_loops
from kbuild.compiler.passes.warp_barriers import converge_barriers


def is_wave_op(op: Op) -> bool:
    return op.kind.cooperates and op.kind not in ops.BARRIERS


def add_lane_masks(kernel: Function, has_whole_warps: bool = False) -> Function:
    """The kernel, with an explicit mask for each wave op. Those must all be in its own body."""
    kernel, waves = converge_barriers(kernel), OpSearch(is_wave_op)

    def may_diverge(loop: Op) -> bool:
        return waves(loop) and not all(isinstance(bound, Constant) for bound in loop.operands[:3])

    return _Masks(hoist_loop_exits(open_counted_loops(kernel, may_diverge), waves), waves, has_whole_warps).run()


class _Masks(Rewriter):
    def __init__(self, kernel: Function, waves: OpSearch, has_whole_warps: bool) -> None:
        super().__init__(kernel, {})
        self.waves = waves
        self.exits = Exits()
        self.mask = ALL_LANES if has_whole_warps else self._existing_lanes()
        self.loop: Op | None = None  # the nearest one, if it holds wave ops

    def run(self) -> Function:
        self._track(self.original.body.ops, needed_at_end=False)
        return self.builder.function

    def _existing_lanes(self) -> Value:
        builder = self.builder
        rank, count = place_in_block(builder)
        from_this_warp_on = builder.sub(count, builder.arithmetic(ops.AND, rank, ~31))
        return builder.named(builder.sub(builder.value(ops.SHL, constant(UINT, 1), from_this_warp_on), 1), "lanes")

    def _track(self, old_ops: list[Op], needed_at_end: bool) -> None:
        """Copy a region's ops, keeping `mask` right for as long as something will read it."""
        last = len(old_ops) if needed_at_end else max((i for i, op in enumerate(old_ops) if self.waves(op)), default=-1)
        for index, op in enumerate(old_ops):
            self.builder.span = op.span
            if op.kind is ops.IF and (self.waves(op) or (index < last and self.exits.of(op))):
                self._branch(op, needed_after=index < last)
            else:
                self.rewrite_all([op])
                if index < last and op.regions and ops.RETURN in self.exits.of(op):
                    self._drop_returned_lanes()

    def _drop_returned_lanes(self) -> None:
        # A vote does not wait for threads that have exited, and they count as false.
        self.mask = self._vote(TRUE)

    def _vote(self, condition: Value) -> Value:
        return self.builder.named(self.builder.value(ops.WAVE_BALLOT, self.mask, condition), "lanes")

    def _branch(self, op: Op, needed_after: bool) -> None:
        builder, condition, before = self.builder, self.get(op.operands[0]), self.mask
        staying = [index for index, arm in enumerate(op.regions) if arm.ops[-1].kind is ops.YIELD]
        masks = [before, before]
        if self.waves(op) or len(staying) == 1:
            taken = self._vote(condition)
            masks = [taken, builder.named(builder.value(ops.XOR, before, taken), "lanes")]
        arms = []
        for old, mask in zip(op.regions, masks, strict=True):
            self.mask = mask
            with builder.inside(Region()) as arm:
                self._track(old.ops, needed_at_end=False)
            arms.append(arm)
        builder.span = op.span
        self._define(op.results, builder.if_(condition, *arms))
        self.mask = masks[staying[0]] if len(staying) == 1 else before
        if needed_after and any(ops.RETURN in self.exits.of_all(op.regions[index].ops) for index in staying):
            self._drop_returned_lanes()

    def _define(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        for result, value in zip(old, new, strict=False):
            self.values[result] = self.builder.named(value, result.name)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.ACTIVE_MASK:
            return (self.mask,)
        if is_wave_op(op):
            asked, *others = self.operands(op)
            mask = asked if asked is self.mask else builder.value(ops.AND, asked, self.mask)
            return builder.op(op.kind, mask, *others, attribute=op.attribute)
        if self.loop and (op.kind is ops.CONTINUE or (op.kind is ops.BREAK and self.loop.kind is ops.FOR)):
            return builder.op(op.kind, *self.operands(op), self.mask)
        if not is_loop(op):
            return super().rewrite(op)
        outer = self.loop, self.mask
        self.loop = op if self.waves(op) else None
        results = self._loop(op) if self.loop else super().rewrite(op)
        self.loop, self.mask = outer
        return results

    def _loop(self, op: Op) -> tuple[Value, ...]:
        builder, initial = self.builder, [*self.operands(op), self.mask]
        self.mask = Value(UINT, "lanes")
        with builder.inside(Region(*self.region_like(op.regions[0]).arguments, self.mask)) as body:
            self._track(op.regions[0].ops, needed_at_end=True)
        builder.span = op.span
        if op.kind is ops.FOR:
            return builder.for_(body, *initial, hints=op.attribute)[:-1]
        return builder.loop(body, *initial, hints=op.attribute)
