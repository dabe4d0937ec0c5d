"""What the host must check before it launches a variant."""

from __future__ import annotations

from kbuild.compiler.analysis.access import tensors_of
from kbuild.compiler.indices.launch import AXES, MAX_THREADS
from kbuild.compiler.indices.terms import TRUE
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import WARP
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.compiler.optimise.cuda.variants import Variant
from kbuild.compiler.targets.cfamily.device import DeviceVariant, Teams, TensorLayout


def describe_variant(variant: Variant, symbol: str) -> DeviceVariant:
    schedule = variant.schedule
    tiling, form, rows, team = schedule.tiling, schedule.form, schedule.rows, schedule.team
    offsets = {tensor.path: tensor.offset for tensor in tensors_of(variant.kernel)}
    return DeviceVariant(
        symbol,
        tuple(_tensor(variant, layout.required, offsets[path]) for path, layout in schedule.layouts.items()),
        None if form.condition == TRUE else form.condition,
        tuple(map((team.rows if team else form.facts.threads).get, AXES)),
        tuple(variant.divisors),
        Teams(team.width, rows.share, team.most, team.may_span_blocks) if rows and team else Teams(),
        rows.slots if rows else 1,
        tuple(tiling.tile.get(axis, 1) if tiling else 0 for axis in AXES),
        # With less than one warp's worth along its rows, most of a tiled variant's lanes would idle.
        tuple(
            WARP * tiling.lanes[0] if tiling and axis == tiling.axes[0] and not schedule.has_layers else 1
            for axis in AXES
        ),
        tuple(1 if axis in schedule.flat_axes else MAX_THREADS for axis in AXES),
        schedule.fewest_threads,
        schedule.persistent,
        form.reorders,
        variant.shared_bytes,
        variant.room,
        variant.bundle.capacity if variant.bundle else 0,
    )


def _tensor(variant: Variant, layout: Layout, offset: int) -> TensorLayout:
    use = layout.use
    strides = tuple(0 if use.is_flat else layout.strides.get(dimension, 0) for dimension in range(types.MAX_RANK))
    aliases = sum(1 << at for at, path in enumerate(variant.schedule.layouts) if path in layout.aliases and at < 31)
    size, sharing = types.layout(use.type.element).size, variant.sharing.get(use.path, Sharing())
    return TensorLayout(offset, size, use.written, layout.alignment, layout.pitch_alignment, strides, sharing, aliases)
