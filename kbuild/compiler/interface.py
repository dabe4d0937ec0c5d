"""What a compiled source offers to Python and to the manifest's entry points."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access, AccessAnalysis, TensorAccess, with_any_rank
from kbuild.compiler.analysis.paths import TensorPath, name_at
from kbuild.compiler.indices.terms import Term
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module
from kbuild.compiler.ir.positions import Positions, Slice, positions_of
from kbuild.compiler.ir.printer import print_function
from kbuild.compiler.ir.rewriter import callees
from kbuild.compiler.ir.types import VOID, Field, Role, Sequence, Struct, Type
from kbuild.diagnostics import Diagnostic, UserError

MAX_ARGUMENT_BYTES = 32752  # CUDA's limit of 32,764, less a checked kernel's pointer to its faults and the padding


class Routine(NamedTuple):
    """A kernel, or a host function that Python calls."""

    name: str
    symbol: str  # of its descriptor
    is_kernel: bool
    exported: bool
    parameters: tuple[Field, ...]
    result: Type
    access: Access
    covers: dict[TensorPath, Term]  # the conditions under which an entry point's kernel writes all of a tensor
    doc: str
    file: str
    digest: str  # of its code: equal in each source that imports it
    first_values: tuple[tuple[int, ...], ...] = ()  # as in `Function`
    defaults: Mapping[str, object] = {}  # likewise
    # Of a plain function's kernel or entry point. The latter's tensors have other paths, so they go by name.
    positions: Positions | None = None
    slices: Mapping[str, Slice] = {}
    slides: bool = False  # whether its grid may pass CUDA's limits in y and z
    shortcut_loads: tuple[TensorPath, ...] = ()  # of a `.bwd`: what its operator's second form loads

    def slice_of(self, tensor: TensorAccess) -> Slice | None:
        return self.slices.get(tensor.name)


class Interface(NamedTuple):
    symbol: str  # that its link names start with
    routines: tuple[Routine, ...]
    structs: tuple[Struct, ...]  # that Python can construct by name


def kernel_names(interfaces: Iterable[Interface]) -> list[str]:
    """The kernels' names, as an entry point's `kernel` would have them."""
    names = (each.name for interface in interfaces for each in interface.routines if each.is_kernel)
    return sorted({name.partition("[")[0] for name in names if "." not in name})


def routine_functions(module: Module) -> list[Function]:
    """The functions that `Interface.routines` describes, in its order."""
    return [function for function in module.functions if function.kind is FunctionKind.KERNEL or function.exported]


def describe(
    module: Module, symbol: str, covers: dict[Function, dict[TensorPath, Term]], shortcuts: Iterable[Function] = ()
) -> Interface:
    functions = routine_functions(module)
    problems = [problem for function in functions for problem in _size_problems(function)]
    if problems:
        raise UserError(*problems)
    analysis = AccessAnalysis(module)
    primals = [each for each in functions if each.kind is FunctionKind.KERNEL and "." not in each.name]
    accesses = {kernel.name: analysis.of(kernel) for kernel in primals}
    loads = {each.name.replace(".backward", ".bwd"): analysis.of(each).loaded for each in shortcuts}
    digests: dict[Function, str] = {}
    for function in module.functions:
        text = print_function(function) + "".join(digests[callee] for callee in callees(function))
        digests[function] = hashlib.sha256(text.encode()).hexdigest()
    routines = tuple(
        Routine(
            name=function.name,
            symbol=f"{symbol}_export_{index}",
            is_kernel=function.kind is FunctionKind.KERNEL,
            exported=function.exported,
            parameters=tuple(Field(value.name or f"_{at}", value.type) for at, value in enumerate(function.parameters)),
            result=function.result,
            access=with_any_rank(analysis.of(function), accesses.get(function.name.partition(".")[0])),
            covers=covers.get(function, {}),
            doc=function.doc,
            file=function.span.source.name if function.span else "",
            digest=digests[function],
            first_values=function.first_values,
            defaults=function.defaults,
            positions=positions_of(function),
            slices=_slices_by_name(function),
            shortcut_loads=tuple(tensor.path for tensor in loads.get(function.name, ())),
        )
        for index, function in enumerate(functions)
    )
    mentioned: dict[Type, None] = {}
    for type in [*module.structs, *(type for function in functions for type in _signature_types(function))]:
        _collect(type, mentioned)
    named = (type for type in mentioned if isinstance(type, Struct) and type.role is Role.PLAIN and type.python_name)
    return Interface(symbol, routines, tuple(named))


def _slices_by_name(function: Function) -> dict[str, Slice]:
    positions = positions_of(function)
    return {name_at(function, path): each for path, each in positions.slices.items()} if positions else {}


def _signature_types(function: Function) -> list[Type]:
    return [*(parameter.type for parameter in function.parameters), function.result]


def _collect(type: Type, found: dict[Type, None]) -> None:
    if type not in found:
        found[type] = None
        for member in _distinct_members(type):
            _collect(member, found)


def _distinct_members(type: Type) -> list[Type]:
    if isinstance(type, Sequence):
        return [type.element]
    return [field.type for field in type.fields] if isinstance(type, Struct) else []


def _size_problems(function: Function) -> Iterator[Diagnostic]:
    sizes = {
        "parameters take": types.record_layout([parameter.type for parameter in function.parameters]).size,
        "result takes": 0 if function.result is VOID else types.layout(function.result).size,
    }
    for what, size in sizes.items():
        if size > MAX_ARGUMENT_BYTES:
            message = f"`{function.name}`'s {what} {size:,} bytes, and the limit is {MAX_ARGUMENT_BYTES:,}"
            yield Diagnostic(message, function.span, "pass large arrays as tensors")
