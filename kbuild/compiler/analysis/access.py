"""What each kernel does with each tensor among its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath, part_name
from kbuild.compiler.analysis.provenance import Summary, holds_tensor
from kbuild.compiler.analysis.usage import Usage, Use
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Constant, Function, Module
from kbuild.compiler.ir.types import Role, Struct, Tensor, Type


class TensorAccess(NamedTuple):
    path: TensorPath
    name: str
    offset: int  # within a struct of the parameters
    element: Type
    is_gradient: bool  # of the DiffTensorView whose primal comes just before it
    usage: Usage


class Access(NamedTuple):
    tensors: tuple[TensorAccess, ...]
    loops: bool
    block_size: tuple[int, ...] | None  # where every dispatch in the module has the same constant one

    @property
    def loaded(self) -> list[TensorAccess]:
        return [tensor for tensor in self.tensors if tensor.usage.loaded]

    @property
    def stored(self) -> list[TensorAccess]:
        return [tensor for tensor in self.tensors if tensor.usage.stored]


class AccessAnalysis:
    """For a host function, it tells only what that does itself: a dispatch checks its own kernel's tensors."""

    def __init__(self, module: Module) -> None:
        self._summaries: dict[Function, Summary] = {}
        self._blocks: dict[Function, set[tuple[int, ...] | None]] = {}
        self.add(module.functions)

    def add(self, functions: Iterable[Function]) -> None:
        """Callees first."""
        for function in functions:
            if function in self._summaries:
                continue
            self._summaries[function] = summary = Summary(function, self._summaries)
            for dispatch in summary.dispatches:
                known = tuple(int(size.number) for size in dispatch.operands[3:6] if isinstance(size, Constant))
                self._blocks.setdefault(dispatch.attribute, set()).add(known if len(known) == 3 else None)

    def of(self, function: Function) -> Access:
        summary = self._summaries[function]
        tensors = [
            tensor._replace(usage=summary.usage(function.parameters[tensor.path[0]], tensor.path[1:]))
            for tensor in tensors_of(function)
        ]
        blocks = self._blocks.get(function, set())
        return Access(tuple(tensors), summary.loops, next(iter(blocks)) if len(blocks) == 1 else None)


def with_any_rank(access: Access, primal: Access | None) -> Access:
    """If a kernel calls `dims()`, each tensor need fit only one of the ways in which it is subscripted.

    `primal` is the kernel's own, or that of the kernel whose derivative it is. A derivative may have lost the call
    or some of the subscripts, but takes whatever its kernel took, with gradients of the same shapes.
    """
    original = {tensor.path: tensor.usage for tensor in (primal or access).tensors}
    if not any(Use.RANK in usage.use for usage in (*original.values(), *(each.usage for each in access.tensors))):
        return access
    tensors = []
    for index, tensor in enumerate(access.tensors):
        owner = access.tensors[index - tensor.is_gradient]
        subscripts = original.get(owner.path, Usage()).subscripts | owner.usage.subscripts
        if tensor.usage.subscripts:
            tensor = tensor._replace(usage=tensor.usage | Usage(Use.RANK, subscripts))
        tensors.append(tensor)
    return access._replace(tensors=tuple(tensors))


def tensors_of(function: Function) -> list[TensorAccess]:
    return tensors_among([types.Field(each.name or f"_{at}", each.type) for at, each in enumerate(function.parameters)])


def tensors_among(parameters: list[types.Field]) -> list[TensorAccess]:
    """The tensors that the parameters hold, with no usage."""

    def within(type: Type, path: TensorPath, offset: int, is_gradient: bool) -> Iterator[TensorAccess]:
        if isinstance(type, Tensor):
            name = part_name(parameters[path[0]].name, parameters[path[0]].type, path[1:])
            yield TensorAccess(path, name, offset, type.element, is_gradient, Usage())
        elif holds_tensor(type):
            members = types.member_types(type)
            is_view = isinstance(type, Struct) and type.role is Role.DIFF_TENSOR
            for index, (member, start) in enumerate(zip(members, types.record_layout(members).offsets, strict=True)):
                yield from within(member, (*path, index), offset + start, is_gradient or (is_view and index == 1))

    offsets = types.record_layout([parameter.type for parameter in parameters]).offsets
    return [tensor for at, each in enumerate(parameters) for tensor in within(each.type, (at,), offsets[at], False)]
