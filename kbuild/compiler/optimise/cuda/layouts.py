"""What a variant assumes about each tensor, which the host then checks at launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.accesses import TensorUse, global_axis
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Effect, Value
from kbuild.compiler.optimise.cuda.gpu_ops import QUAD_START

WIDEST = 16  # bytes that one instruction moves
_MAX_ROW = 1 << 12


class Layout(NamedTuple):
    """Besides these: it spans less than 2 GB, and if it is written, it overlaps no other."""

    use: TensorUse
    strides: dict[int, int]  # in bytes, by dimension
    alignment: int = 1  # of its data
    pitch_alignment: int = 1  # of its other strides
    row: int = 0  # the bytes that neighbouring threads are apart, if they cover them densely


def axes_behind(values: Iterable[Value]) -> set[int]:
    """Those of the thread's indices that the values are worked out from, not through memory, loops or quads."""
    pending = list(values)
    seen = set(pending)
    for value in pending:
        if value.op and value.op.kind.effects is Effect.NONE and value.op.kind is not QUAD_START:
            pending += [operand for operand in value.op.operands if operand not in seen]
            seen.update(value.op.operands)
    return {axis for value in pending if (axis := global_axis(value)) is not None}


def step_along(subscript: Affine, axis: int) -> int:
    """What it grows by from one thread to the next; 0 if that is not constant, as in `i - i / n * n`."""
    step = sum(coefficient for atom, coefficient in subscript.terms if global_axis(atom) == axis)
    return 0 if step and axis in axes_behind(atom for atom, _ in subscript.terms if global_axis(atom) is None) else step


def _leading_dimension(use: TensorUse) -> int | None:
    """The last whose subscript is not always constant."""
    if len({len(access.subscripts) for access in use.accesses}) != 1 or use.escapes:
        return None
    varying = [index for access in use.accesses for index, subscript in enumerate(access.subscripts) if subscript.terms]
    return max(varying, default=None)


def fastest_axis(uses: dict[TensorPath, TensorUse], axes: set[int]) -> int:
    """The one that a warp should lie along: x, unless the kernel's last subscripts follow another."""
    votes: Counter[int] = Counter()
    for use in uses.values():
        if (leading := _leading_dimension(use)) is not None:
            votes.update(
                axis for access in use.accesses for axis in axes if step_along(access.subscripts[leading], axis)
            )
    return max(sorted(axes), key=votes.__getitem__)


def strided_layout(use: TensorUse) -> Layout:
    """Any strides; but a vector element is aligned, so that it moves whole."""
    size = types.layout(use.type.element).size
    alignment = min(size, WIDEST) if isinstance(use.type.element, types.Vector) and size & size - 1 == 0 else 1
    return Layout(use, {}, alignment, alignment) if not use.escapes else Layout(use, {})


def dense_layout(use: TensorUse, axis: int) -> Layout:
    """Contiguous, as far as the subscripts tell the shape and something is gained by it."""
    leading, size = _leading_dimension(use), types.layout(use.type.element).size
    if leading is None:
        return strided_layout(use)
    count = len(use.accesses[0].subscripts)
    trailing = {tuple(each.constant for each in access.subscripts[leading + 1 :]) for access in use.accesses}
    lengths = [max(column) + 1 for column in zip(*trailing, strict=True)]
    step = max(step_along(access.subscripts[leading], axis) for access in use.accesses)
    covered = prod(lengths) == len(trailing) and min(map(min, filter(None, trailing)), default=0) == 0
    if step > 0 and covered and step * size * len(trailing) <= _MAX_ROW:
        strides = list(accumulate([size, *reversed(lengths)], mul))[::-1]
        return Layout(use, dict(zip(range(leading, count), strides, strict=True)), WIDEST, row=step * strides[0])
    return layout_in_runs(use)


def layout_in_runs(use: TensorUse) -> Layout:
    """Contiguous in the last dimension, if a thread takes whole runs of it."""
    leading, size = _leading_dimension(use), types.layout(use.type.element).size
    if leading is None:
        return strided_layout(use)
    last = len(use.accesses[0].subscripts) - 1
    neighbours = Counter(
        (*access.subscripts[:-1], access.subscripts[-1].terms)
        for access in {each.subscripts: each for each in use.accesses}.values()
    )
    # With a subscript that varies, a pair such as `t[k]` and `t[k + 1]` is aligned only half of the time.
    run = max(neighbours.values()) * size
    if run > size and (run in range(WIDEST, _MAX_ROW, WIDEST) or (run == 8 and leading < last)):
        return Layout(use, {last: size}, WIDEST)
    return strided_layout(use)
