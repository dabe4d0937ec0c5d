"""Applies a schedule to its kernel. Nothing is chosen here but how each group of accesses is best done."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import axis
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.collectives import WARP
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.optimise.cuda.accesses import LowerForCuda
from kbuild.compiler.optimise.cuda.bundles import Bundle
from kbuild.compiler.optimise.cuda.combine import Combine, uniformity_of
from kbuild.compiler.optimise.cuda.geometry import in_blocks, tiled
from kbuild.compiler.optimise.cuda.padding import with_padded_records
from kbuild.compiler.optimise.cuda.prefetch import Prefetch
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.compiler.optimise.cuda.schedule import WARPS, Schedule
from kbuild.compiler.optimise.cuda.sums import TABLE_BYTES
from kbuild.compiler.optimise.runs import is_short
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Note


class Variant(NamedTuple):
    schedule: Schedule
    kernel: Function
    sharing: dict[TensorPath, Sharing]  # the schedule's, with how many terms become one add
    shared_bytes: int  # of dynamic shared memory, for staged rows or else for the shared variables
    remarks: list[Note]
    bundle: Bundle | None = None


def apply_schedule(schedule: Schedule) -> Variant:
    combine = Combine(_placed(schedule), schedule)
    kernel = tidy(combine.run())
    for loop in kernel.body.walk():
        # A short innermost loop is unrolled far enough to have several loads in flight.
        if loop.kind is ops.FOR and loop.attribute.unroll is None and is_short(loop):
            loop.attribute = loop.attribute._replace(unroll=8 if len(list(loop.regions[0].walk())) > 24 else 4)
    sharing = {path: _sharing(schedule, path, path not in combine.added_by_each_lane) for path in schedule.sharing}
    return Variant(schedule, kernel, sharing, WARPS * WARP * combine.longest_row, list(combine.remarks))


def _placed(schedule: Schedule) -> Function:
    """The kernel with its accesses lowered, and the user's threads mapped to the GPU's."""
    layouts = schedule.layouts
    kernel = tidy(LowerForCuda(schedule.form, layouts).run())
    if schedule.tiling is None:
        kernel = Prefetch(kernel, uniformity_of(kernel, layouts)).run() if schedule.prefetches else kernel
        return in_blocks(with_padded_records(kernel), schedule.persistent)
    if schedule.interior is None:
        return tiled(kernel, None, schedule.tiling, schedule.persistent)
    is_same = schedule.interior.kernel is schedule.form.kernel
    interior = kernel if is_same else tidy(LowerForCuda(schedule.interior, layouts).run())
    return tiled(kernel, (interior, uniformity_of(interior, layouts)), schedule.tiling, schedule.persistent)


def _sharing(schedule: Schedule, path: TensorPath, by_whole_warps: bool) -> Sharing:
    sharing, tiling, merged = schedule.sharing[path], schedule.tiling, WARP if by_whole_warps else 1
    for along, lanes in zip(tiling.axes, tiling.lanes, strict=False) if tiling else ():
        merged *= 1 if sharing.axes & axis(along) else lanes
    return sharing._replace(merged=merged, table_bytes=TABLE_BYTES if path in schedule.tables else 0)
