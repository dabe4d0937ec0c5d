"""Turns each use of a pointer into an access to some memory, at a 32-bit offset that counts scalars.

    if %present { atomic add (tensor_element %t, %i, 2), %v }    ->    change[add, (0, 2)] %present, %t, %i * stride, %v

The constant parts of subscripts stay apart, so that accesses to one row have one offset. Atomics on an element that
the thread owns become a read and a write.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from kbuild.compiler.analysis.paths import TensorPath, tensor_path
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.uniformity import Uniformity
from kbuild.compiler.indices.affine import Affine, Affines, materialise, subscript_form
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import TRUE, Constant, Effect, Function, Op, OpKind, Value, constant, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT64, UINT, Pointer, Scalar, Struct, Tensor, Type, Vector
from kbuild.compiler.optimise.cpu.native import NotVectorised
from kbuild.compiler.optimise.cpu.scalarise import ADDRESS

_POINTER_USES = (ops.LOAD, ops.STORE, ops.ATOMIC, ops.COMPARE_EXCHANGE)
_DERIVATIONS = (ops.MEMBER, ops.OFFSET, ops.BITCAST)
_MAX_GUARDED = 4


Kind = Literal["read", "write", "add", "atomic", "compare_exchange"]  # `add` is to a worker's private sums


class Access(NamedTuple):
    kind: Kind
    type: Scalar
    tensor: TensorPath | None  # None for a variable, groupshared memory or a table
    # The two parts of each subscript. The last counts scalars: a vector element's component, or a pointer's offset.
    subscripts: tuple[tuple[tuple[Value, int], ...], ...]
    constants: tuple[int, ...]
    combiner: OpKind | None = None


class Place(NamedTuple):
    """An access's first operands. Its values follow."""

    enabled: Value  # the same for the whole launch. An access that is not enabled gives zero
    memory: Value  # a tensor, or a pointer
    offset: Value
    innermost: Value  # the last subscript, less its constant


def place_of(op: Op) -> Place:
    return Place(*op.operands[:4])


def _access(operands: tuple[Value, ...], access: Access) -> list[Type]:
    return [] if access.kind in ("write", "add") else [access.type]


READ = OpKind("read", _access, Effect.READS)
WRITE = OpKind("change", _access, Effect.READS | Effect.WRITES)


def is_access(op: Op) -> bool:
    return op.kind is READ or op.kind is WRITE


def stride(builder: Builder, tensor: Value, dimension: int) -> Value:
    """In scalars."""
    assert isinstance(tensor.type, Tensor)
    in_bytes = builder.value(ops.TENSOR_STRIDE, tensor, constant(INT, dimension))
    shift = types.layout(tensor.type.element).alignment.bit_length() - 1
    return builder.cast(builder.value(ops.SHR, in_bytes, constant(UINT, shift)), UINT)


class LowerAccesses(Rewriter):
    def __init__(self, kernel: Function, owned: set[TensorPath], summed: set[TensorPath]) -> None:
        super().__init__(kernel, {})
        self.owned, self.summed = owned, summed
        self.threads = Uniformity(kernel, lambda op: False)
        self.affines = Affines()
        self.enabled: Value = TRUE

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind in _POINTER_USES:
            return self._access(op)
        return self._unguarded(op) if op.kind is ops.IF and self._is_guard(op) else super().rewrite(op)

    def _is_guard(self, branch: Op) -> bool:
        """Whether it only turns a few accesses on or off for the whole launch, as the test for a gradient does."""
        then, otherwise = branch.regions
        acting = [op for op in then.ops[:-1] if op.kind.effects is not Effect.NONE or op.kind.libm]
        return (
            [then.ops[-1].kind, otherwise.ops[0].kind] == [ops.YIELD, ops.YIELD]
            and 0 < len(acting) <= _MAX_GUARDED
            and all(op.kind is ops.ATOMIC for op in acting)
            and not self.threads.of(*branch.operands)
        )

    def _unguarded(self, branch: Op) -> tuple[Value, ...]:
        condition = self.enabled = self.get(branch.operands[0])
        self.rewrite_all(branch.regions[0].ops[:-1])
        self.enabled = TRUE
        return tuple(
            first
            if second is zero(second.type) and first.op and is_access(first.op) and first.op.operands[0] is condition
            else self.builder.select(condition, first, second)
            for first, second in zip(*(self.operands(arm.ops[-1]) for arm in branch.regions), strict=True)
        )

    def _access(self, op: Op) -> tuple[Value, ...]:
        builder, (pointer, *values) = self.builder, self.operands(op)
        type = pointee(pointer)
        if not isinstance(type, Scalar):
            raise NotVectorised("this keeps a pointer or a tensor in memory", op.span)
        place, tensor, forms = self._locate(pointer, type)
        parts = tuple(form.terms for form in forms), tuple(form.constant for form in forms)

        def emit(kind: Kind, *operands: Value) -> tuple[Value, ...]:
            access = Access(kind, type, tensor, *parts, op.attribute if kind == "atomic" else None)
            return builder.op(READ if kind == "read" else WRITE, *place, *operands, attribute=access)

        if op.kind is ops.LOAD or op.kind is ops.STORE:
            return emit("read" if op.kind is ops.LOAD else "write", *values)
        if op.kind is ops.COMPARE_EXCHANGE:
            return emit("compare_exchange", *values)
        if tensor in self.summed:
            emit("add", *values)
            return (zero(type),)
        if tensor in self.owned and op.attribute in (None, ops.ADD):
            (old,) = emit("read")
            emit("write", builder.add(old, values[0]) if op.attribute else values[0])
            return (old,)
        return emit("atomic", *values)

    def _locate(self, pointer: Value, type: Scalar) -> tuple[Place, TensorPath | None, list[Affine]]:
        builder, unit = self.builder, types.layout(type).size
        root, within, stays_inside = self._within(pointer, unit)
        maker, offset = root.op, self._varying_part(within)
        if maker and maker.kind in (ops.VARIABLE, ops.SHARED, ADDRESS) and origin_of(pointer) is not ops.BITCAST:
            return Place(self.enabled, root, offset, offset), None, [within]
        is_tensor = maker and maker.kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA)
        path = tensor_path(builder.function, maker.operands[0]) if maker and is_tensor else None
        if maker is None or path is None or types.layout(pointee(root)).alignment != unit:
            raise NotVectorised("this reaches memory through a pointer that is cast or chosen", builder.span)
        tensor, *subscripts = maker.operands
        forms = [subscript_form(self.affines, subscript) for subscript in subscripts]
        innermost = forms[-1] if forms and not isinstance(pointee(root), Vector) else within
        if not stays_inside:  # it may be in any other element, so no subscript's constant tells it from another access
            forms = [Affine(((materialise(builder, form), 1),)) for form in forms]
        for dimension, form in enumerate(forms):
            offset = builder.add(offset, builder.mul(self._varying_part(form), stride(builder, tensor, dimension)))
        return Place(self.enabled, tensor, offset, self._varying_part(innermost)), path, [*forms, within]

    def _varying_part(self, form: Affine) -> Value:
        return materialise(self.builder, form._replace(constant=0))

    def _within(self, pointer: Value, unit: int) -> tuple[Value, Affine, bool]:
        """The pointer that this one comes from, how many units past it this is, and whether it is in its pointee."""
        builder, stays_inside = self.builder, True
        parts: list[tuple[Affine, int]] = []
        odd_bytes: Value = constant(INT64, 0)
        while pointer.op and pointer.op.kind in _DERIVATIONS and isinstance(pointer.op.operands[0].type, Pointer):
            kind, (whole, *indices) = pointer.op.kind, pointer.op.operands
            aggregate, size = pointee(whole), types.layout(pointee(pointer)).size
            stays_inside &= kind is ops.MEMBER
            for index in indices:
                if kind is ops.MEMBER and isinstance(aggregate, Struct):
                    assert isinstance(index, Constant)
                    index, size = constant(UINT, types.layout(aggregate).offsets[int(index.number)]), 1
                if size % unit and not (isinstance(index, Constant) and index.number * size % unit == 0):
                    odd_bytes = builder.add(odd_bytes, builder.mul(builder.cast(index, INT64), size))
                elif isinstance(index, Constant):
                    parts.append((Affine((), int(index.number) * size // unit), 1))
                else:
                    parts.append((subscript_form(self.affines, index), size // unit))
            pointer = whole
        odd_units = builder.value(ops.SHR, odd_bytes, constant(UINT, unit.bit_length() - 1))
        return pointer, self.affines.sum(*parts, (subscript_form(self.affines, odd_units), 1)), stays_inside
