"""Arguments to time an entry point with: the manifest's `example`, or a guess that is proved safe."""

from __future__ import annotations

import importlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kbuild.compiler.bounds.safe_shapes import Bounds, Dimension
from kbuild.diagnostics import Note, UserError, error
from kbuild.manifest.document import Node
from kbuild.runtime.glue.descriptions import Layout

_GUESSED_WORK = 1 << 24
_GUESSED_FLOAT = 0.5
_TENSORS = ("tensor", "tensor_or_number")
_GUESSED_ROW = 1024
_TENSOR_KEYS = ("shape", "low", "high")


def from_function(example: Node, function: Any, device: str) -> list[Any]:
    """The flat arguments, from an `example` that is "module:function"."""
    module, _, name = example.value.partition(":")
    if not (name.isidentifier() and all(map(str.isidentifier, module.split(".")))):
        raise error("`example` must name a function", example.span, 'write "module:function", or a table of arguments')
    try:
        given = getattr(importlib.import_module(module), name)()
        moved = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to(device), given)
        return list(function._operator.description.define(*[function._operator.flatten] * 2)(*moved))
    except Exception as problem:
        raise error(f"this example failed: {type(problem).__name__}: {problem}", example.span) from None


def from_table(example: Node, operator: Any, instance: int, device: str) -> list[Any]:
    dtypes = iter(operator.dtypes[instance])

    def fields(table: Node, layouts: Sequence[Layout], defaults: Mapping[str, Any]) -> list[Any]:
        table.has(dict)
        table.allow([layout.name for layout in layouts])
        return [field(table, layout, defaults) for layout in layouts]

    def field(table: Node, layout: Layout, defaults: Mapping[str, Any]) -> Any:
        if layout.name == operator.seed_name and table is example:
            return torch.zeros(2, dtype=next(dtypes), device=device)
        if table.child(layout.name).value is None and layout.name in defaults:
            skip(layout)
            return defaults[layout.name]
        return value(table.child(layout.name) if layout.form == "optional" else table.require(layout.name), layout)

    def skip(layout: Layout) -> None:
        for leaf in _leaves([layout]):
            if leaf.form in _TENSORS:
                next(dtypes)

    def value(node: Node, layout: Layout) -> Any:
        if node.errors:
            raise UserError(*node.errors)
        if layout.form == "optional":
            if node.value is not None:
                return value(node, layout.members[0])
            skip(layout)
            return None
        if layout.form in _TENSORS:
            dtype, is_number = next(dtypes), layout.form != "tensor" and isinstance(node.value, int | float)
            return node.value if is_number else _tensor(node, dtype, device)
        if layout.form == "record":
            return fields(node, layout.members, {})
        if layout.form == "scalar":
            return node.value if node.has(int, float, bool) else None
        items = node.items()
        if len(items) != layout.length:
            raise error(f"`{node.name}` is a {layout.type_name}, so it takes an array of {layout.length}", node.span)
        return [value(item, layout.members[0]) for item in items]

    values = fields(example, operator.parameters, _defaults(operator))
    if example.errors:
        raise UserError(*example.errors)
    return list(operator.flatten(*values))


def _defaults(operator: Any) -> dict[str, Any]:
    declared = inspect.signature(operator.description.define(None, None)).parameters.values()
    return {each.name: each.default for each in declared if each.default is not each.empty}


def _tensor(node: Node, dtype: torch.dtype, device: str) -> torch.Tensor:
    is_table = node.has(list, dict) and isinstance(node.value, dict)
    if is_table:
        node.allow(_TENSOR_KEYS)
    shape = [item.get(0) for item in (node.require("shape") if is_table else node).items()]
    kinds = (int, float) if dtype.is_floating_point else (int,)
    low, high = (node.child(key).value if node.child(key).has(*kinds) else None for key in ("low", "high"))
    if node.errors:
        raise UserError(*node.errors)
    if high is None and not (dtype.is_floating_point or dtype is torch.bool):
        help = f"write {{ shape = {shape}, high = N }} for values from 0 to N - 1"
        raise error(f"`{node.name}` holds integers, which may be subscripts, so it needs their range", node.span, help)
    low, high = low or 0, (2 if dtype is torch.bool else 1) if high is None else high
    try:
        if dtype.is_floating_point:
            return torch.empty(shape, dtype=dtype, device=device).uniform_(low, high)
        return torch.randint(low, high, shape, device=device).to(dtype)
    except (RuntimeError, TypeError, ValueError) as problem:
        raise error(f"cannot make `{node.name}`: {str(problem).splitlines()[0]}", node.span) from None


def guessed(bounds: Sequence[Bounds], operator: Any, instance: int, device: str) -> list[Any]:
    """Arguments that are safe by `bounds`: the kernel's, then its derivative's. All free sizes get one value."""
    needs = [need for each in bounds for need in each.needs]
    least = {slot.name: _least_shape(slot.name, needs) for slot in operator.inputs}
    widest = max((math.prod(filter(None, shape)) for shape in least.values() if None in shape), default=1)
    depth = max(bounds[0].depth, *(shape.count(None) for shape in least.values()), 1)
    size = 1 << max(int(math.log2(_GUESSED_WORK / widest) / depth), 0)
    shapes = {name: [each or size for each in shape] for name, shape in least.items()}
    flat = list(_guessed_numbers(operator))
    for slot, dtype in zip(operator.inputs, operator.dtypes[instance], strict=True):
        if not dtype.is_floating_point:
            raise error(f"`{slot.name}` does not hold floats, so its values may be subscripts")
        shapes[slot.name] += filter(None, [bounds[0].lanes.get(slot.name)])
        flat[slot.position] = torch.empty(shapes[slot.name], dtype=dtype, device="meta")
    try:
        outputs = operator.empty_outputs(flat, "meta")
    except RuntimeError as problem:
        raise error("the shapes that its subscripts suggest are rejected", None, None, Note(str(problem))) from None
    shapes |= {slot.name: list(outputs[slot.position].shape) for slot in operator.outputs}

    def size_of(bound: Dimension | int) -> int:
        return bound if isinstance(bound, int) else [*shapes.get(bound[0], [size])[bound[1] :], 1][0]

    for (name, dimension), bound in needs:
        if size_of((name, dimension)) < size_of(bound):
            raise error(f"with the shapes that its subscripts suggest, `{name}` would be too small")
    return [torch.rand_like(each, device=device) if isinstance(each, torch.Tensor) else each for each in flat]


def guessed_for_plain(operator: Any, instance: int, device: str) -> list[Any]:
    """Arguments for a plain function of floats. The first tensor's positions share each of the other views."""
    defaults = _defaults(operator)
    flat: list[Any] = []
    slots = {
        slot.position: (slot, dtype) for slot, dtype in zip(operator.inputs, operator.dtypes[instance], strict=True)
    }
    widest = max((slot.slice_rank or 0 for slot in operator.inputs if slot.name != operator.seed_name), default=0)
    if widest > 1 or operator.nests:
        raise error("it takes more than scalars and rows")
    for position, layout in enumerate(operator.parameters):
        slot, dtype = slots.get(position, (None, None))
        if slot and slot.name == operator.seed_name:
            flat.append(torch.zeros(2, dtype=dtype, device=device))
        elif layout.name in defaults and not slot:
            flat.append(defaults[layout.name])
        elif slot and dtype and dtype.is_floating_point and slot.slice_rank is not None:
            shape = [_GUESSED_WORK // _GUESSED_ROW**widest, *[_GUESSED_ROW] * slot.slice_rank]
            is_shared = slot.slice_rank and flat and not slot.mutated
            flat.append(torch.rand(shape[1:] if is_shared else shape, device=device).to(dtype))
        elif operator.description.arguments[position][0].startswith("float"):
            flat.append(_GUESSED_FLOAT)
        else:
            raise error(f"`{layout.name}` is not a float, so it may be a size or a subscript")
    try:
        operator.entry_points[instance](*(each.clone() if torch.is_tensor(each) else each for each in flat))
    except (RuntimeError, IndexError) as problem:
        raise error("rows of one length are rejected", None, None, Note(str(problem))) from None
    return flat


def _least_shape(name: str, needs: Sequence[tuple[Dimension, Dimension | int]]) -> list[int | None]:
    """The smallest shape that a tensor may have, with None for a size that is free."""
    columns: dict[int, list[Dimension | int]] = {}
    for (tensor, dimension), bound in needs:
        if tensor == name:
            columns.setdefault(dimension, []).append(bound)
    shape: list[int | None] = []
    for column in columns.values():
        numbers = [bound for bound in column if isinstance(bound, int)]
        shape.append(max(numbers) if numbers == column else None)
    return shape or [None]


def _guessed_numbers(operator: Any) -> Iterator[Any]:
    """A guess for each of the operator's arguments, with None for each tensor."""
    lengths = (layout.listed for layout in _leaves(operator.parameters))
    for (type, name), length in zip(operator.description.arguments, lengths, strict=False):
        if not type.startswith(("Tensor", "float")):
            raise error(f"`{name}` is not a float, so it may be a size or a subscript")
        yield None if type.startswith("Tensor") else [_GUESSED_FLOAT] * length if length else _GUESSED_FLOAT


def _leaves(layouts: Sequence[Layout]) -> Iterator[Layout]:
    """The layout of each of the operator's arguments."""
    for layout in layouts:
        count = layout.length if layout.form == "sequence" else 1
        yield from [layout] if layout.listed or not layout.members else _leaves(layout.members * count)
