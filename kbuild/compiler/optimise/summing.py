"""A form of a plain function's backward kernel that sums a broadcast input's gradient as it goes.

    if x.grad is there { store x.grad, %g }      ->      the same;  if x.sum is there { atomic add x.sum, %g }

The runtime gives each input one of the two: a gradient for every position, or a zeroed sum of the input's own shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Value
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.types import DOUBLE, FLOAT
from kbuild.compiler.passes.primal import is_present

_MAX_SUMS = 6  # each takes registers, whether it is there or not
_MAX_PARAMETER_BYTES = 3000


def can_be_summed(kernel: Function, gradients: Sequence[TensorPath]) -> bool:
    """Only a function of values can, if it has an input besides for one to be broadcast against."""
    positions = positions_of(kernel)
    if not positions or positions.has_views or not 0 < len(gradients) <= _MAX_SUMS:
        return False
    inputs = {path[0] for path in positions.slices if kernel.parameters[path[0]].name not in positions.results}
    size = sum(types.layout(each.type).size for each in kernel.parameters)
    return len(inputs) > 1 and size <= _MAX_PARAMETER_BYTES


def add_sums(kernel: Function, gradients: Sequence[TensorPath]) -> dict[TensorPath, Value]:
    """Gives a kernel that has no ops yet a parameter for each gradient's sum, before its positions."""
    *given, last = kernel.parameters
    model, sums = positions_of(kernel), dict[TensorPath, Value]()
    assert model
    positions = model.mirrored({at: at for at in range(len(given))}, model.results)
    positions.follow_model()
    for path in gradients:
        tensor = reduce(types.member_type, path[1:], given[path[0]].type)
        is_wide = isinstance(tensor, types.Tensor) and tensor.element is DOUBLE
        positions.slices[len(given) + len(sums),] = model.slices[path]._replace(is_sum=True)
        sums[path] = Value(types.tensor(DOUBLE if is_wide else FLOAT), f"{given[path[0]].name}.sum{len(sums)}")
    positions.model, last.type = None, positions
    kernel.body.arguments = (*given, *sums.values(), last)
    return sums


def add_to_sum(builder: Builder, tensor: Value, subscripts: Sequence[Value], term: Value) -> None:
    assert isinstance(tensor.type, types.Tensor)
    with builder.when(is_present(builder, tensor)):
        element = builder.value(ops.TENSOR_ELEMENT, tensor, *subscripts, attribute=ops.IF_PRESENT)
        builder.op(ops.ATOMIC, element, builder.cast(term, tensor.type.element), attribute=ops.ADD)
