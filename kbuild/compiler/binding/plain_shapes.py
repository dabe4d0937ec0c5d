"""The checks that a plain function's entry point makes of its tensors' trailing dimensions, with no `require`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from kbuild.compiler.binding.arithmetic import Arithmetic
from kbuild.compiler.binding.expressions import Expression, Shape, shape_of
from kbuild.compiler.binding.own_backward import BACKWARD_SUFFIX
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Value
from kbuild.compiler.options import EntryPoint
from kbuild.compiler.targets.host.printer import as_message

_Dimension = tuple[str, int]  # of the tensor of that name


class PlainShapes:
    """Adds the checks to a host function. `values` has its parameters, and gains the outputs as they are made."""

    def __init__(
        self, entry_point: EntryPoint, kernel: Routine, arithmetic: Arithmetic, values: Mapping[str, Value]
    ) -> None:
        self.entry_point = entry_point
        self.kernel = kernel
        self.arithmetic = arithmetic
        self.builder = arithmetic.builder
        self.values = values

    def require_fixed_shapes(self) -> None:
        """A tensor that stands for a vector or an array must end in that one's lengths."""
        builder = self.builder
        for tensor in self.kernel.access.tensors:
            part, is_given = self.kernel.slice_of(tensor), self.kernel.parameters[tensor.path[0]].name in self.values
            if not (part and part.shape and is_given) or tensor.is_gradient:
                continue
            rank, sizes, _ = shape_of(builder, self._tensor(tensor.name))
            fits = reduce(builder.and_, map(builder.eq, sizes, part.shape))
            message = as_message(f"`{tensor.name}` is a {part.type_name}, so its shape must end in {part.shape}")
            message += ", but ends in {shape}"
            is_fine = builder.or_(self._is_absent(tensor.name), fits)
            self.arithmetic.require(is_fine, self.entry_point.name.span, message, rank, *sizes)

    def require_whole_rows(self, outputs: Mapping[str, Shape], conditions: Sequence[Expression]) -> None:
        """A view must not be longer than the sizes that its loops stop at, unless the manifest says that it may."""

        def is_stated(row: _Dimension, stop: _Dimension) -> bool:
            name, at = stop
            if name in outputs and not any(map(_is_tensors_size, outputs[name].sizes[at : at + 1])):
                return True
            return any(self._reads(each, row) and self._reads(each, stop) for each in conditions)

        # A backward kernel takes whatever its forward kernel took.
        if self.kernel.positions is None or self.entry_point.name.text.endswith(BACKWARD_SUFFIX):
            return
        for row, (least, stops) in self.kernel.positions.extents.items():
            if row[0] not in outputs and not any(is_stated(row, stop) for stop in stops):
                self._require_whole_row(row, least, stops)

    def _require_whole_row(self, row: _Dimension, least: int, stops: list[_Dimension]) -> None:
        builder, size = self.builder, self._size(row)
        excuses = [builder.arithmetic(ops.LE, size, self._size(stop)) for stop in stops]
        excuses += [builder.arithmetic(ops.LE, size, least)] if least else []
        excuses += [self._is_absent(name) for name, _ in (row, *stops)]
        own, other = (f"{name}.shape[{at}]" for name, at in (row, stops[0]))
        message = (
            f"`{own}` is {{}} at each position, but the function stops at `{other}`, which is {{}}; "
            f'to ignore the rest, pass a slice of `{row[0]}` or add `require = "{own} >= {other}"`'
        )
        is_fine = reduce(builder.or_, excuses)
        self.arithmetic.require(is_fine, self.entry_point.name.span, message, size, self._size(stops[0]))

    def _tensor(self, name: str) -> Value:
        first, *path = next(each.path for each in self.kernel.access.tensors if each.name == name)
        return reduce(self.builder.extract, path, self.values[self.kernel.parameters[first].name])

    def _size(self, dimension: _Dimension) -> Value:
        name, at = dimension
        return shape_of(self.builder, self._tensor(name)).sizes[at]

    def _is_absent(self, name: str) -> Value:
        return self.builder.eq(shape_of(self.builder, self._tensor(name)).rank, 0)

    def _reads(self, condition: Expression, dimension: _Dimension) -> bool:
        name, at = dimension
        return condition.reads_size(self._tensor(name), at)


def _is_tensors_size(size: Value) -> bool:
    """Whether an output's size is copied from a tensor, rather than worked out."""
    return size.op is not None and size.op.kind is ops.TENSOR_SIZE
