"""The IR's arithmetic, on vectors."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, OpKind, Value, zero
from kbuild.compiler.ir.types import BOOL, DOUBLE, FLOAT, INT, UINT, UINT8, UINT16, Scalar, Type, is_small_float
from kbuild.compiler.optimise.cpu.native import MASK, PURE, Call, lanes, pure

# Those that cpu/math.h has for floats. The scalar kernel calls them too.
OWN_MATH = frozenset(
    ops.BUILT_INS[name]
    for name in "exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh erf".split()  # noqa: SIM905
)
_OPERATORS = {ops.ADD: "+", ops.SUB: "-", ops.MUL: "*", ops.AND: "&", ops.OR: "|", ops.XOR: "^"}
_OPERATORS |= {ops.NEG: "-", ops.NOT: "~", ops.INVERT: "~"}
_COMPARISONS = {ops.EQ: "==", ops.NE: "!=", ops.LT: "<", ops.LE: "<=", ops.GT: ">", ops.GE: ">="}
_BY_SCALAR = {ops.DIV: "/", ops.MOD: "%", ops.SHL: "<<", ops.SHR: ">>"}
_FLOATS_ONLY = (ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT, ops.ROUND, ops.FMA)
_BIT_COUNTS = (ops.POPCOUNT, ops.BIT_LENGTH, ops.BIT_REVERSE)


class Arithmetic:
    """Operands may be scalars, which stand for the same in every lane. `type` is that of one lane of the first."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def spread(self, value: Value) -> Value:
        type = value.type
        if not isinstance(type, Scalar):
            return value
        if value is zero(type):
            return zero(lanes(type))
        if is_small_float(type):
            value = self.builder.value(ops.BITCAST, value, attribute=UINT16 if type.bits == 16 else UINT8)
        return pure(self.builder, "splat", lanes(type), value)

    def _call(self, name: str, result: Type, *operands: Value, of: Type | None = None) -> Value:
        return pure(self.builder, name, lanes(result), *map(self.spread, operands), of=of)

    def select(self, mask: Value, if_true: Value, if_false: Value, type: Type) -> Value:
        return self._call("select", type, mask, if_true, if_false)

    def bitcast(self, value: Value, source: Scalar, target: Scalar) -> Value:
        if BOOL in (source, target):
            return self.cast(value, source, target)
        return pure(self.builder, "kb::bit_cast", lanes(target), value, of=lanes(target))

    def cast(self, value: Value, source: Scalar, target: Scalar) -> Value:
        if source is target:
            return value
        if isinstance(value.type, Scalar):
            return self.builder.cast(value, target)
        if source is BOOL:
            return self.cast(self._call("-", INT, value), INT, target)
        if target is BOOL:
            return self.apply(ops.NE, source, BOOL, value, zero(source))
        if is_small_float(source):
            return self.cast(self._call(f"from_{source.dtype}", FLOAT, value), FLOAT, target)
        if is_small_float(target):
            wide_value = value if source is DOUBLE else self.cast(value, source, FLOAT)
            return self._call(f"to_{target.dtype}", target, wide_value)
        if source.is_float and target.is_integer:
            wide = _widened(target)
            return self.cast(self._call("to_integer", wide, value, of=wide), wide, target)
        return self._call("convert", target, value, of=target)

    def apply(self, kind: OpKind, type: Scalar, result: Scalar, *operands: Value) -> Value:
        wide = _widened(type)
        if wide is type or (type is BOOL and kind in _OPERATORS):
            return self._apply(kind, type, result, list(operands))
        count = 1 if kind is ops.SHL or kind is ops.SHR else len(operands)
        widened = [*(self.cast(each, type, wide) for each in operands[:count]), *operands[count:]]
        if result is BOOL:
            return self._apply(kind, wide, BOOL, widened)
        return self.cast(self._apply(kind, wide, wide, widened), wide, result)

    def _apply(self, kind: OpKind, type: Scalar, result: Scalar, operands: list[Value]) -> Value:
        builder, last = self.builder, operands[-1]
        if kind in _OPERATORS:
            return self._call(_OPERATORS[kind], result, *operands)
        if kind in _COMPARISONS:
            return self._call(_COMPARISONS[kind] if type.bits == 32 else kind.name, BOOL, *operands)
        if kind is ops.DIV and type.is_float:
            by_scalar = type is FLOAT and last.type is FLOAT
            return pure(builder, "divide", lanes(type), *operands) if by_scalar else self._call("/", type, *operands)
        if kind in _BY_SCALAR and type.is_integer and isinstance(last, Constant):
            if 0 < last.number < (type.bits if kind is ops.SHL or kind is ops.SHR else 1 << type.bits):
                return pure(builder, _BY_SCALAR[kind], lanes(type), *operands)
        if kind in OWN_MATH and type is FLOAT:
            call = Call(f"kb::math::{kind.name}", lanes(FLOAT), header="cpu/math.h")
        elif kind in _BIT_COUNTS:
            call = Call(f"KB_EACH_LANE(kb::{kind.name})", lanes(result), header="common/bits.h")
        elif kind is ops.PHILOX:
            call = Call("philox", lanes(result), header="cpu/simd_random.h")
        elif _only_in_library(kind, type):
            name = "fmod" if kind is ops.MOD else kind.name
            call = Call(f"KB_EACH_LANE(__builtin_{name}{'f' * (type is FLOAT)})", lanes(type))
        else:
            call = Call(kind.name, lanes(result))
        return builder.value(PURE, *map(self.spread, operands), attribute=call)

    def any(self, mask: Value) -> Value:
        return pure(self.builder, "any", BOOL, mask)

    def both(self, first: Value, second: Value) -> Value:
        return pure(self.builder, "&", MASK, first, second)

    def either(self, first: Value, second: Value) -> Value:
        return pure(self.builder, "|", MASK, first, second)

    def opposite(self, mask: Value) -> Value:
        return pure(self.builder, "~", MASK, mask)


def _widened(type: Scalar) -> Scalar:
    if type.bits >= 32:
        return type
    return FLOAT if type.is_float else INT if type.kind == "int" else UINT


def _only_in_library(kind: OpKind, type: Scalar) -> bool:
    if kind is ops.MOD or kind is ops.POW:
        return type.is_float
    return bool(kind.libm) and kind not in (ops.SQRT, ops.COPYSIGN) and not (kind in _FLOATS_ONLY and type is FLOAT)
