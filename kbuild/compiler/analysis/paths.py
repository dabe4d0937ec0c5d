"""Which part of which parameter a value is."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Value

# A region's argument, then indices into it. None stands for an index, or a whole, that cannot be told.
Path = tuple[Value | int | None, ...]
# A parameter's position, then the indices of members.
TensorPath = tuple[int, ...]


def path_of(value: Value) -> Path:
    if value.op and value.op.kind is ops.EXTRACT:
        index = value.op.operands[1]
        return (*path_of(value.op.operands[0]), int(index.number) if isinstance(index, Constant) else None)
    if value.op and value.op.kind is ops.DETACH:
        return path_of(value.op.operands[0])
    return (None if value.op else value,)


def may_overlap(first: Path, second: Path) -> bool:
    if None in (first[0], second[0]):
        return True
    return all(one == other or None in (one, other) for one, other in zip(first, second, strict=False))


def tensor_path(kernel: Function, tensor: Value) -> TensorPath | None:
    root, *indices = path_of(tensor)
    if not isinstance(root, Value) or root not in kernel.parameters or None in indices:
        return None
    return (kernel.parameters.index(root), *(index for index in indices if isinstance(index, int)))
