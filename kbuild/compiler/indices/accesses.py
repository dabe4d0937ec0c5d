"""How a flattened kernel uses each of its tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kbuild.compiler.analysis.paths import TensorPath, name_at, tensor_path
from kbuild.compiler.analysis.pointers import source_of
from kbuild.compiler.indices.affine import Affine, Affines, subscript_form
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value
from kbuild.compiler.ir.types import Pointer, Tensor

# `add` is an atomic add whose result is unused, `take` an atomic exchange, and `atomic` any other.
Kind = Literal["read", "write", "add", "take", "atomic"]

_ACCESSES = (ops.LOAD, ops.STORE, ops.ATOMIC, ops.COMPARE_EXCHANGE)
_LAUNCH_INDICES = (ops.GLOBAL_INDEX, ops.THREAD_INDEX, ops.BLOCK_INDEX)


class Access(NamedTuple):
    op: Op
    kind: Kind
    element: Op  # its `tensor_element`
    subscripts: tuple[Affine, ...]
    component: int | None  # of a vector element, if it is only that


@dataclass
class TensorUse:
    path: TensorPath
    type: Tensor
    name: str
    accesses: list[Access] = field(default_factory=list)
    escapes: bool = False  # it is also reached through pointers that `accesses` does not show

    @property
    def written(self) -> bool:
        return self.escapes or any(access.kind != "read" for access in self.accesses)

    @property
    def only_added(self) -> bool:
        return not self.escapes and bool(self.accesses) and all(access.kind == "add" for access in self.accesses)


def global_axis(atom: Value) -> int | None:
    axis: int | None = atom.op.attribute if atom.op and atom.op.kind is ops.GLOBAL_INDEX else None
    return axis


def launch_axes(kernel: Function) -> set[int]:
    """Those along which its threads can tell themselves apart."""
    return {op.attribute for op in kernel.body.walk() if op.kind in _LAUNCH_INDICES}


def tensor_uses(kernel: Function, affines: Affines) -> dict[TensorPath, TensorUse] | None:
    """None if it cannot tell which tensor, or which memory, some access goes to."""
    body = list(kernel.body.walk())
    users: dict[Value, list[Op]] = {}
    for op in body:
        for operand in op.operands:
            users.setdefault(operand, []).append(op)
    uses: dict[TensorPath, TensorUse] = {}
    for op in body:
        if op.kind in _ACCESSES:
            source = source_of(op.operands[0])
            if source is None or source.kind not in (ops.VARIABLE, ops.SHARED, ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
                return None
        if op.kind is ops.TEXT and any(
            isinstance(part, Tensor) for each in op.operands for part in types.contained_types(each.type)
        ):
            return None
        if op.kind is not ops.TENSOR_ELEMENT and (op.kind is not ops.TENSOR_DATA or _only_tested(op.result, users)):
            continue
        if (path := tensor_path(kernel, op.operands[0])) is None:
            return None
        assert isinstance(op.operands[0].type, Tensor)
        use = uses.setdefault(path, TensorUse(path, op.operands[0].type, name_at(kernel, path)))
        use.escapes |= op.kind is ops.TENSOR_DATA
        subscripts = tuple(subscript_form(affines, subscript) for subscript in op.operands[1:])
        _follow(use, op, op.result, subscripts, None, users)
    return uses


def _only_tested(data: Value, users: dict[Value, list[Op]]) -> bool:
    """As a gradient's address is, for null."""
    casts = users.get(data, [])
    numbers = all(op.kind is ops.BITCAST and not isinstance(op.result.type, Pointer) for op in casts)
    return numbers and all(user.kind in (ops.EQ, ops.NE) for op in casts for user in users.get(op.result, []))


def _follow(
    use: TensorUse,
    element: Op,
    pointer: Value,
    subscripts: tuple[Affine, ...],
    component: int | None,
    users: dict[Value, list[Op]],
) -> None:
    for op in users.get(pointer, []):
        if op.kind is ops.MEMBER and isinstance(index := op.operands[1], Constant):
            _follow(use, element, op.result, subscripts, int(index.number), users)
        elif op.kind in _ACCESSES and pointer not in op.operands[1:]:
            use.accesses.append(Access(op, _kind(op, users), element, subscripts, component))
        else:
            use.escapes = True


def _kind(op: Op, users: dict[Value, list[Op]]) -> Kind:
    if op.kind is ops.LOAD or op.kind is ops.STORE:
        return "read" if op.kind is ops.LOAD else "write"
    if op.kind is ops.ATOMIC and op.attribute is None:
        return "take"
    return "add" if op.attribute is ops.ADD and op.result not in users else "atomic"
