"""The constant tables, declared in common/host.h, that tell the runtime how to pass arguments and what to check."""

from __future__ import annotations

from kbuild.compiler.analysis.access import TensorAccess
from kbuild.compiler.analysis.usage import Use
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import BOOL, UINT64, Pointer, Scalar, Struct, Type, Vector
from kbuild.compiler.parameters import Form, form_of
from kbuild.compiler.targets.cfamily.names import string_literal
from kbuild.compiler.targets.cfamily.syntax import initialiser


def dtype(element: Type) -> str:
    scalar = types.scalar_of(element)
    assert scalar
    return f"kb::host::DType::{'boolean' if scalar is BOOL else scalar.dtype}"


class Tables:
    """One file's tables. Each method adds what it needs to `lines`, and returns an initialiser that refers to that."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._forms: dict[Form, str] = {}

    def signature(self, routine: Routine) -> str:
        parameters, positions = self.type(Struct(routine.name, routine.parameters)), routine.positions
        tensors = [_tensor_row(tensor, routine) for tensor in routine.access.tensors]
        rows = self.array("TensorParameter", "tensors", tensors)
        fields = [parameters, len(tensors), rows]
        if positions:
            seed = next((at for at, each in enumerate(routine.access.tensors) if each.name == positions.seed), -1)
            fields += [positions.dimensions, len(positions.slices), seed]
        return initialiser(fields)

    def type(self, type: Type) -> str:
        return self._form(form_of(type))

    def _form(self, form: Form) -> str:
        if form not in self._forms:
            contents = f"{string_literal(form.name)}, kb::host::Type::{form.kind}, {self._contents(form)}"
            name = f"type_{len(self.lines)}"
            self.lines.append(f"static const kb::host::Type {name} = {{{contents}}};")
            self._forms[form] = f"&{name}"
        return self._forms[form]

    def _contents(self, form: Form) -> str:
        layout = types.layout(form.type)
        if isinstance(form.type, Scalar):
            return f"{dtype(form.type)}, {layout.size}"
        if isinstance(form.type, Pointer):
            return f"{dtype(UINT64)}, {layout.size}, {types.layout(form.type.pointee).alignment}"
        rows = [
            initialiser([string_literal(name), self._form(member), offset])
            for (name, member), offset in zip(form.members, layout.offsets or [0], strict=False)
        ]
        return f"{{}}, {layout.size}, {form.length or len(rows)}, {self.array('Field', 'fields', rows)}"

    def array(self, row_type: str, stem: str, rows: list[str]) -> str:
        if not rows:
            return "nullptr"
        name = f"{stem}_{len(self.lines)}"
        self.lines += [f"static const kb::host::{row_type} {name}[] = {{", *(f"    {row}," for row in rows), "};"]
        return name


def _tensor_row(tensor: TensorAccess, routine: Routine) -> str:
    usage, part = tensor.usage, routine.slice_of(tensor)
    uses = {
        "reads": usage.loaded,
        "writes": usage.stored,
        # A host function may pass any of its tensors on.
        "measures": usage.use & (Use.SIZE | Use.STRIDE | Use.RANK) or not routine.is_kernel,
        "any_rank": Use.RANK in usage.use,
        "escapes": Use.ESCAPE in usage.use,
        "contiguous": Use.ESCAPE in usage.use and Use.STRIDE not in usage.use,
        "gradient": tensor.is_gradient,
        "required": tensor.is_gradient and usage.use & (Use.UNTESTED | Use.ESCAPE),
        "sums": part and part.is_sum,
        "stores": Use.STORE in usage.use,
    }
    flags = " | ".join(f"kb::host::{name}" for name, holds in uses.items() if holds) or "0"
    lanes = tensor.element.length if isinstance(tensor.element, Vector) else 0
    masks = f"{usage.subscripts:#b}, {usage.narrowed_sizes:#b}, {usage.narrowed_strides:#b}"
    slice_rank = -1 if part is None or part.rank is None else part.rank
    return initialiser(
        [string_literal(tensor.name), tensor.offset, dtype(tensor.element), lanes, flags, masks, slice_rank]
    )
