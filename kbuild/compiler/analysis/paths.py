"""Which part of which parameter a value is."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Value
from kbuild.compiler.ir.types import Role, Struct, Type, has_role, member_type

# A region's argument, then indices into it. None stands for an index, or a whole, that cannot be told.
Path = tuple[Value | int | None, ...]
# A parameter's position, then the indices of members.
TensorPath = tuple[int, ...]
Dimension = tuple[TensorPath, int]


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


def part_name(name: str, type: Type, indices: TensorPath) -> str:
    """Of a part of a parameter, as a Python caller would write it: `scene.layers[1].grad`."""
    for index in indices:
        if has_role(type, Role.DIFF_TENSOR):
            return f"{name}.grad" if index else name
        if not isinstance(type, Struct):
            name += f"[{index}]"
        elif type.role is Role.PLAIN:
            name += f".{type.fields[index].name}"
        type = member_type(type, index)
    return name


def name_at(kernel: Function, path: TensorPath) -> str:
    parameter = kernel.parameters[path[0]]
    return part_name(parameter.name or f"_{path[0]}", parameter.type, path[1:])
