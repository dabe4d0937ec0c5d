"""Chooses the schedules of a kernel that walks along rows. They come before those of choose.py.

Where one thread has a whole row, a team shares it. Where a block or a warp already does, its threads are merged.

- The kept one holds each row in registers, and sums over many rows what they all add to.
- The streaming one takes rows of any length.
- For teams, the kept ragged one and the peeled one are those two for any width and alignment.
- The ragged one, also for teams, moves one element at a time, and takes any strides.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.uniformity import Varies, inputs_of
from kbuild.compiler.indices.accesses import MEMORY_OPS, Access, TensorUse
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.loops import LoopRange
from kbuild.compiler.indices.ranges import MAX_BLOCK
from kbuild.compiler.indices.terms import FALSE, TRUE, Term, all_of, greatest, launch_size, least
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Op
from kbuild.compiler.ir.types import DOUBLE, FLOAT, WARP
from kbuild.compiler.optimise.canonical import cooperates
from kbuild.compiler.optimise.cuda.batches import Batch, is_marked
from kbuild.compiler.optimise.cuda.jamming import across_slots, can_be_jammed
from kbuild.compiler.optimise.cuda.layouts import WIDEST, Layout, dense_layout, strided_layout, with_aliases
from kbuild.compiler.optimise.cuda.peeling import in_peeled_slots
from kbuild.compiler.optimise.cuda.replicas import find_sharing
from kbuild.compiler.optimise.cuda.running_maxima import with_running_maxima
from kbuild.compiler.optimise.cuda.schedule import Rows, Schedule, Team
from kbuild.compiler.optimise.cuda.slots import Slotted, in_slots, step_by_slot
from kbuild.compiler.optimise.cuda.teams import TEAM_BARRIER, from_first_element, in_teams
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.row_loops import SHORTEST_ROW, find_row_loops, iterations_are_apart, recurrences
from kbuild.diagnostics import Note

_MAX_OPS = 4000  # once slots and batches have their copies
_SLOTS_IN_A_BLOCK = 4
_BYTES_IN_FLIGHT = 128  # for each thread
_REGISTER_BYTES = 128 << 10  # half of what a block may have, and so what it may keep
_LONGEST_STEP = 1 << 20
_THREADS_WORTH_MERGING = 1 << 16


class _Walk(NamedTuple):
    """A kernel whose threads walk along rows, with slots."""

    form: Form  # the user's, with all that is assumed
    body: Form
    slots: int
    loops: list[LoopRange]  # over a row, in `form`
    is_team: bool
    is_peeled: bool = False


def row_schedules(form: Form, is_rare: bool) -> tuple[list[Schedule], list[Note]]:
    """The schedules, best first, and what to say of them for `--explain`. A kernel that `is_rare` gets one at most."""
    if schedules := list(_for_teams(form, is_rare)):
        remarks = ["a team of threads shares each loop over a row"]
    else:
        schedules = [] if is_rare else list(_for_blocks(form))
        remarks = [f"each thread does the work of {_SLOTS_IN_A_BLOCK} in its block"] if schedules else []
    for rows in (each.rows for each in schedules if each.rows and each.rows.kept):
        remarks.append("rows stay in registers from one loop to the next, where they fit")
        remarks += [f"`{form.uses[path].name}` is summed in registers over many rows" for path in rows.columns]
    is_serial = not (schedules or cooperates(form.kernel) or "." in form.kernel.name)
    why = "one thread runs this loop over a row, since it carries more than sums, products and extremes"
    notes = [Note(why, loop.span) for loop in recurrences(form)] if is_serial else []
    return schedules, [*notes, *(Note(each, form.kernel.span) for each in remarks)]


def _for_teams(form: Form, is_rare: bool) -> Iterator[Schedule]:
    if cooperates(form.kernel):
        return
    form = from_first_element(form)
    if not (found := find_row_loops(form, SHORTEST_ROW)):
        return
    form = form.assuming(found.condition)
    shared = form.rewritten(in_teams(form, found))
    loops = [form.facts.loops[loop.regions[0].arguments[0]] for loop in found.reductions]
    marks = {op: op.attribute.batch for op in shared.facts.sites if is_marked(op)}
    own = [use for use in form.uses.values() if _walks(use, loops) and not _is_column(form, use, loops, True)]

    @cache
    def walk(slots: int, is_peeled: bool = False) -> _Walk | None:
        if slots > 1 and (is_rare or form.kernel.size() * slots > _MAX_OPS):
            return None
        # With one slot, each loop is a `for` that steps by the team's size already.
        slotted: Slotted | None = Slotted(shared.kernel, TRUE, loops)
        if slots > 1:
            slotted = in_peeled_slots(shared, slots, marks) if is_peeled else in_slots(shared.facts, slots, marks)
        if not slotted or len(slotted.loops) < len(marks):
            return None
        found = _Walk(form.assuming(slotted.condition), form.rewritten(slotted.kernel), slots, loops, True, is_peeled)
        return found if can_be_jammed(slotted.kernel, across_slots(slotted.kernel)) else None

    def widest(uses: list[TensorUse], is_peeled: bool = False) -> _Walk | None:
        slots = min(WIDEST // max((types.layout(use.type.element).size for use in uses), default=WIDEST), 8)
        return walk(1 << slots.bit_length() - 1, is_peeled) if slots > 1 else None

    if (kept := widest(own)) and _gains_by_keeping(kept):
        yield _schedule("kept", kept, True)
    # An add that goes to memory for each row should fill its sectors.
    if streaming := widest(own + [use for use in form.summed if _walks(use, loops)]):
        yield _schedule("streaming", _merged(streaming), False)
    ragged, peeled = walk(1), widest(own, is_peeled=True)
    if peeled and _columns(peeled):  # a thread's columns would change from row to row
        peeled = None
    # An element at a time, loops that only sum are quicker as a stream, in which they can be merged.
    odd = peeled or (ragged if any(use.written for use in own) and not is_rare else None)
    if odd and _gains_by_keeping(odd):
        yield _schedule("kept_ragged", odd, True)
    if peeled:
        yield _schedule("peeled", _merged(peeled), False)
    if ragged:
        # Where it seldom runs, a short batch saves build time.
        yield _schedule("ragged", _merged(ragged), False, longest_batch=2 if is_rare else 4 if peeled else 8)


def _for_blocks(form: Form) -> Iterator[Schedule]:
    dealt = [loop for loop in form.facts.loops.values() if _is_dealt_out(form, loop)]
    if not (dealt or cooperates(form.kernel)) or form.kernel.size() * _SLOTS_IN_A_BLOCK > _MAX_OPS:
        return
    apart = {loop.op: iterations_are_apart(form, loop) for loop in dealt}
    slotted = in_slots(form.facts, _SLOTS_IN_A_BLOCK, {loop: Batch(each != FALSE) for loop, each in apart.items()})
    body, threads = form.rewritten(slotted.kernel), across_slots(slotted.kernel)
    accesses = [each for use in body.uses.values() for each in use.accesses if Varies.SLOT in threads.of(*each.atoms)]
    if _is_bound_by_shared_memory(body, accesses):
        return
    accesses = [each for each in accesses if body.facts.sites[each.op].loops] or accesses
    together = [each for each in accesses if Varies.SLOT not in threads.reached(each.op)]
    wide = [each for each in together if dense_layout(body.uses[each.path], step_by_slot).row]
    if 2 * len(wide) <= len(accesses) or not can_be_jammed(slotted.kernel, threads):
        return
    x, y, z = (launch_size(ops.BLOCK_SIZE, axis) for axis in range(3))
    steps = [step.at_most(_LONGEST_STEP) for loop in slotted.loops if (step := form.facts.terms.of(loop.step))]
    fits = x.is_multiple_of(_SLOTS_IN_A_BLOCK) & (x * y * z).is_multiple_of(_SLOTS_IN_A_BLOCK * WARP)
    condition = all_of([fits, slotted.condition, *steps, *(each for each in apart.values() if each != FALSE)])
    walk = _Walk(form.assuming(condition), body, _SLOTS_IN_A_BLOCK, slotted.loops, False)
    if _gains_by_keeping(walk):
        yield _schedule("kept", walk, True)
    if walk.loops or not _columns(walk):
        yield _schedule("streaming", _merged(walk), False)


def _is_bound_by_shared_memory(form: Form, accesses: list[Access]) -> bool:
    """Whether a loop refills it, or a nest of loops works in it. Merged threads would meet in the same banks."""
    sites = form.facts.sites
    loading = {loop for each in accesses for loop in sites[each.op].loops}
    return any(
        (op.kind is ops.BARRIER and not loading.isdisjoint(site.loops))
        or (op.kind in MEMORY_OPS and origin_of(op.operands[0]) is ops.SHARED and _is_long_nest(site.loops))
        for op, site in sites.items()
    )


def _is_long_nest(loops: Sequence[Op]) -> bool:
    return len(loops) > 1 and not any(op.kind.cooperates for op in loops[-1].regions[0].walk())


def _is_dealt_out(form: Form, loop: LoopRange) -> bool:
    """Whether it starts at a place of the thread's own, and takes steps that leave room for its neighbours."""
    indices, step = set(map(launch_index, inputs_of([loop.start]))), form.facts.terms.of(loop.step)
    is_own = not indices.isdisjoint([(ops.THREAD_INDEX, 0), (ops.GLOBAL_INDEX, 0)])
    is_simple = not any(op.kind.cooperates or op.kind is ops.RETURN or is_loop(op) for op in loop.op.regions[0].walk())
    return is_own and is_simple and step is not None and step.is_multiple_of(_SLOTS_IN_A_BLOCK) != FALSE


def _walks(use: TensorUse, loops: list[LoopRange]) -> bool:
    counters = {loop.counter for loop in loops}
    return any(not counters.isdisjoint(inputs_of(access.atoms)) for access in use.accesses)


def _is_column(form: Form, use: TensorUse, loops: list[LoopRange], is_team: bool) -> bool:
    """Whether all rows reach the same elements of it."""
    inputs = inputs_of(atom for access in use.accesses for atom in access.atoms)
    starts = inputs_of(loop.start for loop in loops if loop.counter in inputs)
    others = (inputs | starts) - {loop.counter for loop in loops} - {*form.kernel.parameters}
    return all(each.op and each.op.kind is ops.THREAD_INDEX and not is_team for each in others)


def _columns(walk: _Walk) -> list[TensorPath]:
    """The tensors to sum over rows. A block can take many rows only if none of its threads returns."""
    if sum(op.kind is ops.RETURN for op in walk.form.facts.sites) > 1:
        return []
    floats = [use for use in walk.form.summed if use.scalar in (FLOAT, DOUBLE)]
    return [use.path for use in floats if _is_column(walk.form, use, walk.loops, walk.is_team)]


def _gains_by_keeping(walk: _Walk) -> bool:
    def passes_over(use: TensorUse) -> int:
        return len({loop for each in use.accesses for loop in walk.body.facts.sites[each.op].loops if is_marked(loop)})

    is_read_again = any(passes_over(use) > 1 for use in walk.body.uses.values() if not use.written)
    return is_read_again or bool(_columns(walk))


def _merged(walk: _Walk) -> _Walk:
    return walk._replace(body=walk.body.rewritten(with_running_maxima(walk.body)))


def _most_threads(walk: _Walk, kept: bool) -> int:
    """In a block. With fewer, each may have more registers."""
    if not walk.is_team or (kept and _columns(walk)):
        return MAX_BLOCK // _SLOTS_IN_A_BLOCK
    return MAX_BLOCK // 2 if kept or walk.slots == 1 else MAX_BLOCK


def _batch_size(walk: _Walk, columns: list[TensorPath], kept: bool) -> int:
    form, body = walk.form, walk.body
    read = [use for use in form.uses.values() if any(each.kind in ("read", "take") for each in use.accesses)]
    held = [use for use in read if not _is_column(form, use, walk.loops, walk.is_team)]
    held += [form.uses[path] for path in columns]
    size = sum(types.layout(use.type.element).size for use in held if _walks(use, walk.loops))
    length = sum(len(list(op.regions[0].walk())) for op in body.facts.sites if is_marked(op))
    room = _REGISTER_BYTES // _most_threads(walk, kept) if kept else _BYTES_IN_FLIGHT
    longest = 4 if walk.is_team and walk.slots > 1 else 16 if kept else 8
    hinted = max((loop.op.attribute.max_iterations or longest for loop in walk.loops), default=1)
    most = min(room // max(size * walk.slots, 1), _MAX_OPS // max(length * walk.slots, 1), longest)
    return min(1 << max(most, 1).bit_length() - 1, longest if walk.is_team else hinted)


def _schedule(name: str, walk: _Walk, kept: bool, longest_batch: int = 16) -> Schedule:
    form, terms, columns = walk.form, walk.form.facts.terms, _columns(walk) if kept else []
    batch, team = min(_batch_size(walk, columns, kept), longest_batch), None
    layouts = {path: _layout(walk.body.uses.get(path, use), walk) for path, use in form.uses.items()}
    form = with_aliases(form, layouts, (use for use in form.uses.values() if not use.written))
    stops = [stop for loop in walk.loops if (stop := terms.of(loop.stop))]
    if walk.is_team:
        waits = any(op.kind is TEAM_BARRIER for op in walk.body.facts.sites)
        most = _most_threads(walk, kept)
        team = Team(greatest(stops), most, not (kept or waits), _rows_with_work(form))
        form = form.assuming(team.width.at_most(most * batch * walk.slots) if kept else TRUE)
    elif kept:
        steps = filter(None, (terms.of(loop.step) for loop in walk.loops))
        form = form.assuming(all_of(stop.at_most(step * batch) for stop, step in zip(stops, steps, strict=True)))
    return Schedule(
        name,
        form,
        layouts,
        tables=[],
        sharing=find_sharing(form.facts, form.summed),
        persistent=bool(columns),
        fewest_threads=0 if team else _THREADS_WORTH_MERGING,
        rows=Rows(walk.body, walk.slots, batch, kept, columns, team),
    )


def _layout(use: TensorUse, walk: _Walk) -> Layout:
    layout, slots = dense_layout(use, step_by_slot), walk.slots
    if slots == 1 or not layout.row:
        return strided_layout(use)
    alignment = min(layout.row * slots & -(layout.row * slots), WIDEST)
    if walk.is_peeled:
        return strided_layout(use)._replace(strides=layout.strides, row=layout.row, likely_alignment=alignment)
    return layout._replace(alignment=alignment, pitch_alignment=alignment)


def _rows_with_work(form: Form) -> dict[int, Term]:
    facts, found = form.facts, dict[int, Term]()
    if any(op.kind is ops.GRID_SIZE for op in facts.sites):  # the variant works that out from the number of rows
        return {}
    acting = [op for op in facts.sites if op.kind.is_observable]
    for index in (op for op in facts.sites if op.kind is ops.GLOBAL_INDEX):
        first, *others = [facts.limits(facts.affines.of(index.result), op) for op in acting] or [[]]
        if limits := [limit for limit in first if all(limit in each for each in others)]:
            found[index.attribute] = least(limits)
    return found
