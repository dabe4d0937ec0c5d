"""Lowers a variant's accesses to tensors. Offsets count bytes, with the strides of the schedule's layouts.

    load (tensor_element %t, %i, 2)      ->      read true, %t, 12 * %i + 8

An exchange on a private tensor needs no atomic, and becomes a read and a write. Where a layout is only hoped for, an
access also takes, last, the offset that is right for any strides.
"""

from __future__ import annotations

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.accesses import Access
from kbuild.compiler.indices.affine import Affine, materialise
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Op, Value, constant, pointee, zero
from kbuild.compiler.ir.types import INT, UINT, Vector
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, helper
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.scalar_accesses import LowerAccesses, Scalars


class LowerForCuda(LowerAccesses):
    def __init__(self, form: Form, layouts: dict[TensorPath, Layout]) -> None:
        super().__init__(form.kernel)
        self.layouts = layouts
        self.accesses = {
            access.op: access
            for use in form.uses.values()
            for access in use.accesses
            if not use.escapes and access.kind != "atomic" and (access.kind != "take" or use.path in form.private)
        }

    def lowers(self, op: Op) -> bool:
        return op in self.accesses

    def lower(self, op: Op) -> tuple[Value, ...]:
        builder, access, type = self.builder, self.accesses[op], pointee(op.operands[0])
        tensor, layout = self.get(access.tensor), self.layouts[access.path]
        laid_out = [layout, layout.required] if layout.is_hope else [layout]
        scalar, found = layout.use.scalar, list[Value]()
        places = list(zip(*(self._offsets(access, each) for each in laid_out), strict=True))
        if access.kind in ("read", "take"):
            found = [self.emit(Scalars("read", scalar, access.path), tensor, *place)[0] for place in places]
        if access.kind != "read":
            value = self.get(op.operands[1])
            parts = builder.members(value) if isinstance(type, Vector) else [value]
            if found:
                parts = [*helper(builder, PURE, "after", (), scalar, found[0], value, tensor)]
            writing = Scalars("add" if access.kind == "add" else "write", scalar, access.path)
            for (offset, *other), part in zip(places, parts, strict=True):
                self.emit(writing, tensor, offset, part, *other)
        if not found:
            return tuple(zero(result.type) for result in op.results)
        return (builder.make(type, found) if isinstance(type, Vector) else found[0],)

    def _offsets(self, access: Access, layout: Layout) -> list[Value]:
        """Those of the scalars that the access moves."""
        type, start = pointee(access.op.operands[0]), self._offset(access, layout)
        components = range(type.length) if isinstance(type, Vector) else [access.component or 0]
        size = types.layout(layout.use.scalar).size
        return [materialise(self.builder, start.plus(index * size)) for index in components]

    def _offset(self, access: Access, layout: Layout) -> Affine:
        builder, affines = self.builder, self.affines
        strides = {0: types.layout(layout.use.type.element).size} if access.is_flat else layout.strides
        parts = []
        for dimension, subscript in enumerate(access.subscripts):
            value = materialise(builder, subscript.substitute(self.get))
            if dimension in strides:
                parts.append((affines.of(value), strides[dimension]))
            else:
                stride = builder.value(ops.TENSOR_STRIDE, self.get(access.tensor), constant(INT, dimension))
                parts.append((affines.of(builder.mul(value, builder.cast(stride, UINT))), 1))
        return affines.sum(*parts)
