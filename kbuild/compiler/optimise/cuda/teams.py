"""A kernel with a team of the GPU's threads for each of the user's, which shares its loops over a row.

A team lies along x: some of a warp's lanes, a block, or several blocks. The user's threads lie along y, as rows.
Its lanes do not run in step, so only the first stores outside those loops, and they wait for each other wherever
one may see what another wrote.
"""

from __future__ import annotations

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.accesses import TensorUse
from kbuild.compiler.indices.terms import all_of, number
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Constant, Function, Op, OpKind, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.optimise.cuda.batches import Batch, is_marked
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.row_loops import SHORTEST_ROW, RowLoops, ShareRows, needs_order
from kbuild.compiler.optimise.runs import runs_iterations_whole
from kbuild.compiler.passes.exits import remove_loop_exits
from kbuild.compiler.passes.tidy import tidy

# Of the user's launch, along the attribute's axis: its threads, and those of a block.
EXTENT = OpKind("extent", rules.fixed([], UINT))
USER_BLOCK_SIZE = OpKind("user_block_size", rules.fixed([], UINT))
TEAM_BARRIER = OpKind("team_barrier", rules.fixed([]), ops.BARRIER.effects)


def in_teams(form: Form, loops: RowLoops) -> Function:
    kernel = _InTeams(form, loops).run()
    skipping = {op for op in kernel.body.walk() if is_marked(op) and not runs_iterations_whole(op)}
    return tidy(remove_loop_exits(kernel, skipping.__contains__) if skipping else kernel)


class _InTeams(ShareRows):
    def __init__(self, form: Form, loops: RowLoops) -> None:
        super().__init__(form, loops)
        builder, axes = self.builder, sorted(form.facts.axes)
        self.rank, self.size = (builder.value(kind, attribute=0) for kind in (ops.THREAD_INDEX, ops.BLOCK_SIZE))
        self.waiting = {op for use in form.uses.values() for op in _waiting(form, loops, use)}
        self.index, rest = dict[int, Value](), builder.value(ops.GLOBAL_INDEX, attribute=1)
        for axis in axes:
            extent = builder.value(EXTENT, attribute=axis)
            self.index[axis], rest = rest if axis == axes[-1] else builder.mod(rest, extent), builder.div(rest, extent)

    def hints(self, loop: Op) -> ops.Loop:
        return ops.Loop(batch=Batch(is_apart=True, may_turn=not needs_order(self.reductions[loop])))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.GLOBAL_INDEX:
            return (self.index[op.attribute],)
        if op.kind in ops.LAUNCH:
            size, extent = (builder.value(kind, attribute=op.attribute) for kind in (USER_BLOCK_SIZE, EXTENT))
            if op.kind is ops.BLOCK_SIZE:
                return (size,)
            whole = extent if op.kind is ops.GRID_SIZE else self.index[op.attribute]
            return builder.op(ops.MOD if op.kind is ops.THREAD_INDEX else ops.DIV, whole, size)
        if op in self.waiting:
            builder.op(TEAM_BARRIER)
        if op.kind is ops.STORE and tensor_of(op.operands[0]) and not self.is_shared:
            with builder.when(builder.eq(self.rank, 0)):
                return super().rewrite(op)
        return super().rewrite(op)


def _waiting(form: Form, loops: RowLoops, use: TensorUse) -> set[Op]:
    """The shared loops, and the accesses outside them, that must wait for the team's earlier accesses to a tensor."""
    facts = form.facts
    if not use.written or (use.only_added and use.path not in form.private):
        return set()
    steps = {
        each: next(filter(loops.reductions.__contains__, facts.sites[each.op].loops), each.op) for each in use.accesses
    }
    if all(step is each.op and each.kind != "read" for each, step in steps.items()):
        return set()  # the first lane makes them all
    columns = {facts.by_first_counters(each.subscripts[-1]) for each in steps}
    # One counter alone gives each element to one lane, as long as it always starts at the same place.
    stays_in_lane = len(columns) == 1 and all(
        step in loops.reductions
        and step not in loops.descending
        and all(facts.is_fixed(atom) or atom is step.regions[0].arguments[0] for atom in each.subscripts[-1].atoms)
        and facts.is_fixed(step.operands[0])
        and step.regions[0].arguments[0] in each.subscripts[-1].atoms
        for each, step in steps.items()
    )
    is_one_step = len(set(steps.values())) == 1 and not any(facts.sites[step].loops for step in steps.values())
    return set() if stays_in_lane or is_one_step else set(steps.values())


def from_first_element(form: Form) -> Form:
    """Starts at zero the loops that only skip a row's first elements, so that their accesses can be aligned."""
    stops = {loop.op: form.facts.terms.of(loop.stop) for loop in form.facts.loops.values()}
    late = {loop: stop for loop, stop in stops.items() if stop and _only_skips(form, loop)}
    if not late:
        return form
    are_long = all_of(number(SHORTEST_ROW).at_most(stop) for stop in late.values())
    return form.rewritten(_FromZero(form.kernel, set(late)).run()).assuming(are_long)


def _only_skips(form: Form, loop: Op) -> bool:
    (body,), start = loop.regions, loop.operands[0]
    if loop.kind is not ops.FOR or not (isinstance(start, Constant) and 0 < start.number < SHORTEST_ROW):
        return False
    reads = form.constant_reads

    def is_harmless(op: Op) -> bool:
        if op not in reads:
            return op.kind.is_pure
        *row, column = reads[op].subscripts
        inputs = inputs_of(atom for each in row for atom in each.atoms)
        is_fixed = not any(each in body.arguments or (each.op in reads and each.op in body.ops) for each in inputs)
        return is_fixed and column == form.facts.affines.of(body.arguments[0])

    is_plain = all(map(is_harmless, body.ops[:-1])) and body.ops[-1].kind is ops.CONTINUE
    return is_plain and loop.operands[2] is constant(start.type, 1)


class _FromZero(Rewriter):
    def __init__(self, kernel: Function, loops: set[Op]) -> None:
        super().__init__(kernel, {})
        self.loops = loops

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.loops:
            return super().rewrite(op)
        builder, (old,), (start, *others) = self.builder, op.regions, self.operands(op)
        with builder.inside(self.region_like(old)) as body:
            self.rewrite_all(old.ops[:-1])
            is_early = builder.lt(body.arguments[0], start)
            pairs = zip(body.arguments[1:], self.operands(old.ops[-1]), strict=True)
            builder.op(ops.CONTINUE, *(builder.select(is_early, *pair) for pair in pairs))
        return builder.for_(body, zero(start.type), *others, hints=op.attribute)
