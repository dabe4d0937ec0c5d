"""Vectors in the IR, and calls to the runtime's simd*.h. Their number of lanes is left to the C++ compiler."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Effect, OpKind, Value
from kbuild.compiler.ir.types import BOOL, VOID, Native, Scalar, Type
from kbuild.diagnostics import Span


class NotVectorised(Exception):
    def __init__(self, reason: str, span: Span | None) -> None:
        self.reason = reason
        self.span = span


class Call(NamedTuple):
    """`name` is in `kb::simd` unless it is qualified, a macro or a C++ operator."""

    name: str
    result: Type
    arguments: tuple[Type | int | OpKind | None, ...] = ()  # of its template; the last two are combiners
    header: str = "cpu/simd_arithmetic.h"

    def __repr__(self) -> str:
        return f"{self.name}<{', '.join(map(str, self.arguments))}>" if self.arguments else self.name


class Wave(NamedTuple):
    """A function of cpu/waves.h."""

    name: str
    result: Type
    combiner: OpKind | None
    has_masks: bool
    scalars: tuple[Type, ...]  # of the result and the operands


def _call(operands: tuple[Value, ...], call: Call | Wave) -> list[Type]:
    return [] if call.result is VOID else [call.result]


PURE = OpKind("simd", _call)
READING = OpKind("simd_reading", _call, Effect.READS)
ACTING = OpKind("simd_acting", _call, Effect.READS | Effect.WRITES)
# (the lanes that are here, the wave op's own operands...). Its call takes all of the block's groups at once.
SYNC_POINT = OpKind("simd_sync_point", _call, Effect.COOPERATES)


@cache
def native(name: str) -> Native:
    return Native(f"kb::simd::{name}")


def lanes(type: Type) -> Native:
    assert isinstance(type, Scalar)
    return native(f"{type.dtype}s")


MASK = lanes(BOOL)


def pure(builder: Builder, name: str, result: Type, *operands: Value, of: Type | None = None) -> Value:
    return builder.value(PURE, *operands, attribute=Call(name, result, (of,) if of else ()))
