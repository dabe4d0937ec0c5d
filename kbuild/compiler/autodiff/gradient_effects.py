"""What a function and its callees do with derivatives, other than pass them from inputs to outputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from kbuild.compiler.analysis.pointers import base_of, source_of, tensor_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, SharedVariable, StaticVariable, Value
from kbuild.compiler.ir.types import has_floats

# Memory that is neither a function's own variable nor a tensor. A pointer that cannot be followed may be into any.
Memory = SharedVariable | StaticVariable | Literal["unknown"]

STORES = (ops.STORE, ops.ATOMIC, ops.COMPARE_EXCHANGE)


def memory_of(pointer: Value) -> Memory | None:
    source = source_of(pointer)
    if source and source.kind in (ops.SHARED, ops.STATIC):
        variable: Memory = source.attribute
        return variable
    return None if source and source.kind in (ops.VARIABLE, ops.TENSOR_ELEMENT, ops.TENSOR_DATA) else "unknown"


class Conduct(NamedTuple):
    reads: bool = False  # from a DiffTensorView
    writes: bool = False  # to one
    custom: bool = False  # a hand-written derivative may do anything
    spills: bool = False  # floats, into a plain tensor
    fills: tuple[Memory, ...] = ()  # with floats
    draws: tuple[Memory, ...] = ()  # floats from

    @property
    def has_effects(self) -> bool:
        return self.reads or self.writes or self.custom


def conduct_from(function: Function, inner: Iterable[Conduct]) -> Conduct:
    """`inner` is that of its callees. What it does through its parameters is for its callers to see."""
    parts = [*inner, Conduct(custom=bool(function.calculus and function.calculus.custom))]
    for op in function.body.walk():
        if op.kind is ops.DIFF_LOAD or op.kind is ops.DIFF_STORE:
            parts.append(Conduct(reads=op.kind is ops.DIFF_LOAD, writes=op.kind is ops.DIFF_STORE))
        elif (op.kind is ops.LOAD or op.kind in STORES) and has_floats((op.results or op.operands)[-1].type):
            pointer, stores = op.operands[0], op.kind in STORES
            if tensor_of(pointer):
                parts.append(Conduct(spills=stores))
            elif base_of(pointer) not in function.parameters and (memory := memory_of(pointer)):
                parts.append(Conduct(fills=(memory,) * stores, draws=(memory,) * len(op.results)))
    reads, writes, custom, spills, fills, draws = zip(*parts, strict=True)
    return Conduct(any(reads), any(writes), any(custom), any(spills), _joined(fills), _joined(draws))


def _joined(groups: Iterable[tuple[Memory, ...]]) -> tuple[Memory, ...]:
    return tuple(dict.fromkeys(memory for group in groups for memory in group))
