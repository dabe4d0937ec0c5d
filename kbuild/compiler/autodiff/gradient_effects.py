"""What a function and its callees do with derivatives, other than pass them from inputs to outputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from kbuild.compiler.analysis.pointers import base_of, source_of, tensor_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, SharedVariable, StaticVariable, Value
from kbuild.compiler.ir.types import has_floats
from kbuild.compiler.passes.tile_accesses import by_elements

# Memory that is neither a function's own variable nor a tensor. A pointer that cannot be followed may be into any.
Memory = SharedVariable | StaticVariable | Literal["unknown"]

STORES = (ops.STORE, *ops.ATOMICS)


def memory_of(pointer: Value) -> Memory | None:
    source = source_of(pointer)
    if source and source.kind in (ops.SHARED, ops.STATIC):
        variable: Memory = source.attribute
        return variable
    return None if source and source.kind in (ops.VARIABLE, ops.TENSOR_ELEMENT, ops.TENSOR_DATA) else "unknown"


class GradientEffects(NamedTuple):
    reads: bool = False  # from a DiffTensorView
    writes: bool = False  # to one
    custom: bool = False  # a hand-written derivative may do anything
    spills: bool = False  # stores floats to a plain tensor
    float_stores: tuple[Memory, ...] = ()  # the memory that it stores floats to
    float_loads: tuple[Memory, ...] = ()  # and that it loads them from

    @property
    def has_effects(self) -> bool:
        return self.reads or self.writes or self.custom


def gradient_effects_from(function: Function, inner: Iterable[GradientEffects]) -> GradientEffects:
    """A function's effects, given its callees'. What it does through its parameters is for its callers to see."""
    parts = [*inner, GradientEffects(custom=bool(function.calculus and function.calculus.custom))]
    for op in by_elements(function).body.walk():
        if op.kind in ops.ON_DIFF_VIEWS:
            parts.append(GradientEffects(reads=op.kind not in ops.DIFF_WRITES, writes=op.kind in ops.DIFF_WRITES))
        elif (op.kind is ops.LOAD or op.kind in STORES) and has_floats((op.results or op.operands)[-1].type):
            pointer, stores = op.operands[0], op.kind in STORES
            memory = memory_of(pointer)
            if tensor_of(pointer):
                parts.append(GradientEffects(spills=stores))
            elif memory and base_of(pointer) not in function.parameters:
                stored = (memory,) if stores else ()
                loaded = (memory,) if op.results else ()
                parts.append(GradientEffects(float_stores=stored, float_loads=loaded))
    reads, writes, custom, spills, float_stores, float_loads = zip(*parts, strict=True)
    return GradientEffects(
        any(reads), any(writes), any(custom), any(spills), _joined(float_stores), _joined(float_loads)
    )


def _joined(groups: Iterable[tuple[Memory, ...]]) -> tuple[Memory, ...]:
    return tuple(dict.fromkeys(memory for group in groups for memory in group))
