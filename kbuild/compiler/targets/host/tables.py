"""The constant tables, declared in common/host.h, that tell the runtime how to pass arguments and what to check."""

from __future__ import annotations

from kbuild.compiler.analysis.access import TensorAccess
from kbuild.compiler.analysis.usage import Use
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import BOOL, UINT64, Pointer, Role, Scalar, Sequence, Struct, Tensor, Type, Vector
from kbuild.compiler.targets.cfamily.names import string_literal


def dtype(element: Type) -> str:
    scalar = types.scalar_of(element)
    assert scalar
    return f"kb::host::DType::{'boolean' if scalar is BOOL else scalar.dtype}"


class Tables:
    """One file's tables. Each method adds what it needs to `lines`, and returns an initialiser that refers to that."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._types: dict[Type, str] = {}

    def signature(self, routine: Routine) -> str:
        parameters = self.type(Struct(routine.name, routine.parameters))
        tensors = [_tensor_row(tensor, routine.is_kernel) for tensor in routine.access.tensors]
        return f"{{{parameters}, {len(tensors)}, {self.array('TensorParameter', 'tensors', tensors)}}}"

    def type(self, type: Type) -> str:
        if type not in self._types:
            contents = self._contents(type)
            name = f"type_{len(self.lines)}"
            self.lines.append(f"static const kb::host::Type {name} = {{{string_literal(type.name)}, {contents}}};")
            self._types[type] = f"&{name}"
        return self._types[type]

    def _contents(self, type: Type) -> str:
        if isinstance(type, Struct) and type.role in (Role.ENUM, Role.TORCH_TENSOR):
            return self._contents(type.fields[0].type)
        size = types.layout(type).size
        if isinstance(type, Scalar):
            return f"kb::host::Type::scalar, {dtype(type)}, {size}"
        if isinstance(type, Pointer):
            alignment = types.layout(type.pointee).alignment
            return f"kb::host::Type::address, {dtype(UINT64)}, {size}, {alignment}"
        if isinstance(type, Sequence):
            fields = self.array("Field", "fields", [f"{{nullptr, {self.type(type.element)}}}"])
            return f"kb::host::Type::sequence, {{}}, {size}, {type.length}, {fields}"
        if isinstance(type, Tensor):
            return f"kb::host::Type::tensor, {{}}, {size}"
        assert isinstance(type, Struct)
        if type.role is Role.DIFF_TENSOR:
            return f"kb::host::Type::diff_tensor, {{}}, {size}"
        rows = [
            f"{{{string_literal(field.name)}, {self.type(field.type)}, {offset}}}"
            for field, offset in zip(type.fields, types.layout(type).offsets, strict=True)
        ]
        return f"kb::host::Type::record, {{}}, {size}, {len(rows)}, {self.array('Field', 'fields', rows)}"

    def array(self, row_type: str, stem: str, rows: list[str]) -> str:
        if not rows:
            return "nullptr"
        name = f"{stem}_{len(self.lines)}"
        self.lines += [f"static const kb::host::{row_type} {name}[] = {{", *(f"    {row}," for row in rows), "};"]
        return name


def _tensor_row(tensor: TensorAccess, of_kernel: bool) -> str:
    usage = tensor.usage
    uses = {
        "reads": usage.loaded,
        "writes": usage.stored,
        # A host function may pass any of its tensors on.
        "measures": usage.use & (Use.SIZE | Use.STRIDE | Use.RANK) or not of_kernel,
        "any_rank": Use.RANK in usage.use,
        "escapes": Use.ESCAPE in usage.use,
        "contiguous": Use.ESCAPE in usage.use and Use.STRIDE not in usage.use,
        "gradient": tensor.is_gradient,
        "required": tensor.is_gradient and usage.use & (Use.UNTESTED | Use.ESCAPE),
    }
    flags = " | ".join(f"kb::host::{name}" for name, holds in uses.items() if holds) or "0"
    lanes = tensor.element.length if isinstance(tensor.element, Vector) else 0
    masks = f"{usage.subscripts:#b}, {usage.narrowed_sizes:#b}, {usage.narrowed_strides:#b}"
    return f"{{{string_literal(tensor.name)}, {tensor.offset}, {dtype(tensor.element)}, {lanes}, {flags}, {masks}}}"
