"""Chooses a kernel's schedules. The host launches the first variant whose conditions hold, or else the kernel itself.

- The tiled one is for dense tensors. It lays warps along the last subscript, and runs several threads in each.
  If it runs more than four and splits a flat index, a wide one comes first, for rows that hold whole threads.
- The gathering one keeps the user's blocks, and needs only short runs to be contiguous. It is for scattered rows.
- The strided one keeps the user's blocks and takes any strides. It is made only where it has something to gain.

A kernel with tiles gets one variant: a fused one for the layers of `CoopVec`s, or a pipelined one for `CoopMat`s.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from math import prod
from operator import mul

from kbuild.compiler.analysis.paths import tensor_path
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, axis
from kbuild.compiler.indices.accesses import Access, TensorUse
from kbuild.compiler.indices.launch import AXES, axes_behind, global_axis, step_along
from kbuild.compiler.indices.terms import Term, all_of, launch_size
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Constant, Op
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.tiles import corner_of
from kbuild.compiler.ir.types import WARP
from kbuild.compiler.optimise.canonical import cooperates
from kbuild.compiler.optimise.cuda.coarsen import guards
from kbuild.compiler.optimise.cuda.flat_indices import in_groups, shared_divisors
from kbuild.compiler.optimise.cuda.global_indices import axes_of_blocks, with_global_indices
from kbuild.compiler.optimise.cuda.interior import without_clamps
from kbuild.compiler.optimise.cuda.layouts import (
    WIDEST,
    Layouts,
    dense_layout,
    layout_in_runs,
    strided_layout,
    with_aliases,
)
from kbuild.compiler.optimise.cuda.pipelines import reads_to_pipeline
from kbuild.compiler.optimise.cuda.replicas import find_sharing
from kbuild.compiler.optimise.cuda.schedule import LARGEST_FUSED_BLOCK, Schedule, Tiling
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.runs import in_runs
from kbuild.compiler.passes.exits import remove_returns
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Note

_MAX_JAMMED_OPS = 3000
_MAX_BYTES_A_THREAD = 48  # of one tensor
_LANES_TO_SHARE_WORK = 4
_ROWS_TO_SHARE_WORK = 4
_MAX_TABLES = 3
_SMALLEST_GROUP = 4  # of neighbours that share the division of a flat index
_MAX_BYTES_BEFORE_SIZES = 4056  # of parameters, which with a variant's own then fit any toolkit's limit
_THREADS_TO_FILL_A_GPU = 1 << 18  # with fewer, a loop or a stencil needs them all to hide latency


def choose_schedules(form: Form, spread: Form | None) -> tuple[list[Schedule], list[Note]]:
    """The schedules, best first, and what to say of them for `--explain`. `spread` has its strided loops as threads."""
    own = _Chooser(form)
    if uses_tiles(form):
        return own.for_tiles(), list(own.remarks)
    tiler = _Chooser(spread) if spread else own
    schedules = [each for each in (*tiler.tiled(), own.gathering(), own.strided()) if each]
    if not spread:  # which would serve nearly every launch
        schedules = [replace(each, loads_ahead=each.prefetches) for each in schedules]
    return schedules, list(tiler.remarks)


def uses_tiles(form: Form) -> bool:
    return any(op.kind in (*ops.LAYER_OPS, *ops.MATRIX_OPS) for op in form.facts.sites)


class _Chooser:
    def __init__(self, form: Form) -> None:
        self.form = form
        self.loops = list(filter(is_loop, form.facts.sites))
        self.reads_in_loop = any(op.kind is ops.LOAD and site.loops for op, site in form.facts.sites.items())
        self.remarks: dict[Note, None] = {}
        positions = positions_of(form.kernel)
        self.is_batched, self.seed = positions is not None, positions and positions.seed
        self.held = positions.sums if positions else []
        others = [use for use in form.summed if use.path not in self.held]
        self.contended = [use.path for use in others if not _follows_threads(use) and use.scalar.bits >= 32]
        self.sharing = find_sharing(form.facts, form.summed)

    def _schedule(self, name: str, layouts: Layouts) -> Schedule:
        alone = not cooperates(self.form.kernel)
        tables = self.contended[:_MAX_TABLES] if alone else []
        # A loop is work enough for each flush of the sums.
        persistent = (bool(tables) and not self.loops) or (bool(self.held) and name == "tiled")
        form = with_aliases(self.form, layouts, filter(self._is_read_first, self.form.uses.values()))
        # Where iterations have become threads, the user has no blocks to keep.
        tiling = Tiling((0,), (1, 1)) if self.is_batched and form.facts.threads else None
        prefetches = self.reads_in_loop and alone and not tiling
        return Schedule(name, form, layouts, tables, self.sharing, persistent, prefetches, tiling=tiling)

    def _is_read_first(self, use: TensorUse) -> bool:
        """Whether it is only read, and before any write or loop, so that nvcc gains nothing if told it is constant."""
        sites = self.form.facts.sites
        writes = [each.accesses[0].op for each in self.form.uses.values() if each.written and each.accesses]
        return not (use.written or use.escapes) and all(
            sites[use.accesses[-1].op].position < sites[op].position for op in writes + self.loops
        )

    def for_tiles(self) -> list[Schedule]:
        form, strided = self.form, {path: strided_layout(use) for path, use in self.form.uses.items()}
        kinds, block = {op.kind for op in form.facts.sites}, [launch_size(ops.BLOCK_SIZE, axis) for axis in AXES]
        whole_warps = reduce(mul, block).is_multiple_of(WARP)
        if kinds.isdisjoint(ops.LAYER_OPS):
            if not reads_to_pipeline(form):
                return []
            self._remark("a loop's tiles are fetched into shared memory, an iteration ahead")
            return [Schedule("pipelined", form.assuming(whole_warps), strided, [], {}, False, is_pipelined=True)]
        weights = [corner_of(op).operands[0] for op in form.facts.sites if op.kind in (ops.LAYER, ops.BIAS)]
        if any(form.uses[tensor_path(form.kernel, each) or ()].written for each in weights) or ops.TEXT in kinds:
            self._remark("its layers do not use the tensor cores: it writes their weights, or has `__intrinsic_asm`")
            return []
        self._remark("fused: a warp's `CoopVec`s are one matrix, and a block shares the weights")
        if cooperates(form.kernel) or not kinds.isdisjoint(ops.MATRIX_OPS) or not form.facts.axes:
            fits = whole_warps & reduce(mul, block).at_most(LARGEST_FUSED_BLOCK)
            straight = form.rewritten(tidy(remove_returns(form.kernel))).assuming(fits)
            return [Schedule("fused", straight, strided, [], self.sharing, True, has_layers=True)]
        form = with_global_indices(form)
        along = self._along(form)
        step_of = partial(step_along, axis=along)
        dense = {path: dense_layout(form.uses.get(path, use), step_of) for path, use in self.form.uses.items()}
        # The kernel as written is far slower, so no input's strides may rule this one out.
        layouts = {path: each._replace(is_hope=each.is_constant and bool(each.strides)) for path, each in dense.items()}
        schedule, tiling = self._schedule("fused", layouts), Tiling((along, *sorted(form.facts.axes - {along})), (1, 1))
        form = form.assuming(schedule.form.condition)
        return [replace(schedule, form=form, tiling=tiling, persistent=True, prefetches=False, has_layers=True)]

    def gathering(self) -> Schedule | None:
        layouts = {path: layout_in_runs(use) for path, use in self.form.uses.items()}
        accesses = [access for each in layouts.values() if each.strides for access in each.use.accesses]
        if not accesses:
            return None
        threads, looked_up = Uniformity(self.form.kernel, lambda op: op.kind is ops.LOAD), Varies.X | Varies.TIME
        is_scattered = any(looked_up in threads.of(*each.atoms) and not axes_behind(each.atoms) for each in accesses)
        return self._schedule("gathering", layouts) if is_scattered else None

    def strided(self) -> Schedule | None:
        if self.held or not (self.reads_in_loop or self.contended or self.sharing or self.form.facts.threads):
            return None
        return self._schedule("strided", {path: strided_layout(use) for path, use in self.form.uses.items()})

    def tiled(self) -> list[Schedule]:
        if obstacle := self._obstacle_to_tiling():
            self.remarks[obstacle._replace(message=f"threads are not merged: {obstacle.message}")] = None
            return []
        edge = with_global_indices(self.form)
        narrow = self._tiled(edge, _SMALLEST_GROUP)
        if not (narrow and narrow.tiling and narrow.interior and (divisors := shared_divisors(narrow.interior.facts))):
            return [narrow] if narrow else []
        group = narrow.tiling.lanes[0]
        # Over any other row, a strided loop is quicker than a division for each element.
        if self.form.facts.threads and not self.is_batched:
            narrow = _for_multiples(narrow, divisors, _SMALLEST_GROUP)
        wide = self._tiled(edge, group) if group > _SMALLEST_GROUP else None
        if not (wide and wide.interior and shared_divisors(wide.interior.facts) == divisors):
            return [narrow]
        # Constants and the block's size suit it or not for good, and a plain function's aligned rows always do.
        if (self.is_batched and not self.form.facts.threads) or not any(size.uses_arguments for size in divisors):
            return [wide]
        return [replace(_for_multiples(wide, divisors, group), name="wide"), narrow]

    def _tiled(self, edge: Form, group: int) -> Schedule | None:
        interior = edge.rewritten(in_groups(without_clamps(edge), group, self._along(edge)))
        runs = in_runs(interior, _may_be_aligned)
        # Where there is no room for both, lanes that share a read gain more than runs of it do.
        if runs.size() * _LANES_TO_SHARE_WORK > _MAX_JAMMED_OPS:
            runs = in_runs(interior, lambda loop, access: _may_be_aligned(loop, access) and _is_own(access))
        interior = interior.rewritten(runs)
        along = self._along(interior)
        step_of = partial(step_along, axis=along)
        layouts = {path: dense_layout(interior.uses.get(path, use), step_of) for path, use in self.form.uses.items()}
        if self.is_batched:  # any input may be broadcast or transposed
            layouts = {
                path: each._replace(is_hope=bool(each.row) and (each.is_constant or path in self.held))
                for path, each in layouts.items()
            }
        seeds = [path for path, each in layouts.items() if each.use.name == self.seed]  # nearly always broadcast
        others = [each for path, each in layouts.items() if path not in seeds]
        layouts |= {path: strided_layout(layouts[path].use) for path in seeds}
        accesses = [(access, bool(each.strides)) for each in others for access in each.use.accesses]
        scattered = [access for access, is_dense in accesses if not is_dense and axes_behind(access.atoms)]
        if sum(is_dense for _, is_dense in accesses) <= len(scattered):
            self._remark("threads are not merged: most accesses are not next to a neighbouring thread's")
            return None
        axes = (along, *sorted(edge.facts.axes - {along}))
        threads = Uniformity(interior.kernel, interior.constant_reads.__contains__)
        tiling = Tiling(axes, self._lanes(interior, threads, layouts, axes))
        if prod(tiling.lanes) > 1:
            self._remark(f"each thread does the work of {prod(tiling.lanes)}")
        # Accesses can be grouped only once no guard stands between them, and rows be staged only by whole warps.
        is_cut_up = len(guards(interior.kernel.body, threads)) > 1 and any(
            each.row == WIDEST for each in layouts.values()
        )
        is_staged = any(each.row not in (0, 4, 8, WIDEST) for each in layouts.values())
        whole_warps = prod(tiling.lanes) > 1 or is_cut_up or is_staged
        schedule = self._schedule("tiled", layouts)
        return replace(
            schedule,
            form=edge.assuming(schedule.form.condition),
            prefetches=False,
            held=self.held,
            tiling=tiling,
            interior=interior if whole_warps or interior is not edge else None,
            fewest_threads=_THREADS_TO_FILL_A_GPU * ((bool(self.loops) and tiling.lanes[0] > 1) + tiling.lanes[1] // 2),
        )

    def _along(self, form: Form) -> int:
        """The axis for a warp, which is not one where the user has only blocks."""
        return self.form.fastest_axis if form.fastest_axis in axes_of_blocks(self.form) else form.fastest_axis

    def _remark(self, message: str) -> None:
        self.remarks[Note(message, self.form.kernel.span)] = None

    def _obstacle_to_tiling(self) -> Note | None:
        kernel = self.form.kernel
        if cooperates(kernel):
            return Note("its threads cooperate", kernel.span)
        if not self.form.facts.axes:
            return Note("they all do the same", kernel.span)
        has_room = sum(types.layout(each.type).size for each in kernel.parameters) <= _MAX_BYTES_BEFORE_SIZES
        for op in kernel.body.walk():
            if op.kind is ops.PRINT:
                return Note("it prints", op.span)
            # A loop that goes by the block or the grid would differ from lane to lane, and so gain nothing.
            if op.kind in ops.LAUNCH and (self.loops or not has_room):
                cause = "a loop" if self.loops else "large parameters"
                return Note(f"it has {cause}, and uses more than the thread's index in the whole launch", op.span)
        return None

    def _lanes(self, form: Form, threads: Uniformity, layouts: Layouts, axes: tuple[int, ...]) -> tuple[int, int]:
        """How many of the user's threads each thread should run, along the first two axes."""
        sites, accesses = form.facts.sites, [access for use in form.uses.values() for access in use.accesses]
        loops, writes = list(filter(is_loop, sites)), [access for access in accesses if access.kind != "read"]
        if any(threads.paths(loop) & axis(axes[0]) for loop in loops):
            return 1, 1  # nothing in such a loop could be shared
        assumed = guards(form.kernel.body, threads)
        for write in writes:
            branches = [op for op in sites[write.op].around if op not in assumed and threads.paths(op) & axis(axes[0])]
            if branches if layouts[write.path].row else axes[0] in axes_behind(write.atoms):
                return 1, 1  # lanes apart would spread each instruction's writes over more lines
        rows = [layout.row for layout in layouts.values() if layout.row] or [WIDEST]
        reads = [access.op.result for access in accesses if access.kind == "read"]
        shares = self.contended or any(not threads.of(read) & axis(axes[0]) for read in reads)
        looping = [each for each in accesses if sites[each.op].loops and threads.of(*each.atoms) & axis(axes[0])]
        if any(not layouts[each.path].row for each in looping):
            return 1, 1  # each lane would walk a row of its own, and they would not all fit in the cache
        wanted = max(WIDEST // min(rows), _LANES_TO_SHARE_WORK if shares or loops else 1)
        copies = _MAX_JAMMED_OPS // form.kernel.size()
        most = min(wanted, _MAX_BYTES_A_THREAD * (2 if loops else 1) // max(rows), copies)
        along = 1 << max(most, 1).bit_length() - 1
        if len(axes) == 1 or any(threads.paths(loop) & axis(axes[1]) for loop in loops):
            return along, 1
        # Rows share a stencil's neighbours, a loop's reads, and adds to what is the same for every row.
        repeated = writes + [each for each in accesses if any(map(is_loop, sites[each.op].around[-1:]))]
        is_shared = any(threads.of(*each.atoms) & Varies.THREAD == axis(axes[0]) for each in repeated)
        is_stencil = not loops and any(_is_stencil(use, axes[1]) for use in form.uses.values())
        return along, max(min(_ROWS_TO_SHARE_WORK, copies // along), 1) if is_shared or is_stencil else 1


def _for_multiples(schedule: Schedule, sizes: list[Term], group: int) -> Schedule:
    return replace(schedule, form=schedule.form.assuming(all_of(size.is_multiple_of(group) for size in sizes)))


def _may_be_aligned(loop: Op, access: Access) -> bool:
    return isinstance(loop.operands[0], Constant) and not axes_behind(access.subscripts[-1].atoms)


def _is_own(access: Access) -> bool:
    return bool(axes_behind(access.atoms))


def _follows_threads(use: TensorUse) -> bool:
    """Whether a subscript moves with the thread, so that few threads add to each element."""
    return any(global_axis(atom) is not None for access in use.accesses for atom in access.atoms)


def _is_stencil(use: TensorUse, along: int) -> bool:
    return (
        len({each.constant for access in use.accesses for each in access.subscripts if step_along(each, along) == 1})
        > 1
    )
