"""Calls to the runtime's helpers, which exist only between the passes for CUDA and its printer."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from kbuild.compiler.ir import types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Effect, OpKind, Value
from kbuild.compiler.ir.types import UINT, VOID, Type

Arguments = tuple[Type | OpKind | int | str, ...]  # an op's kind stands for its combiner


class Helper(NamedTuple):
    """A call to `kb::name<arguments>` of one of the runtime's headers for CUDA."""

    name: str
    arguments: Arguments
    result: Type

    def __repr__(self) -> str:
        return f"{self.name}<{', '.join(map(str, self.arguments))}>" if self.arguments else self.name


def _helper(operands: tuple[Value, ...], helper: Any) -> list[Type]:
    return [] if helper.result is VOID else [helper.result]


PURE = OpKind("pure_helper", _helper)
READING = OpKind("reading_helper", _helper, Effect.READS)
ACTING = OpKind("acting_helper", _helper, Effect.READS | Effect.WRITES)
# The whole block must reach these two. Their first operand tells whether the thread itself asked for them.
TOGETHER = OpKind("together", _helper, ACTING.effects)
# (that, zeros of the result's type, operands...): as `map`, on the fragments of a warp's vectors.
MAP_FRAGMENTS = OpKind("map_fragments", lambda operands, function: [operands[1].type], ACTING.effects)


class Instance(types.Native):
    """A type of the runtime's, `kb::template<arguments>`."""

    def __init__(self, template: str, arguments: Arguments) -> None:
        super().__init__(f"{template}<{', '.join(map(str, arguments))}>")
        self.template, self.arguments = template, arguments


@cache
def instance(template: str, *arguments: Type | int) -> Instance:
    return Instance(template, arguments)


def helper(
    builder: Builder, kind: OpKind, name: str, arguments: Arguments, result: Type, *operands: Value
) -> tuple[Value, ...]:
    return builder.op(kind, *operands, attribute=Helper(name, arguments, result))


def address(builder: Builder, tensor: Value, base: Value, constant: int, type: Type) -> Value:
    """The constant stays apart, so that it becomes part of the instruction."""
    return helper(builder, PURE, "byte_at", (type, constant), types.pointer(type), tensor, base)[0]


def lane_number(builder: Builder) -> Value:
    """The hardware's own, which needs no thread index."""
    return helper(builder, PURE, "own_lane", (), UINT)[0]
