"""Turns subscripts into 32-bit byte offsets, and each access into one op for each scalar.

    if %present { atomic add (tensor_element %t, %i, 2), %v }      ->      change[add] %present, %t, 12 * %i + 8, %v

An exchange on an element that the thread owns needs no atomic, and becomes a read and a write.
"""

from __future__ import annotations

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import Uniformity
from kbuild.compiler.indices.accesses import Access as Touch
from kbuild.compiler.indices.affine import Affine, Affines, materialise, subscript_form
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Effect, Function, Op, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, INT, UINT, Pointer, Vector
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, READ, WRITE, Scalars, helper
from kbuild.compiler.optimise.cuda.layouts import Layout


class LowerAccesses(Rewriter):
    def __init__(self, kernel: Function, layouts: dict[TensorPath, Layout], owned: set[TensorPath]) -> None:
        super().__init__(kernel, {})
        self.threads = Uniformity(kernel, lambda op: False)
        self.affines = Affines()
        self.enabled: Value = constant(BOOL, True)
        self.accesses: dict[Op, tuple[Touch, Layout]] = {}
        for layout in layouts.values():
            simple = {"read", "write", "add", *["take"] * (layout.use.path in owned)}
            if not layout.use.escapes:
                self.accesses |= {touch.op: (touch, layout) for touch in layout.use.accesses if touch.kind in simple}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.accesses:
            return self._access(op, *self.accesses[op])
        return self._predicated(op) if op.kind is ops.IF and self._only_accesses(op) else super().rewrite(op)

    def _only_accesses(self, branch: Op) -> bool:
        """And it goes the same way for the whole launch, as the test for an absent gradient does."""
        inner = [op for arm in branch.regions for op in arm.ops if op.kind is not ops.YIELD]
        acting = [op for op in inner if op.kind.effects is not Effect.NONE or op.kind.libm]
        return (
            not self.threads.of(*branch.operands) and all(op in self.accesses for op in acting) and 0 < len(acting) <= 4
        )

    def _predicated(self, branch: Op) -> tuple[Value, ...]:
        builder, condition = self.builder, self.get(branch.operands[0])
        for arm, enabled in zip(branch.regions, (condition, builder.not_(condition)), strict=True):
            self.enabled = enabled
            self.rewrite_all(arm.ops[:-1])
        self.enabled = constant(BOOL, True)
        return tuple(
            first
            if second is zero(second.type) and first.op and first.op.kind is READ and first.op.operands[0] is condition
            else builder.select(condition, first, second)
            for first, second in zip(*(self.operands(arm.ops[-1]) for arm in branch.regions), strict=True)
        )

    def _offset(self, element: Op, layout: Layout) -> Affine:
        builder, (tensor, *subscripts) = self.builder, self.operands(element)
        parts = []
        for dimension, subscript in enumerate(subscripts):
            form = subscript_form(self.affines, subscript)
            if dimension in layout.strides:
                parts.append((form, layout.strides[dimension]))
            else:
                stride = builder.cast(builder.value(ops.TENSOR_STRIDE, tensor, constant(INT, dimension)), UINT)
                parts.append((self.affines.of(builder.mul(materialise(builder, form), stride)), 1))
        return self.affines.sum(*parts)

    def _access(self, op: Op, touch: Touch, layout: Layout) -> tuple[Value, ...]:
        builder, pointer = self.builder, op.operands[0].type
        assert isinstance(pointer, Pointer)
        scalar, whole = types.scalar_of(pointer.pointee), isinstance(pointer.pointee, Vector)
        assert scalar
        start, size = self._offset(touch.element, layout), types.layout(scalar).size
        components = range(types.member_count(pointer.pointee)) if whole else [touch.component or 0]
        places = [
            (
                self.enabled,
                self.get(touch.element.operands[0]),
                materialise(builder, start._replace(constant=start.constant + index * size)),
            )
            for index in components
        ]
        found = []
        if touch.kind in ("read", "take"):
            found = [
                builder.value(READ, *place, attribute=Scalars("read", layout.use.path, scalar)) for place in places
            ]
        if touch.kind != "read":
            value = self.get(op.operands[1])
            access = Scalars("add" if touch.kind == "add" else "write", layout.use.path, scalar)
            parts = builder.members(value) if whole else [value]
            if found:
                parts = [*helper(builder, PURE, "after", (), scalar, found[0], value, places[0][1])]
            for place, part in zip(places, parts, strict=True):
                builder.op(WRITE, *place, part, attribute=access)
        if not found:
            return tuple(zero(result.type) for result in op.results)
        return (builder.make(pointer.pointee, found) if whole else found[0],)
