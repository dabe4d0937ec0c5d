"""What the host must check before it launches a variant."""

from __future__ import annotations

from kbuild.compiler.analysis.access import tensors_among
from kbuild.compiler.indices.ranges import MAX_THREADS
from kbuild.compiler.ir import types
from kbuild.compiler.optimise.cuda.gpu_ops import WARP
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.compiler.optimise.cuda.variants import Variant
from kbuild.compiler.targets.cfamily.device import DeviceVariant, TensorLayout


def describe_variant(variant: Variant, symbol: str) -> DeviceVariant:
    tiling, axes = variant.tiling, range(3)
    tensors = tensors_among([types.Field("", parameter.type) for parameter in variant.kernel.parameters])
    offsets = {tensor.path: tensor.offset for tensor in tensors}
    return DeviceVariant(
        symbol,
        tuple(_tensor(variant, layout, offsets[layout.use.path]) for layout in variant.layouts),
        tuple(tiling.tile.get(axis, 1) if tiling else 0 for axis in axes),
        # With less than one warp's worth along its rows, most of a tiled variant's lanes would idle.
        tuple(WARP * tiling.lanes[0] if tiling and axis == tiling.axes[0] else 1 for axis in axes),
        tuple(1 if axis in variant.flat_axes else MAX_THREADS for axis in axes),
        variant.fewest_threads,
        variant.persistent,
        variant.staging_bytes,
    )


def _tensor(variant: Variant, layout: Layout, offset: int) -> TensorLayout:
    size = types.layout(layout.use.type.element).size
    strides = tuple(layout.strides.get(dimension, 0) for dimension in range(types.MAX_RANK))
    sharing = variant.sharing.get(layout.use.path, Sharing())
    return TensorLayout(offset, size, layout.use.written, layout.alignment, layout.pitch_alignment, strides, sharing)
