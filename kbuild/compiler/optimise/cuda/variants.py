"""Chooses and makes a kernel's variants. The host launches the first whose conditions hold, or else the kernel itself.

- The tiled one is for dense tensors. It lays warps along the last subscript, and runs several threads in each.
- The gathering one keeps the user's blocks, and needs only short runs to be contiguous. It is for scattered rows.
- The strided one keeps the user's blocks and takes any strides. It is made only where it has something to gain.

All need tensors under 2 GB, none of them overlapping one that is written.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, axis
from kbuild.compiler.indices.accesses import Access, TensorUse, global_axis, launch_axes, tensor_uses
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.dependence import owned_tensors
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Constant, Function, Op
from kbuild.compiler.optimise.canonical import cooperates
from kbuild.compiler.optimise.cuda.accesses import LowerAccesses
from kbuild.compiler.optimise.cuda.coarsen import guards
from kbuild.compiler.optimise.cuda.combine import Combine, steady
from kbuild.compiler.optimise.cuda.flat_indices import in_quads
from kbuild.compiler.optimise.cuda.geometry import WARPS, Tiling, in_blocks, tiled
from kbuild.compiler.optimise.cuda.global_indices import with_global_indices
from kbuild.compiler.optimise.cuda.gpu_ops import READ, WARP, WRITE
from kbuild.compiler.optimise.cuda.interior import without_clamps
from kbuild.compiler.optimise.cuda.layouts import (
    WIDEST,
    Layout,
    axes_behind,
    dense_layout,
    fastest_axis,
    layout_in_runs,
    step_along,
    strided_layout,
)
from kbuild.compiler.optimise.cuda.padding import with_padded_records
from kbuild.compiler.optimise.cuda.prefetch import Prefetch
from kbuild.compiler.optimise.cuda.reconverge_loops import with_whole_turns
from kbuild.compiler.optimise.cuda.replicas import Sharing, find_sharing
from kbuild.compiler.optimise.cuda.sums import TABLE_BYTES
from kbuild.compiler.optimise.runs import in_runs
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Note

_MAX_JAMMED_OPS = 3000
_MAX_BYTES_A_THREAD = 48  # of one tensor
_LANES_TO_SHARE_WORK = 4
_ROWS_TO_SHARE_WORK = 4
_MAX_TABLES = 3
_MAX_BYTES_BEFORE_SIZES = 4064  # of parameters, which with the user's extent and block then fit any toolkit's limit
_THREADS_TO_FILL_A_GPU = 1 << 18  # with fewer, a loop or a stencil needs them all to hide latency

Uses = dict[TensorPath, TensorUse]


class Variant(NamedTuple):
    name: str
    kernel: Function
    layouts: list[Layout]
    sharing: dict[TensorPath, Sharing]
    flat_axes: set[int]  # along which the launch must have one thread
    persistent: bool  # launch only as many blocks as can run at once
    tiling: Tiling | None = None
    fewest_threads: int = 0
    staging_bytes: int = 0  # of shared memory


def make_variants(kernel: Function) -> tuple[list[Variant], list[Note]]:
    """The variants of a flattened kernel; and what was done, or why not, for `--explain`."""
    flat = with_whole_turns(kernel)
    uses = tensor_uses(flat, affines := Affines())
    if not uses:
        why = "not optimised: it reaches memory through pointers or CUDA text, or chooses among tensors at run time"
        return [], [Note(why, kernel.span)] if uses is None else []
    maker = _Maker(flat, uses, owned_tensors(flat, (use for use in uses.values() if use.written), affines))
    variants = [variant for make in (maker.tiled, maker.gathering, maker.strided) if (variant := make())]
    return variants, list(maker.remarks)


class _Maker:
    def __init__(self, kernel: Function, uses: Uses, owned: set[TensorPath]) -> None:
        self.kernel = kernel
        self.uses = uses
        self.body = list(kernel.body.walk())
        self.axes = launch_axes(kernel)
        self.owned = owned
        self.loops = [op for op in self.body if is_loop(op)]
        self.reads_in_loop = any(op.kind is ops.LOAD for loop in self.loops for op in loop.regions[0].walk())
        self.remarks: dict[Note, None] = {}
        summed = [path for path, use in uses.items() if use.only_added and path not in self.owned]
        self.contended = [path for path in summed if not _follows_threads(uses[path]) and _scalar_size(uses[path]) >= 4]
        self.sharing = find_sharing(kernel, (uses[path] for path in summed))
        self.tables = [] if cooperates(kernel) else self.contended[:_MAX_TABLES]
        self.persistent = bool(self.tables) and not self.loops  # a loop is work enough for each flush of the sums

    def _lowered(self, kernel: Function, layouts: dict[TensorPath, Layout]) -> Function:
        """`kernel` is any form of this one. What is known of its tensors as a whole comes from the original."""
        uses = self.uses if kernel is self.kernel else tensor_uses(kernel, Affines()) or {}
        own = {path: layouts[path]._replace(use=use) for path, use in uses.items()}
        return tidy(LowerAccesses(kernel, own, self.owned).run())

    def _finish(self, name: str, kernel: Function, layouts: dict[TensorPath, Layout], tiling: Tiling | None) -> Variant:
        combine = Combine(kernel, layouts, self.owned, self.tables, self.sharing, tiling is not None, self.persistent)
        kernel = tidy(combine.run())
        self.remarks |= combine.remarks
        for loop in kernel.body.walk():
            if loop.kind is ops.FOR and loop.attribute.unroll is None and (turns := _turns_to_unroll(loop)):
                loop.attribute = loop.attribute._replace(unroll=turns)
        flat_axes = {0, 1, 2} - self.axes if tiling or self.owned else set()
        return Variant(
            name,
            kernel,
            list(layouts.values()),
            {path: self._shared_in(path, tiling, path not in combine.added_by_each_lane) for path in self.sharing},
            flat_axes,
            self.persistent,
            tiling,
            0,
            WARPS * WARP * combine.longest_row,
        )

    def _shared_in(self, path: TensorPath, tiling: Tiling | None, by_whole_warps: bool) -> Sharing:
        sharing, merged = self.sharing[path], WARP if by_whole_warps else 1
        for along, lanes in zip(tiling.axes, tiling.lanes, strict=False) if tiling else ():
            merged *= 1 if sharing.axes & axis(along) else lanes
        return sharing._replace(merged=merged, table_bytes=TABLE_BYTES * (path in self.tables))

    def _obstacle_to_tiling(self) -> Note | None:
        if cooperates(self.kernel):
            return Note("its threads cooperate", self.kernel.span)
        if not self.axes:
            return Note("they all do the same", self.kernel.span)
        has_room = sum(types.layout(each.type).size for each in self.kernel.parameters) <= _MAX_BYTES_BEFORE_SIZES
        for op in self.body:
            if op.kind is ops.PRINT:
                return Note("it prints", op.span)
            # A loop that goes by the block or the grid would differ from lane to lane, and so gain nothing.
            if op.kind in ops.LAUNCH and (self.loops or not has_room):
                cause = "a loop" if self.loops else "large parameters"
                return Note(f"it has {cause}, and uses more than the thread's index in the whole launch", op.span)
        return None

    def tiled(self) -> Variant | None:
        if obstacle := self._obstacle_to_tiling():
            self.remarks[obstacle._replace(message=f"threads are not merged: {obstacle.message}")] = None
            return None
        kernel = with_global_indices(self.kernel)
        interior = in_quads(without_clamps(kernel))
        if (walking := in_runs(interior, _may_be_aligned)) is not interior:
            interior = tidy(walking)
        uses = self.uses if interior is self.kernel else tensor_uses(interior, Affines()) or {}
        along = fastest_axis(uses, self.axes)
        layouts = {path: dense_layout(uses.get(path, use), along) for path, use in self.uses.items()}
        scattered = [
            access
            for each in layouts.values()
            if not each.strides
            for access in each.use.accesses
            if _axes_behind(access)
        ]
        if sum(len(each.use.accesses) for each in layouts.values() if each.strides) <= len(scattered):
            self.remarks[
                Note(
                    "threads are not merged: most accesses are not next to a neighbouring thread's",
                    self.kernel.span,
                )
            ] = None
            return None
        lowered = self._lowered(interior, layouts)
        threads = Uniformity(lowered, lambda op: steady(op, layouts))
        order = (along, *sorted(self.axes - {along}))
        tiling = Tiling(order, self._lanes(lowered, threads, layouts, order))
        if prod(tiling.lanes) > 1:
            self.remarks[Note(f"each thread does the work of {prod(tiling.lanes)}", self.kernel.span)] = None
        whole_warps = prod(tiling.lanes) > 1 or any(each.row not in (0, 4, 8, WIDEST) for each in layouts.values())
        edge = self._lowered(kernel, layouts) if interior is not kernel else lowered
        whole = (lowered, threads) if whole_warps or interior is not kernel else None
        variant = self._finish("tiled", tiled(edge, whole, tiling, self.persistent), layouts, tiling)
        return variant._replace(
            fewest_threads=_THREADS_TO_FILL_A_GPU * ((bool(self.loops) and tiling.lanes[0] > 1) + tiling.lanes[1] // 2)
        )

    def _lanes(
        self, kernel: Function, threads: Uniformity, layouts: dict[TensorPath, Layout], axes: tuple[int, ...]
    ) -> tuple[int, int]:
        loops = [op for op in kernel.body.walk() if is_loop(op)]
        if any(threads.paths(loop) & axis(axes[0]) for loop in loops):
            return 1, 1  # nothing in such a loop could be shared
        apart = [
            access for each in layouts.values() if each.use.written and not each.row for access in each.use.accesses
        ]
        assumed = guards(kernel.body, threads)
        branches = [
            op
            for op in kernel.body.walk()
            if op.kind is ops.IF and op not in assumed and threads.paths(op) & axis(axes[0])
        ]
        branching = [op for branch in branches for arm in branch.regions for op in arm.walk() if op.kind is WRITE]
        if any(axes[0] in _axes_behind(access) for access in apart) or any(
            layouts[op.attribute.tensor].row for op in branching
        ):
            return 1, 1  # lanes apart would spread each instruction's changes over more lines
        rows = [layout.row for layout in layouts.values() if layout.row] or [WIDEST]
        shares = bool(self.contended) or any(
            op.kind is READ and not threads.of(op.result) & axis(axes[0]) for op in kernel.body.walk()
        )
        wanted = max(WIDEST // min(rows), _LANES_TO_SHARE_WORK if shares or loops else 1)
        most = min(wanted, _MAX_BYTES_A_THREAD * (2 if loops else 1) // max(rows), _MAX_JAMMED_OPS // kernel.size())
        along = 1 << max(most, 1).bit_length() - 1
        if len(axes) == 1 or any(threads.paths(loop) & axis(axes[1]) for loop in loops):
            return along, 1
        # Rows share a stencil's neighbours, a loop's reads, and adds to what is the same for every row.
        repeated = [op for loop in loops for op in loop.regions[0].ops if op.kind is READ]
        repeated += [op for op in kernel.body.walk() if op.kind is WRITE]
        shared = any(threads.of(op.operands[2]) & Varies.THREAD == axis(axes[0]) for op in repeated)
        stencil = not loops and any(_is_stencil(each.use, axes[1]) for each in layouts.values())
        across = min(_ROWS_TO_SHARE_WORK, _MAX_JAMMED_OPS // kernel.size() // along) if shared or stencil else 1
        return along, max(across, 1)

    def gathering(self) -> Variant | None:
        layouts = {path: layout_in_runs(use) for path, use in self.uses.items()}
        elements = [access.element.result for each in layouts.values() if each.strides for access in each.use.accesses]
        if not elements:
            return None
        threads, looked_up = Uniformity(self.kernel, lambda op: op.kind is ops.LOAD), Varies.X | Varies.TIME
        scattered = [each for each in elements if looked_up in threads.of(each) and not axes_behind([each])]
        return self._in_blocks("gathering", layouts) if scattered else None

    def strided(self) -> Variant | None:
        if not (self.reads_in_loop or self.contended or self.sharing):
            return None
        return self._in_blocks("strided", {path: strided_layout(use) for path, use in self.uses.items()})

    def _in_blocks(self, name: str, layouts: dict[TensorPath, Layout]) -> Variant:
        lowered = self._lowered(self.kernel, layouts)
        if self.reads_in_loop and not cooperates(self.kernel):
            lowered = Prefetch(lowered, Uniformity(lowered, lambda op: steady(op, layouts))).run()
        return self._finish(name, in_blocks(with_padded_records(lowered), self.persistent), layouts, None)


def _may_be_aligned(loop: Op, element: Op, last: Affine) -> bool:
    return isinstance(loop.operands[0], Constant) and not axes_behind(atom for atom, _ in last.terms)


def _scalar_size(use: TensorUse) -> int:
    return types.layout(use.type.element).alignment


def _follows_threads(use: TensorUse) -> bool:
    """Then few threads add to each element."""
    subscripts = [subscript for access in use.accesses for subscript in access.subscripts]
    return any(global_axis(atom) is not None for each in subscripts for atom, _ in each.terms)


def _axes_behind(access: Access) -> set[int]:
    return axes_behind(atom for subscript in access.subscripts for atom, _ in subscript.terms)


def _is_stencil(use: TensorUse, along: int) -> bool:
    return len({each.constant for one in use.accesses for each in one.subscripts if step_along(each, along) == 1}) > 1


def _turns_to_unroll(loop: Op) -> int | None:
    """Enough for a short innermost loop to have several loads in flight."""
    body = list(loop.regions[0].walk())
    innermost = not any(is_loop(op) or op.kind is ops.BARRIER for op in body)
    return (8 if len(body) > 24 else 4) if innermost and len(body) <= 100 else None
