"""Divides by sizes with the reciprocals that the host has worked out for them.

    %i / %n      ->      (high word of %i * %multiplier + %i) >> %shift

A plain function's come with its positions. Any other variant takes them in a last parameter.
"""

from __future__ import annotations

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.affine import WORDS
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import HostTerms, Term, in_order
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant
from kbuild.compiler.ir.positions import MULTIPLIERS, SHIFTS, SIZES, Positions
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, UINT, UINT64
from kbuild.compiler.passes.tidy import tidy

MAX_DIVISORS = 8  # `kb::host::most_divisors`
_MAX_BYTES_BEFORE_DIVISORS = 3984  # of parameters, which with a variant's own then fit any toolkit's limit


def with_multipliers(kernel: Function) -> Function:
    return tidy(_Multiplier(kernel, {}).run())


def _member(value: Value) -> tuple[Value, int] | None:
    if value.op and value.op.kind is ops.EXTRACT and isinstance(index := value.op.operands[1], Constant):
        return value.op.operands[0], int(index.number)
    return None


class _Multiplier(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        size = _member(op.operands[1]) if op.kind in (ops.DIV, ops.MOD) else None
        sizes = size and _member(size[0])
        if not (size and sizes and isinstance(sizes[0].type, Positions) and sizes[1] == SIZES):
            return super().rewrite(op)
        builder, launch, (index, divisor) = self.builder, self.get(sizes[0]), self.operands(op)
        multiplier, shift = (builder.extract(builder.extract(launch, each), size[1]) for each in (MULTIPLIERS, SHIFTS))
        quotient = _quotient(builder, index, multiplier, shift)
        return (quotient if op.kind is ops.DIV else builder.sub(index, builder.mul(quotient, divisor)),)


def with_host_divisors(kernel: Function, count: int) -> tuple[Function, list[Term]]:
    """A variant that divides by sizes in the same way, and those sizes. `count` of its parameters are the user's."""
    terms, own = HostTerms(kernel), set(kernel.parameters[:count])
    divisions: dict[Op, Term] = {}
    for op in kernel.body.walk():
        if op.kind in (ops.DIV, ops.MOD) and op.result.type in WORDS and (term := terms.of(op.operands[1])):
            is_size = term.uses_arguments and inputs_of(op.operands[1:]) <= own and not _asks_about_launch(term)
            is_slow = not inputs_of(op.operands[:1]) <= own  # or else the compiler does it once for a whole warp
            if is_size and is_slow and len({*divisions.values(), term}) <= MAX_DIVISORS:
                divisions[op] = term
    if not divisions or sum(types.layout(each.type).size for each in own) > _MAX_BYTES_BEFORE_DIVISORS:
        return kernel, []
    divider = _Divider(kernel, count, divisions)
    return tidy(divider.run()), divider.divisors


def _asks_about_launch(term: Term) -> bool:
    """A variant's own launch is not the user's."""
    return any(each.kind in (ops.BLOCK_SIZE.name, ops.GRID_SIZE.name) for each in in_order([term]))


class _Divider(Rewriter):
    def __init__(self, kernel: Function, count: int, divisions: dict[Op, Term]) -> None:
        super().__init__(kernel, {})
        self.divisions, self.divisors = divisions, list(dict.fromkeys(divisions.values()))
        self.facts = Facts(kernel)
        further = [types.vector(UINT, 3), types.vector(UINT, 3), UINT64, types.array(UINT, 2 * MAX_DIVISORS)]
        self.builder.function.body.arguments += tuple(map(Value, further[len(kernel.parameters) - count :]))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.divisions:
            return super().rewrite(op)
        builder, dividend = self.builder, self.get(op.operands[0])
        if dividend.type in (INT, UINT):
            return (self._multiplied(op, self.facts.is_natural(op.operands[0], op)),)
        # A reciprocal serves only 32 bits, which hold most 64-bit indices, but not a hash.
        with builder.inside(Region()) as short:
            builder.op(ops.YIELD, self._multiplied(op, is_natural=True))
        with builder.inside(Region()) as long:
            builder.op(ops.YIELD, *super().rewrite(op))
        return builder.if_(builder.lt(builder.cast(dividend, UINT64), 1 << 32), short, long)

    def _multiplied(self, op: Op, is_natural: bool) -> Value:
        builder, (dividend, divisor) = self.builder, self.operands(op)
        at, table = 2 * self.divisors.index(self.divisions[op]), builder.function.parameters[-1]
        magnitude = builder.cast(dividend if is_natural else builder.value(ops.ABS, dividend), UINT)
        reciprocal = builder.extract(table, at), builder.extract(table, at + 1)
        quotient = builder.cast(_quotient(builder, magnitude, *reciprocal), dividend.type)
        if not is_natural:
            quotient = builder.select(builder.lt(dividend, 0), builder.value(ops.NEG, quotient), quotient)
        return quotient if op.kind is ops.DIV else builder.sub(dividend, builder.mul(quotient, divisor))


def _quotient(builder: Builder, dividend: Value, multiplier: Value, shift: Value) -> Value:
    """As `kb::host::reciprocal_of` prepares it. The mask changes nothing, but spares the shift its test."""
    wide = builder.cast(dividend, UINT64)
    high = builder.value(ops.SHR, builder.mul(wide, builder.cast(multiplier, UINT64)), constant(UINT, 32))
    return builder.cast(builder.value(ops.SHR, builder.add(high, wide), builder.arithmetic(ops.AND, shift, 31)), UINT)
