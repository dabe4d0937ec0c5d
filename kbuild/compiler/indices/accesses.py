"""Where each load, store and atomic of a canonical kernel goes, by subscripts or through a pointer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kbuild.compiler.analysis.paths import TensorPath, name_at, tensor_path
from kbuild.compiler.analysis.pointers import source_of, tensor_of
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Op, Value, constant, pointee
from kbuild.compiler.ir.types import UINT, Pointer, Scalar, Struct, Tensor

# `add` is an atomic add whose result is unused, `take` an atomic exchange, and `atomic` any other.
Kind = Literal["read", "write", "add", "take", "atomic"]

MEMORY_OPS = (ops.LOAD, ops.STORE, ops.ATOMIC, ops.COMPARE_EXCHANGE)
_DERIVATIONS = (ops.MEMBER, ops.OFFSET, ops.BITCAST)


class Location(NamedTuple):
    """A pointer as the one that it is derived from, plus indices that each count steps of some bytes."""

    root: Value
    steps: list[tuple[Value, int]]
    stays_inside: bool  # of what the root points to

    def offset(self, affines: Affines, unit: int) -> tuple[Affine, list[tuple[Value, int]]]:
        """The sum of the steps that are whole units, in units; and the other steps."""
        parts, others = [], []
        for index, size in self.steps:
            if size % unit == 0:
                parts.append((affines.of(index), size // unit))
            elif isinstance(index, Constant) and index.number * size % unit == 0:
                parts.append((Affine((), int(index.number) * size // unit), 1))
            else:
                others.append((index, size))
        return affines.sum(*parts), others


def locate(pointer: Value) -> Location:
    steps: list[tuple[Value, int]] = []
    stays_inside = True
    while (op := pointer.op) and op.kind in _DERIVATIONS and isinstance(op.operands[0].type, Pointer):
        whole, index = op.operands[0], op.operands[-1]
        if op.kind is ops.MEMBER and isinstance(pointee(whole), Struct) and isinstance(index, Constant):
            steps.append((constant(UINT, types.layout(pointee(whole)).offsets[int(index.number)]), 1))
        elif op.kind is not ops.BITCAST:
            steps.append((index, types.layout(pointee(pointer)).size))
        pointer, stays_inside = whole, stays_inside and op.kind is ops.MEMBER
    return Location(pointer, steps, stays_inside)


class Access(NamedTuple):
    """An access to one element of a tensor."""

    op: Op
    kind: Kind
    path: TensorPath
    tensor: Value
    subscripts: tuple[Affine, ...]
    component: int | None  # of a vector element, if it is only that
    is_flat: bool  # its one subscript counts elements from `data_ptr()`, whatever the tensor's strides

    @property
    def atoms(self) -> list[Value]:
        return [atom for subscript in self.subscripts for atom in subscript.atoms]


def access_of(facts: Facts, op: Op, is_result_used: bool = True) -> Access | None:
    """None unless the memory op is seen to reach an element of a parameter, or a fixed component of one."""
    pointer, component = op.operands[0], None
    if pointer.op and pointer.op.kind is ops.MEMBER and isinstance(index := pointer.op.operands[1], Constant):
        pointer, component = pointer.op.operands[0], int(index.number)
    location = locate(pointer)
    root = location.root.op
    if root is None or root.kind not in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA) or pointer.type is not root.result.type:
        return None
    tensor, subscripts = root.operands[0], tuple(map(facts.affines.of, root.operands[1:]))
    offset, odd_steps = location.offset(facts.affines, types.layout(pointee(pointer)).size)
    path, is_flat = tensor_path(facts.function, tensor), root.kind is ops.TENSOR_DATA
    if path is None or odd_steps or (location.steps and not is_flat):
        return None
    return Access(op, _kind(op, is_result_used), path, tensor, subscripts or (offset,), component, is_flat)


def _kind(op: Op, is_result_used: bool) -> Kind:
    if op.kind is ops.LOAD or op.kind is ops.STORE:
        return "read" if op.kind is ops.LOAD else "write"
    if op.kind is ops.ATOMIC and op.attribute is None:
        return "take"
    return "add" if op.attribute is ops.ADD and not is_result_used else "atomic"


@dataclass
class TensorUse:
    path: TensorPath
    type: Tensor
    name: str
    accesses: list[Access] = field(default_factory=list)  # in the kernel's order
    escapes: bool = False  # it is also reached in ways that `accesses` does not show
    changes_unseen: bool = False  # one of those may write it

    @property
    def written(self) -> bool:
        return self.changes_unseen or any(access.kind != "read" for access in self.accesses)

    @property
    def only_added(self) -> bool:
        return not self.escapes and bool(self.accesses) and all(access.kind == "add" for access in self.accesses)

    @property
    def is_flat(self) -> bool:
        return any(access.is_flat for access in self.accesses)

    @property
    def leading_dimension(self) -> int | None:
        """The last whose subscript is not always constant."""
        if len({len(access.subscripts) for access in self.accesses}) != 1 or self.escapes:
            return None
        return max(
            (at for access in self.accesses for at, each in enumerate(access.subscripts) if each.terms), default=None
        )

    @property
    def scalar(self) -> Scalar:
        scalar = types.scalar_of(self.type.element)
        assert scalar
        return scalar


Uses = dict[TensorPath, TensorUse]


def tensor_uses(facts: Facts) -> Uses | None:
    """None if it cannot tell which tensor, or which memory, some access goes to."""
    kernel, uses = facts.function, Uses()
    body = list(kernel.body.walk())
    used = {operand for op in body for operand in op.operands}
    # A gradient's address is also compared with null, which reaches no memory.
    untested = {operand for op in body if op.kind not in (ops.EQ, ops.NE) for operand in op.operands}
    for op in body:
        if op.kind in MEMORY_OPS:
            source = source_of(op.operands[0])
            if source is None or source.kind not in (ops.VARIABLE, ops.SHARED, ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
                return None
        elif op.kind is ops.TEXT:
            if any(isinstance(part, Tensor) for each in op.operands for part in types.contained_types(each.type)):
                return None
        elif op.kind in _DERIVATIONS and (isinstance(op.result.type, Pointer) or op.result not in untested):
            continue
        for position, operand in enumerate(op.operands):
            if not isinstance(operand.type, Pointer) or (tensor := tensor_of(operand)) is None:
                continue
            if (path := tensor_path(kernel, tensor)) is None:
                return None
            assert isinstance(tensor.type, Tensor)
            use = uses[path] = uses.get(path) or TensorUse(path, tensor.type, name_at(kernel, path))
            is_access = op.kind in MEMORY_OPS and position == 0
            access = access_of(facts, op, not used.isdisjoint(op.results)) if is_access else None
            if access and (not use.accesses or access.is_flat == use.accesses[0].is_flat):
                use.accesses.append(access)
            else:
                use.escapes = True
                use.changes_unseen |= op.kind not in ops.TILE_READS
    return uses
