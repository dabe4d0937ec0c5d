"""What a variant assumes about each tensor, which the host then checks at launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.accesses import TensorUse
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Value, constant
from kbuild.compiler.ir.types import INT, UINT, UINT64
from kbuild.compiler.optimise.form import Form

WIDEST = 16  # bytes that one instruction moves
_MAX_ROW = 1 << 12


class Layout(NamedTuple):
    """Besides these: it spans less than 2 GB, and if it is written, it overlaps none but its aliases."""

    use: TensorUse
    strides: dict[int, int]  # in bytes, by dimension
    alignment: int = 1  # of its data
    pitch_alignment: int = 1  # of its other strides
    row: int = 0  # the bytes that neighbouring threads are apart, if they cover them densely
    aliases: frozenset[TensorPath] = frozenset()  # the tensors that it may be the same view as, as in a call in place
    # The kernel itself tests for these strides and alignments, and reads one scalar at a time without them.
    is_hope: bool = False
    likely_alignment: int = 0  # of a thread's slots in a peeled row, which each access tests

    @property
    def required(self) -> Layout:
        """What the host must check."""
        return strided_layout(self.use)._replace(aliases=self.aliases) if self.is_hope else self

    @property
    def is_in_runs(self) -> bool:
        """Whether it is contiguous along a thread's own accesses, and not from one thread to the next."""
        return bool(self.strides) and not self.row

    @property
    def is_constant(self) -> bool:
        """Whether nothing writes it during the launch."""
        return not self.use.written and not self.aliases


Layouts = dict[TensorPath, Layout]


def strided_layout(use: TensorUse) -> Layout:
    """Any strides; but a vector element is aligned, so that it moves whole."""
    size = types.layout(use.type.element).size
    alignment = min(size, WIDEST) if isinstance(use.type.element, types.Vector) and size & size - 1 == 0 else 1
    return Layout(use, {}, alignment, alignment) if not use.escapes else Layout(use, {})


def dense_layout(use: TensorUse, step_of: Callable[[Affine], int]) -> Layout:
    """Contiguous, as far as the subscripts tell the shape and something is gained by it.

    `step_of` tells what a subscript grows by from one of the user's threads to the next.
    """
    leading, strides = use.leading_dimension, _dense_strides(use)
    if leading is not None and strides:
        row = max(abs(step_of(access.subscripts[leading])) for access in use.accesses) * strides[leading]
        if 0 < row <= _MAX_ROW:
            return Layout(use, strides, WIDEST, row=row)
    return layout_in_runs(use)


def _dense_strides(use: TensorUse) -> dict[int, int]:
    """From its leading dimension on; empty unless the constant subscripts after that fill a box."""
    leading, size = use.leading_dimension, types.layout(use.type.element).size
    if leading is None:
        return {}
    trailing = {tuple(each.constant for each in access.subscripts[leading + 1 :]) for access in use.accesses}
    lengths = [max(column) + 1 for column in zip(*trailing, strict=True)]
    if prod(lengths) != len(trailing) or min(map(min, filter(None, trailing)), default=0):
        return {}
    return dict(enumerate(list(accumulate([size, *reversed(lengths)], mul))[::-1], leading))


def layout_in_runs(use: TensorUse) -> Layout:
    """Contiguous in the last dimension, if a thread takes whole runs of it."""
    leading, size = use.leading_dimension, types.layout(use.type.element).size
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
    records = Counter((*each[:-1], each[-1].terms) for each in {one.subscripts[: leading + 1] for one in use.accesses})
    if leading < last and (strides := _dense_strides(use)) and max(records.values()) * strides[leading] % WIDEST == 0:
        return Layout(use, strides, WIDEST)
    return strided_layout(use)


def with_aliases(form: Form, layouts: dict[TensorPath, Layout], inputs: Iterable[TensorUse]) -> Form:
    """Lets each of the inputs be one view with a tensor that is written, where that is right. It changes `layouts`."""
    for read, written in product(inputs, form.uses.values()):
        if written.written and (condition := form.may_be_same(read.path, written.path)):
            form = form.assuming(condition)
            for one, other in ((read.path, written.path), (written.path, read.path)):
                layouts[one] = layouts[one]._replace(aliases=layouts[one].aliases | {other})
    return form


def has_layout(builder: Builder, tensor: Value, layout: Layout) -> Value:
    """The kernel's own test of what a layout hopes for."""

    def stride(dimension: int) -> Value:
        return builder.cast(builder.value(ops.TENSOR_STRIDE, tensor, constant(INT, dimension)), UINT)

    address = builder.value(ops.BITCAST, builder.value(ops.TENSOR_DATA, tensor), attribute=UINT64)
    faults = [builder.arithmetic(ops.AND, builder.cast(address, UINT), layout.alignment - 1)]
    faults += [builder.arithmetic(ops.XOR, stride(dimension), wanted) for dimension, wanted in layout.strides.items()]
    return builder.eq(reduce(partial(builder.value, ops.OR), faults), 0)
