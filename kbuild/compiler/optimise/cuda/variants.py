"""Applies a schedule to its kernel. Nothing is chosen here but how each group of accesses is best done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import axis
from kbuild.compiler.indices.terms import MAX_INDEX, Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.ir.types import WARP
from kbuild.compiler.optimise.cuda.accesses import LowerForCuda
from kbuild.compiler.optimise.cuda.batches import in_batches, with_loads_ahead
from kbuild.compiler.optimise.cuda.bundles import Bundle
from kbuild.compiler.optimise.cuda.column_sums import with_column_sums
from kbuild.compiler.optimise.cuda.combine import Combine, uniformity_of
from kbuild.compiler.optimise.cuda.fragments import in_fragments
from kbuild.compiler.optimise.cuda.geometry import by_teams, in_blocks, tiled
from kbuild.compiler.optimise.cuda.jamming import jammed
from kbuild.compiler.optimise.cuda.lane_choices import with_early_choices
from kbuild.compiler.optimise.cuda.next_rows import with_next_rows
from kbuild.compiler.optimise.cuda.padding import with_padded_records
from kbuild.compiler.optimise.cuda.pipelines import pipelined
from kbuild.compiler.optimise.cuda.prefetch import Prefetch
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.compiler.optimise.cuda.schedule import WARPS, Rows, Schedule
from kbuild.compiler.optimise.cuda.shared_divisors import with_shared_divisors
from kbuild.compiler.optimise.cuda.sums import TABLE_BYTES
from kbuild.compiler.optimise.runs import is_short, periodic_start
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Note


class Room(NamedTuple):
    """`kb::host::Room`: the shared memory of a variant with tiles, which may pass what a kernel gets unasked."""

    needed: int = 0
    for_each_warp: int = 0
    spare: int = 0  # of use if the GPU has it


class Variant(NamedTuple):
    schedule: Schedule
    kernel: Function
    sharing: dict[TensorPath, Sharing]  # the schedule's, with how many terms become one add
    shared_bytes: int  # of dynamic shared memory, for staged rows or else for the shared variables
    remarks: list[Note]
    bundle: Bundle | None = None
    divisors: Sequence[Term] = ()  # whose reciprocals the host passes it
    room: Room = Room()


def apply_schedule(schedule: Schedule) -> Variant:
    placed, room = _with_tiles(schedule)
    combine = Combine(with_shared_divisors(placed), schedule)
    kernel = tidy(with_early_choices(combine.run()))
    for loop in kernel.body.walk() if room == Room() else ():
        # A short innermost loop is unrolled far enough to have several loads in flight.
        if loop.kind is ops.FOR and loop.attribute.unroll is None and is_short(loop) and not periodic_start(loop):
            loop.attribute = loop.attribute._replace(unroll=8 if len(list(loop.regions[0].walk())) > 24 else 4)
    sharing = {path: _sharing(schedule, path, path not in combine.added_by_each_lane) for path in schedule.sharing}
    return Variant(schedule, kernel, sharing, WARPS * WARP * combine.longest_row, list(combine.remarks), room=room)


def _with_tiles(schedule: Schedule) -> tuple[Function, Room]:
    if schedule.is_pipelined:
        kernel, needed, for_each_warp = pipelined(schedule.form)
        return _placed(replace(schedule, form=schedule.form.rewritten(kernel))), Room(needed, for_each_warp)
    kernel = _placed(schedule)
    if not (schedule.has_layers and schedule.most_threads):
        return kernel, Room()
    kernel = with_next_rows(kernel)
    kernel, workspace = in_fragments(kernel, uniformity_of(kernel, schedule.layouts), schedule.most_threads)
    return kernel, Room(workspace.needed, 0, workspace.wanted - workspace.needed)


def _placed(schedule: Schedule) -> Function:
    """The kernel with its accesses lowered, and the user's threads mapped to the GPU's."""
    layouts = schedule.layouts
    if schedule.rows:
        return _along_rows(schedule, schedule.rows)
    kernel = tidy(LowerForCuda(schedule.form, layouts).run())
    if schedule.tiling is None:
        kernel = Prefetch(kernel, uniformity_of(kernel, layouts)).run() if schedule.prefetches else kernel
        kernel = (
            with_loads_ahead(kernel, uniformity_of(kernel, layouts), layouts, False) if schedule.loads_ahead else kernel
        )
        return in_blocks(with_padded_records(kernel), schedule.persistent)
    if schedule.interior is None:
        return tiled(kernel, None, schedule.tiling, schedule.persistent)
    is_same = schedule.interior.kernel is schedule.form.kernel
    interior = kernel if is_same else tidy(LowerForCuda(schedule.interior, layouts).run())
    if schedule.tiling.lanes == (1, 1) and not is_same:
        interior = with_loads_ahead(interior, uniformity_of(interior, layouts), layouts, True)
    return tiled(kernel, (interior, uniformity_of(interior, layouts)), schedule.tiling, schedule.persistent)


def _along_rows(schedule: Schedule, rows: Rows) -> Function:
    kernel = jammed(tidy(LowerForCuda(rows.body, schedule.layouts).run()), rows.slots)
    kernel = in_batches(kernel, uniformity_of(kernel, schedule.layouts), schedule.layouts, rows.batch, rows.kept)
    kernel = by_teams(kernel, rows.team, schedule.persistent) if rows.team else in_blocks(kernel, schedule.persistent)
    return with_column_sums(with_next_rows(kernel), rows.columns, bool(rows.team)) if rows.columns else kernel


def _sharing(schedule: Schedule, path: TensorPath, by_whole_warps: bool) -> Sharing:
    sharing, tiling, merged = schedule.sharing[path], schedule.tiling, WARP if by_whole_warps else 1
    for along, lanes in zip(tiling.axes, tiling.lanes, strict=False) if tiling else ():
        merged *= 1 if sharing.axes & axis(along) else lanes
    if tiling and path in schedule.held:
        return sharing._replace(merged=WARP * tiling.lanes[0], is_held=True)
    if schedule.rows and path in schedule.rows.columns:  # as with a table, each block adds once to each element
        return sharing._replace(table_bytes=MAX_INDEX)
    return sharing._replace(
        merged=1 if schedule.team else merged, table_bytes=TABLE_BYTES if path in schedule.tables else 0
    )
