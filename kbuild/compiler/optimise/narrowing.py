"""Computes a kernel's 64-bit indices in 32 bits, which is the form that the analyses know.

    %i = int64(block_index) * int64(block_size) + int64(thread_index);  if %i < %n { %t[%i * 3] }

    ->  %i = global_index;  if int(%i) < int(clamp(%n)) { %t[int64(%i) * 3] }

The result is right for a launch of at most `MAX_THREADS` along each axis which meets `condition`.
"""

from __future__ import annotations

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.indices.affine import linear_weights
from kbuild.compiler.indices.launch import MAX_THREADS, extent_of
from kbuild.compiler.indices.ranges import Range, Ranges, is_integer
from kbuild.compiler.indices.terms import Term, all_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64, Scalar

_LARGEST_TILE = 1 << 16
_WIDE = (INT64, UINT64)
_COMPARISONS = (ops.EQ, ops.NE, *ops.ORDERINGS)
# The low half of their result depends only on the low halves of their operands.
_MODULAR = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.AND, ops.OR, ops.XOR)
_EXACT_IF_OPERANDS_FIT = (ops.DIV, ops.MOD, ops.MIN, ops.MAX, ops.CLAMP, *_COMPARISONS)


def has_wide_arithmetic(kernel: Function) -> bool:
    """A tensor's sizes and strides are 64-bit in any kernel, so casts of them do not count."""
    return any(
        op.kind not in (ops.CAST, ops.BITCAST, ops.OFFSET) and operand.type in _WIDE and not _is_address(operand)
        for op in kernel.body.walk()
        for operand in op.operands
        if operand.op or operand in kernel.parameters
    )


def _is_address(value: Value) -> bool:
    return value.op is not None and value.op.kind is ops.BITCAST


def _block_times_literal(product: Op) -> Term | None:
    """Its greatest value, if it is the block's index or the grid's size times a plausible count of elements."""
    literal, other = sorted(product.operands, key=lambda operand: not isinstance(operand, Constant))
    source = other.op.operands[0].op if other.op and other.op.kind is ops.CAST else None
    if not isinstance(literal, Constant) or not source or source.kind not in (ops.BLOCK_INDEX, ops.GRID_SIZE):
        return None
    factor = max(linear_weights(product) or (0,))
    return extent_of((ops.BLOCK_INDEX, source.attribute)) * factor if 0 < factor <= _LARGEST_TILE else None


class Narrow(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        # A block's first thread is taken to be within the limit also where a literal stands for the block's size.
        starts: dict[Value, Term] = {}
        for op in kernel.body.walk():
            if op.kind in (ops.MUL, ops.SHL) and op.result.type in _WIDE and (found := _block_times_literal(op)):
                starts[op.result] = found
        self.condition = all_of(threads.at_most(MAX_THREADS) for threads in starts.values())
        self.ranges = Ranges(kernel, dict.fromkeys(starts, Range(0, MAX_THREADS)))
        self.low_halves: dict[Value, Value] = {}  # as uints, by the old 64-bit values

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        # The analyses must still know a test of whether a gradient is there.
        is_on_wide = bool(op.operands) and op.operands[0].type in _WIDE and not _is_address(op.operands[0])
        if is_on_wide and op.kind in _EXACT_IF_OPERANDS_FIT and (exact := self._in_32_bits(op)):
            return (builder.cast(exact, op.result.type),)
        if is_on_wide and op.kind is ops.CAST and op.result.type in (INT, UINT):
            return (builder.cast(self._low_half(op.operands[0]), op.result.type),)
        results = super().rewrite(op)
        if len(results) != 1 or op.result.type not in _WIDE or (low := self._compute_low_half(op)) is None:
            return results
        self.low_halves[op.result] = low
        narrow = self._type_for(op.result)
        return (builder.cast(builder.cast(low, narrow), op.result.type),) if narrow else results

    def _type_for(self, *values: Value) -> Scalar | None:
        """A 32-bit type that holds all of them."""
        return next((type for type in (UINT, INT) if all(self.ranges.of(each).fits(type) for each in values)), None)

    def _low_half(self, old: Value) -> Value:
        if old in self.low_halves:
            return self.low_halves[old]
        new = self.get(old)
        if new.type in _WIDE and new.op and new.op.kind is ops.CAST and new.op.operands[0].type in (INT, UINT):
            new = new.op.operands[0]
        return self.builder.cast(new, UINT)

    def _compute_low_half(self, op: Op) -> Value | None:
        builder = self.builder
        if op.kind in _MODULAR:
            return builder.value(op.kind, *map(self._low_half, op.operands))
        if op.kind is ops.CAST and is_integer(op.operands[0].type):
            return self._low_half(op.operands[0])
        if op.kind is ops.SELECT:
            return builder.select(self.get(op.operands[0]), *map(self._low_half, op.operands[1:]))
        # Shifting out all 32 bits gives zero, which is the low half of a longer shift too.
        if op.kind is ops.SHL or (op.kind is ops.SHR and self.ranges.of(op.operands[0]).fits(UINT)):
            return builder.value(op.kind, self._low_half(op.operands[0]), self.get(op.operands[1]))
        return None

    def _in_32_bits(self, op: Op) -> Value | None:
        builder = self.builder
        if op.kind in (ops.DIV, ops.MOD):
            return self._divided(op)
        if type := self._type_for(*op.operands):
            return builder.value(op.kind, *(builder.cast(self._low_half(each), type) for each in op.operands))
        if op.kind in _COMPARISONS and any(map(self._is_inside_int, op.operands)):
            return builder.value(op.kind, *map(self._nearest_int, op.operands))
        return None

    def _is_inside_int(self, old: Value) -> bool:
        """Such a number compares with any other, and is divided by it, as it is by the nearest int to that."""
        known, ints = self.ranges.of(old), Range.of_type(INT)
        return ints.low < known.low and known.high < ints.high

    def _divided(self, op: Op) -> Value | None:
        """The result is an int, so that a division by zero widens to all 64 bits set."""
        builder, (dividend, divisor) = self.builder, op.operands
        if not self._is_inside_int(dividend):
            return None
        if self._type_for(dividend, divisor) is UINT:  # the quicker division
            return builder.cast(builder.value(op.kind, *map(self._low_half, op.operands)), INT)
        return builder.value(op.kind, *map(self._nearest_int, op.operands))

    def _nearest_int(self, old: Value) -> Value:
        builder, known, ints = self.builder, self.ranges.of(old), Range.of_type(INT)
        if known.fits(INT):
            return builder.cast(self._low_half(old), INT)
        nearest = builder.value(ops.MIN, self.get(old), constant(old.type, ints.high))
        if known.low < ints.low:
            nearest = builder.value(ops.MAX, nearest, constant(old.type, ints.low))
        return builder.cast(nearest, INT)


class ShortenSubscripts(Rewriter):
    """Cuts the 64-bit subscripts of tensors to 32 bits, which is right for those in range of a small tensor."""

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, operands = self.builder, self.operands(op)
        if not has_long_subscript(op):
            return super().rewrite(op)
        short = [
            builder.cast(builder.cast(each, INT), each.type) if each.type in _WIDE else each for each in operands[1:]
        ]
        return builder.op(op.kind, operands[0], *short, attribute=op.attribute)


def has_long_subscript(op: Op) -> bool:
    is_subscript = op.kind is ops.TENSOR_ELEMENT or (op.kind is ops.OFFSET and tensor_of(op.result))
    return bool(is_subscript) and any(
        each.type in _WIDE and each.op and each.op.kind.is_pure and each.op.kind is not ops.CAST
        for each in op.operands[1:]
    )
