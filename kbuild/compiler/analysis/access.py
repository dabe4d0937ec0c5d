"""What each kernel does with each tensor among its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kbuild.compiler.analysis.provenance import Summary, holds_tensor
from kbuild.compiler.analysis.usage import Usage
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Constant, Function, Module
from kbuild.compiler.ir.types import Role, Struct, Tensor, Type


class TensorAccess(NamedTuple):
    path: tuple[int, ...]  # the parameter's index, then members' indices
    name: str  # as a Python caller would write it: `scene.layers[1].grad`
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
        offsets = types.record_layout([parameter.type for parameter in function.parameters]).offsets
        tensors = []
        for index, parameter in enumerate(function.parameters):
            for leaf in _tensors_in(parameter.type, (index,), parameter.name or f"_{index}", offsets[index]):
                tensors.append(leaf._replace(usage=summary.usage(parameter, leaf.path[1:])))
        blocks = self._blocks.get(function, set())
        return Access(tuple(tensors), summary.loops, next(iter(blocks)) if len(blocks) == 1 else None)


def tensors_among(parameters: list[types.Field]) -> list[TensorAccess]:
    """With no usage."""
    offsets = types.record_layout([parameter.type for parameter in parameters]).offsets
    return [
        tensor
        for index, parameter in enumerate(parameters)
        for tensor in _tensors_in(parameter.type, (index,), parameter.name, offsets[index])
    ]


def _tensors_in(
    type: Type, path: tuple[int, ...], name: str, offset: int, gradient: bool = False
) -> Iterator[TensorAccess]:
    if isinstance(type, Tensor):
        yield TensorAccess(path, name, offset, type.element, gradient, Usage())
    elif isinstance(type, Struct):
        for index, (field, start) in enumerate(zip(type.fields, types.layout(type).offsets, strict=True)):
            is_gradient = type.role is Role.DIFF_TENSOR and index == 1
            suffix = ".grad" if is_gradient else f".{field.name}" if type.role is Role.PLAIN and not gradient else ""
            yield from _tensors_in(field.type, (*path, index), name + suffix, offset + start, gradient or is_gradient)
    elif isinstance(type, types.Sequence) and holds_tensor(type):
        size = types.layout(type.element).size
        for index in range(type.length):
            yield from _tensors_in(type.element, (*path, index), f"{name}[{index}]", offset + index * size)
