"""Prints elementwise kernels as Block, a tiled dataflow text for a scratchpad accelerator. See docs/block.md."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count

from kbuild.compiler.analysis.access import AccessAnalysis
from kbuild.compiler.ir import numbers, ops, types
from kbuild.compiler.ir.nodes import Constant, Function, FunctionKind, Module, Op, Value
from kbuild.compiler.ir.types import Scalar, Type, Vector
from kbuild.compiler.options import BlockOptions
from kbuild.compiler.targets.block.dataflow import Lane, dataflow_of
from kbuild.compiler.targets.block.domain import Elementwise, as_elementwise
from kbuild.diagnostics import Diagnostic, Note, UserError, error, suggest

DEFAULT_BLOCK_SIZE = 32


def emit_block(module: Module, derivatives: set[str], options: BlockOptions) -> str:
    """Leaves out the kernels named in `derivatives`. Raises for every other that Block cannot express, at once."""
    analysis = AccessAnalysis(module)
    kernels = [each for each in module.functions if each.kind is FunctionKind.KERNEL and each.name not in derivatives]
    texts: list[str] = []
    faults: list[Diagnostic] = []
    names = _Names()
    for kernel in _chosen(kernels, options.kernel):
        access = analysis.of(kernel)
        try:
            elementwise = as_elementwise(dataflow_of(kernel, access), access.block_size)
            if options.shape and len(options.shape) != elementwise.rank:
                why = (
                    f"`{kernel.name}` takes one --dim for each subscript: {elementwise.rank}, not {len(options.shape)}"
                )
                raise error(why, kernel.span)
        except UserError as problem:
            faults += problem.diagnostics
            continue
        dispatched = math.prod(access.block_size) if access.block_size else 0
        size = options.size or (dispatched if dispatched > 0 else DEFAULT_BLOCK_SIZE)
        texts.append(_Printer(elementwise, size, options.shape).text(names.claim(kernel.name)))
    if faults and texts:
        faults[-1] = faults[-1]._replace(notes=(Note("--kernel NAME prints just one of the other kernels"),))
    if faults:
        raise UserError(*faults)
    return "\n".join(texts)


def _chosen(kernels: list[Function], name: str | None) -> list[Function]:
    if not kernels:
        raise error("the file has no kernel to print as Block", help="a kernel is marked [CUDAKernel]")
    chosen = [kernel for kernel in kernels if name in (None, kernel.name)]
    if name is not None and not chosen:
        known = [kernel.name for kernel in kernels]
        raise error(f"there is no kernel `{name}`", help=suggest(name, known) or f"the file has {', '.join(known)}")
    return chosen


class _Names:
    def __init__(self, *taken: str) -> None:
        self.taken = set(taken)

    def claim(self, wanted: str) -> str:
        """`layers[1].bias` becomes `layers_1_bias`. Its flat view's name is kept free too."""
        name = "_".join(re.findall(r"\w+", wanted))
        while name in self.taken or f"{name}_flat" in self.taken:
            name += "_"
        self.taken |= {name, f"{name}_flat"}
        return name


class _Printer:
    def __init__(self, elementwise: Elementwise, block_size: int, shape: tuple[int, ...]) -> None:
        self.flow = flow = elementwise.flow
        self.extents = elementwise.extents
        self.block_size = block_size
        self.shape = shape
        self.uses = Counter([*(operand for op in flow.body for operand in op.operands), *flow.after.values()])
        self.stored, self.loaded = self._tensors_of(flow.after), self._tensors_of(flow.before)
        self.tensors = list(dict.fromkeys(self.stored + self.loaded))
        self.dimensions = flow.tensors[self.tensors[0]].usage.dimensions[: elementwise.rank]
        self.flat_dimension = "".join(self.dimensions)
        self.scalars = [each for each in flow.scalars if self.uses[each] or each in self.extents.values()]
        names = _Names(*self.dimensions, self.flat_dimension, "bs_N", "bs_DPE")
        self.names = {tensor: names.claim(flow.tensors[tensor].name) for tensor in self.tensors}
        self.names |= {scalar: names.claim(flow.scalars[scalar]) for scalar in self.scalars}
        self.names |= {value: self._lane(lane, "buffer") for lane, value in flow.before.items()}

    def _tensors_of(self, lanes: Iterable[Lane]) -> list[Value]:
        used = {lane.tensor for lane in lanes}
        return [tensor for tensor in self.flow.tensors if tensor in used]

    def _flat(self, tensor: Value) -> str:
        return f"{self.names[tensor]}_flat"

    def _lane(self, lane: Lane, place: str) -> str:
        return f"{self._flat(lane.tensor)}.{place}" + ("" if lane.component is None else f".{lane.component}")

    def text(self, name: str) -> str:
        sections = {
            "tensors": self._declarations(),
            "distribution": [f"{self._flat(tensor)} = {{(0, 1, )}}" for tensor in self.tensors],
            "buffers": [f"{self._flat(tensor)} = {{{{bs_DPE}}}}" for tensor in self.loaded],
            "arguments": self._arguments(),
            "compute": self._compute(),
        }
        body = [line for title, lines in sections.items() for line in ("", *_braced(title, lines))][1:]
        head = f"kernel {name}({';'.join(self.names[tensor] for tensor in self.tensors)})"
        return "\n".join(_braced(head, body)) + "\n"

    def _declarations(self) -> Iterator[str]:
        for tensor in self.tensors:
            yield f"{self.names[tensor]} = {self._layout(tensor, self.dimensions)}"
        for tensor in self.tensors:
            yield f"{self._flat(tensor)} = {self._layout(tensor, [self.flat_dimension])}"

    def _layout(self, tensor: Value, dimensions: Iterable[str]) -> str:
        element, sizes = self.flow.tensors[tensor].element, "".join(f"{{{name}}};" for name in dimensions)
        return f"{{{sizes} elem : {types.layout(element).size}; type : {_type_name(element)}}}"

    def _arguments(self) -> Iterator[str]:
        for scalar in self.scalars:
            yield f"var {self.names[scalar]} : {_type_name(scalar.type)}"
        for index, name in enumerate(self.dimensions):
            extent = self.extents.get(index)
            given = self.names[extent] if extent else f"{self.names[self.tensors[0]]}.dim.{index}"
            yield f"var {name} = {self.shape[index] if self.shape else given}"
        if len(self.dimensions) > 1:
            yield f"var {self.flat_dimension} = {math.prod(self.shape) if self.shape else ' * '.join(self.dimensions)}"
        yield f"var bs_N = {self.block_size}"
        yield f"var bs_DPE = {self.block_size}"

    def _compute(self) -> Iterator[str]:
        tile = [
            *(f"dma_in({self._flat(tensor)})" for tensor in self.loaded),
            *_braced(self._loop(self.loaded or self.stored, "bs_DPE"), self._operations()),
            *(f"adjust_buffer({self._flat(tensor)})" for tensor in self.loaded),
        ]
        yield from (f"reshape({self.names[tensor]}, {self._flat(tensor)})" for tensor in self.tensors)
        yield from _braced(self._loop(self.tensors, "bs_N"), tile)
        yield from (f"reshape({self._flat(tensor)}, {self.names[tensor]})" for tensor in self.stored)

    def _loop(self, tensors: list[Value], step: str) -> str:
        return f"loop ({', '.join(f'{{dim : {self._flat(tensor)}.dim.0, block : {step}}}' for tensor in tensors)})"

    def _operations(self) -> Iterator[str]:
        """An op whose only use is to be stored writes straight to the tensor."""
        direct = {value: lane for lane, value in self.flow.after.items() if self.uses[value] == 1}
        temporaries = count()
        for op in self.flow.body:
            if op.kind is ops.TENSOR_SIZE:
                dimension = op.operands[1]
                assert isinstance(dimension, Constant)
                self.names[op.result] = self.dimensions[int(dimension.number)]
                continue
            lane = direct.get(op.result)
            self.names[op.result] = self._lane(lane, "tensor") if lane else f"%{next(temporaries)}"
            yield self._operation(op)
        for lane, value in self.flow.after.items():
            if self._operand(value) != self._lane(lane, "tensor"):
                yield f"copy({self._operand(value)}, {self._lane(lane, 'tensor')})"

    def _operation(self, op: Op) -> str:
        to_type = [_type_name(op.result.type)] if op.kind in (ops.CAST, ops.BITCAST) else []
        return f"{op.kind.name}({', '.join([*map(self._operand, op.operands), *to_type, self.names[op.result]])})"

    def _operand(self, value: Value) -> str:
        return f"{value.type.dtype}({_digits(value)})" if isinstance(value, Constant) else self.names[value]


def _braced(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(line and f"  {line}" for line in lines), "}"]


def _type_name(type: Type) -> str:
    if isinstance(type, Vector):
        return f"{type.element.dtype}x{type.length}"
    assert isinstance(type, Scalar)
    return type.dtype


def _digits(value: Constant) -> str:
    """For a float, the fewest that give it back."""
    if not value.type.is_float:
        return str(int(value.number))
    rounded = (float(f"{value.number:.{digits}g}") for digits in range(1, 18))
    return repr(next((each for each in rounded if numbers.convert(each, value.type) == value.number), value.number))
