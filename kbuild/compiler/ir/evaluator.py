"""Works out scalar IR from bound inputs and launch dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.ir import numbers, ops
from kbuild.compiler.ir.nodes import Constant, Op, OpKind, Value, is_constant
from kbuild.compiler.ir.numbers import Number
from kbuild.compiler.ir.types import Scalar
from kbuild.diagnostics import error


class Evaluator:
    """Evaluates values from the inputs that have been bound."""

    def __init__(self) -> None:
        self._inputs: dict[Value, Number] = {}
        self._shapes: dict[Value, tuple[int, ...]] = {}
        self._launch: dict[OpKind, tuple[int, ...]] = {}
        self._memo: dict[Value, Number | None] = {}

    def bind(self, value: Value, number: Number) -> None:
        """Give a number to a scalar parameter or region argument."""
        _require_input(value)
        if not isinstance(value.type, Scalar):
            raise ValueError(f"cannot bind {value} to a number")
        self._inputs[value] = numbers.convert(number, value.type)
        self._memo.clear()

    def bind_shape(self, tensor: Value, shape: Sequence[int]) -> None:
        _require_input(tensor)
        self._shapes[tensor] = tuple(shape)
        self._memo.clear()

    def bind_launch(self, kind: OpKind, xyz: Sequence[int]) -> None:
        """Give numbers to `THREAD_INDEX`, `BLOCK_INDEX`, `BLOCK_SIZE` or `GRID_SIZE`."""
        self._launch[kind] = tuple(xyz)
        self._memo.clear()

    @staticmethod
    def is_constant(value: Value) -> bool:
        """Whether it is known with nothing bound."""
        return is_constant(value) or Evaluator().evaluate(value) is not None

    def evaluate(self, value: Value) -> Number | None:
        """A value's number, or None if it depends on something unbound. Integer division by zero is a UserError."""
        pending = [value]  # not recursion: chains of values are as long as functions
        while pending:
            top = pending[-1]
            if top in self._memo:
                pending.pop()
            elif isinstance(top, Constant):
                self._memo[top] = top.number
            elif top.op is None or not top.op.kind.is_pure:
                self._memo[top] = self._inputs.get(top)
            else:
                unknown = [operand for operand in self._needed(top.op) if operand not in self._memo]
                pending += unknown
                if not unknown:
                    self._memo[top] = self._apply(top.op)
        return self._memo[value]

    def _needed(self, op: Op) -> tuple[Value, ...]:
        if op.kind is not ops.SELECT:
            return op.operands
        # Only the chosen side, so that a guarded division is no error.
        condition = self._memo.get(op.operands[0])
        return op.operands[:1] if condition is None else (op.operands[0], op.operands[1 if condition else 2])

    def _apply(self, op: Op) -> Number | None:
        known = [self._memo[operand] for operand in self._needed(op)]
        if op.kind in self._launch:
            return self._launch[op.kind][op.attribute]  # type: ignore[no-any-return]
        if op.kind is ops.SELECT:
            return known[-1]
        shape = self._shapes.get(op.operands[0]) if op.operands else None
        if shape is not None:
            if op.kind is ops.TENSOR_SIZE and known[1] is not None:
                return shape[int(known[1])] if 0 <= known[1] < len(shape) else 1
            return len(shape) if op.kind is ops.TENSOR_RANK else None
        operands = [number for number in known if number is not None]
        if not operands or len(operands) < len(known) or not isinstance(op.result.type, Scalar):
            return None
        try:
            return ops.fold(op.kind, operands, op.operands[0].type, op.result.type)
        except ZeroDivisionError:
            raise error("division by zero", op.span) from None

    def __str__(self) -> str:
        bound = [*self._inputs.items(), *self._shapes.items(), *self._launch.items()]
        return "\n".join(f"{what} = {number}" for what, number in bound)


def _require_input(value: Value) -> None:
    if is_constant(value):
        raise ValueError(f"cannot bind the constant {value}")
    if value.op is not None:
        raise ValueError(f"cannot bind {value}, which `{value.op.kind}` computes")
