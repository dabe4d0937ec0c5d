"""Accesses as both optimisers see them: one op for each scalar, at a 32-bit offset into some memory.

    if %present { atomic add (tensor_element %t, %i, 2), %v }      ->      write[add] %present, %t, %offset, %v

A branch that only turns a few accesses on or off for the whole launch, as the test for a gradient does, becomes their
first operand. They can then be grouped with their neighbours.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import TRUE, Effect, Function, Op, OpKind, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Scalar, Type

_MAX_PREDICATED = 4

Kind = Literal["read", "write", "add", "atomic", "compare_exchange"]


class Scalars(NamedTuple):
    """The attribute of an access."""

    kind: Kind
    type: Scalar
    tensor: TensorPath  # empty for a variable, groupshared memory or a table
    combiner: OpKind | None = None  # of an `atomic`
    # On the CPU, whose offsets leave out their constants. The last counts scalars within an element, or past it.
    subscripts: tuple[Affine, ...] = ()

    def __repr__(self) -> str:
        constants = [subscript.constant for subscript in self.subscripts]
        return f"{self.kind} {self.type}{f' + {constants}' if any(constants) else ''}"


class Place(NamedTuple):
    """An access's first operands. Its values follow."""

    enabled: Value  # an access that is not enabled gives zero
    memory: Value  # a tensor, or a pointer
    offset: Value


def _result_types(operands: tuple[Value, ...], access: Scalars) -> list[Type]:
    return [] if access.kind in ("write", "add") else [access.type]


READ = OpKind("read", _result_types, Effect.READS)
WRITE = OpKind("write", _result_types, Effect.READS | Effect.WRITES)


def is_access(op: Op) -> bool:
    return op.kind is READ or op.kind is WRITE


def place_of(op: Op) -> Place:
    return Place(*op.operands[:3])


class LowerAccesses(Rewriter):
    """A target says which ops it lowers, and works out their offsets."""

    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.affines = Affines()  # of the new function
        self._facts = Facts(kernel)
        self._enabled: Value = TRUE

    def lowers(self, op: Op) -> bool:
        raise NotImplementedError

    def lower(self, op: Op) -> tuple[Value, ...]:
        raise NotImplementedError

    def emit(self, access: Scalars, memory: Value, offset: Value, *values: Value) -> tuple[Value, ...]:
        kind = READ if access.kind == "read" else WRITE
        return self.builder.op(kind, self._enabled, memory, offset, *values, attribute=access)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if self.lowers(op):
            return self.lower(op)
        return self._predicated(op) if op.kind is ops.IF and self._only_enables(op) else super().rewrite(op)

    def _only_enables(self, branch: Op) -> bool:
        inner = [op for arm in branch.regions for op in arm.ops if op.kind is not ops.YIELD]
        acting = [op for op in inner if op.kind.libm or not may_run_early(op)]
        is_short = 0 < len(acting) <= _MAX_PREDICATED
        return is_short and all(map(self.lowers, acting)) and self._facts.is_fixed(branch.operands[0])

    def _predicated(self, branch: Op) -> tuple[Value, ...]:
        builder, condition = self.builder, self.get(branch.operands[0])
        for arm, enabled in zip(branch.regions, (condition, builder.not_(condition)), strict=True):
            self._enabled = enabled
            self.rewrite_all(arm.ops[:-1])
        self._enabled = TRUE
        return tuple(
            first
            if second is zero(second.type) and _needs(first, condition)
            else builder.select(condition, first, second)
            for first, second in zip(*(self.operands(arm.ops[-1]) for arm in branch.regions), strict=True)
        )


def _needs(value: Value, condition: Value) -> bool:
    """Whether it is zero unless the condition holds."""
    op = value.op
    if op and op.kind is ops.CAST:
        return _needs(op.operands[0], condition)
    return op is not None and is_access(op) and op.operands[0] is condition
