"""Ops that exist only in a variant, between its passes and the CUDA printer."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import rules, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Effect, OpKind, Value
from kbuild.compiler.ir.types import UINT, VOID, Scalar, Type

WARP = 32


class Scalars(NamedTuple):
    """The attribute of an access to one scalar of a tensor."""

    kind: Literal["read", "write", "add"]
    tensor: TensorPath
    type: Scalar

    def __repr__(self) -> str:
        return f"{self.kind} {self.type}"


class Helper(NamedTuple):
    """A call to `kb::name<arguments>` of the runtime's cuda/spans.h, cuda/sums.h or cuda/replicas.h."""

    name: str
    arguments: tuple[Type | int | str, ...]
    result: Type

    def __repr__(self) -> str:
        return f"{self.name}<{', '.join(map(str, self.arguments))}>" if self.arguments else self.name


def _access(operands: tuple[Value, ...], access: Scalars) -> list[Type]:
    return [access.type] if access.kind == "read" else []


def _helper(operands: tuple[Value, ...], helper: Any) -> list[Type]:
    return [] if helper.result is VOID else [helper.result]


# (whether to do it, tensor, uint offset in bytes[, value]). A read that is not done gives zero.
READ = OpKind("read", _access, Effect.READS)
WRITE = OpKind("change", _access, Effect.READS | Effect.WRITES)

# (a thread's index), rounded down to a multiple of QUAD: the same for that many neighbours.
QUAD = 4
QUAD_START = OpKind("quad_start", rules.fixed([UINT], UINT))

PURE = OpKind("pure_helper", _helper)
READING = OpKind("reading_helper", _helper, Effect.READS)
ACTING = OpKind("acting_helper", _helper, Effect.READS | Effect.WRITES)


def helper(
    builder: Builder, kind: OpKind, name: str, arguments: tuple[Type | int | str, ...], result: Type, *operands: Value
) -> tuple[Value, ...]:
    return builder.op(kind, *operands, attribute=Helper(name, arguments, result))


def address(builder: Builder, tensor: Value, base: Value, constant: int, type: Type) -> Value:
    """The constant stays apart, so that it becomes part of the instruction."""
    return helper(builder, PURE, "byte_at", (type, constant), types.pointer(type), tensor, base)[0]
