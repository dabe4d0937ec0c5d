"""Lowers every use of a pointer for the vectoriser. Offsets count scalars, and leave out the subscripts' constants.

    load (tensor_element %t, %i, 2)      ->      read[+ (0, 2, 0)] true, %t, %i * stride

So the accesses to one row have one offset. Atomics on a private tensor become a read and a write, and `add` is to a
worker's own sums.
"""

from __future__ import annotations

from collections.abc import Collection

from kbuild.compiler.analysis.paths import TensorPath, tensor_path
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.indices.accesses import MEMORY_OPS, locate
from kbuild.compiler.indices.affine import Affine, materialise
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Value, constant, pointee, zero
from kbuild.compiler.ir.types import INT, INT64, UINT, Scalar, Tensor, Vector
from kbuild.compiler.optimise.cpu.native import NotVectorised
from kbuild.compiler.optimise.cpu.scalarise import ADDRESS
from kbuild.compiler.optimise.scalar_accesses import Kind, LowerAccesses, Scalars, place_of


def stride(builder: Builder, tensor: Value, dimension: int) -> Value:
    """A tensor's stride, in scalars."""
    assert isinstance(tensor.type, Tensor)
    in_bytes = builder.value(ops.TENSOR_STRIDE, tensor, constant(INT, dimension))
    shift = types.layout(tensor.type.element).alignment.bit_length() - 1
    return builder.cast(builder.value(ops.SHR, in_bytes, constant(UINT, shift)), UINT)


def innermost(op: Op) -> Affine:
    """The subscript of an access that counts scalars if its tensor is dense."""
    subscripts: tuple[Affine, ...] = op.attribute.subscripts
    memory = place_of(op).memory.type
    has_components = not isinstance(memory, Tensor) or isinstance(memory.element, Vector)
    return subscripts[-1] if has_components or len(subscripts) == 1 else subscripts[-2]


class LowerForVectors(LowerAccesses):
    def __init__(self, kernel: Function, private: Collection[TensorPath], summed: Collection[TensorPath]) -> None:
        super().__init__(kernel)
        self.private, self.summed = private, summed

    def lowers(self, op: Op) -> bool:
        return op.kind in MEMORY_OPS

    def lower(self, op: Op) -> tuple[Value, ...]:
        builder, (pointer, *values) = self.builder, self.operands(op)
        type = pointee(pointer)
        if not isinstance(type, Scalar):
            raise NotVectorised("this keeps a pointer or a tensor in memory", op.span)
        memory, path, subscripts = self._locate(pointer, types.layout(type).size)
        offset = materialise(builder, subscripts[-1]._replace(constant=0))
        for dimension, form in enumerate(subscripts[:-1]):
            varying = materialise(builder, form._replace(constant=0))
            offset = builder.add(offset, builder.mul(varying, stride(builder, memory, dimension)))

        def emit(kind: Kind, *operands: Value) -> tuple[Value, ...]:
            combiner = op.attribute if kind == "atomic" else None
            return self.emit(Scalars(kind, type, path, combiner, subscripts), memory, offset, *operands)

        if op.kind is ops.LOAD or op.kind is ops.STORE:
            return emit("read" if op.kind is ops.LOAD else "write", *values)
        if op.kind is ops.COMPARE_EXCHANGE:
            return emit("compare_exchange", *values)
        if path in self.summed:
            emit("add", *values)
            return (zero(type),)
        if path in self.private and op.attribute in (None, ops.ADD):
            (old,) = emit("read")
            emit("write", builder.add(old, values[0]) if op.attribute else values[0])
            return (old,)
        return emit("atomic", *values)

    def _locate(self, pointer: Value, unit: int) -> tuple[Value, TensorPath, tuple[Affine, ...]]:
        """Its memory, which tensor that is, and its subscripts. The last of those counts units past the element."""
        builder, affines, location = self.builder, self.affines, locate(pointer)
        within, odd_steps = location.offset(affines, unit)
        odd_bytes: Value = constant(INT64, 0)
        for index, size in odd_steps:
            odd_bytes = builder.add(odd_bytes, builder.mul(builder.cast(index, INT64), size))
        odd_units = builder.value(ops.SHR, odd_bytes, constant(UINT, unit.bit_length() - 1))
        within, maker = affines.sum((within, 1), (affines.of(odd_units), 1)), location.root.op
        if maker and maker.kind in (ops.VARIABLE, ops.SHARED, ADDRESS) and origin_of(pointer) is not ops.BITCAST:
            return location.root, (), (within,)
        is_tensor = maker and maker.kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA)
        path = tensor_path(builder.function, maker.operands[0]) if maker and is_tensor else None
        if maker is None or path is None or types.layout(pointee(location.root)).alignment != unit:
            raise NotVectorised("this reaches memory through a pointer that is cast or chosen", builder.span)
        subscripts = list(map(affines.of, maker.operands[1:]))
        if not location.stays_inside:  # it may be in any element, so no subscript's constant tells it from another
            subscripts = [Affine(((materialise(builder, form), 1),)) for form in subscripts]
        return maker.operands[0], path, (*subscripts, within)
