"""Each op that every target spells alike, as a C++ expression of exactly its result's type."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, ConstantAggregate, Op, OpKind, Value, pointee
from kbuild.compiler.ir.types import BOOL, FLOAT, Scalar, Struct, Type, is_small_float
from kbuild.compiler.targets.cfamily import syntax
from kbuild.compiler.targets.cfamily.declarations import Declarations, braced
from kbuild.compiler.targets.cfamily.names import string_literal
from kbuild.compiler.targets.cfamily.syntax import (
    ATOM,
    Expression,
    address_of,
    binary,
    call,
    dereference,
    field_of,
    unary,
)

_ON_BOOLS = {ops.AND: "&&", ops.OR: "||", ops.XOR: "!="}
_UNGUARDED = {ops.DIV: "/", ops.MOD: "%", ops.SHL: "<<", ops.SHR: ">>"}
_MAY_OVERFLOW = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.SHL)
_RARE_HEADERS = dict.fromkeys([ops.POPCOUNT, ops.BIT_LENGTH, ops.BIT_REVERSE], "common/bits.h")
_RARE_HEADERS[ops.PHILOX] = "common/random.h"

# A kind of op stands for its tag in common/combiners.h, and so does None, for an exchange.
TemplateArgument = Type | OpKind | int | str | None


class ExpressionPrinter:
    """Prints ops as expressions. A target overrides `expression` for its own ops."""

    math_prefix = "__builtin_"
    signed_overflow_wraps = True  # -fwrapv
    table_qualifier = "const"

    def __init__(self) -> None:
        self.declarations = Declarations(self.table_qualifier)
        self.values: dict[Value, Expression] = {}

    def include(self, header: str) -> None:
        """Makes the file include a header of the runtime's kbuild/ folder."""
        self.declarations.headers.add(header)

    def type(self, type: Type) -> str:
        return self.declarations.type(type)

    def value(self, value: Value) -> Expression:
        return self.values.get(value) or self.declarations.constant(value)

    def place(self, value: Value) -> Expression:
        """The value as something with an address, which a constant aggregate has only in a table."""
        return self.declarations.table(value) if isinstance(value, ConstantAggregate) else self.value(value)

    def operands(self, op: Op) -> list[Expression]:
        return [self.value(operand) for operand in op.operands]

    def instantiated(self, name: str, arguments: Iterable[TemplateArgument]) -> str:
        """The name with these template arguments, if there are any."""
        listed = ", ".join(map(self._template_argument, arguments))
        return f"{name}<{listed}>" if listed else name

    def wave_function(self, name: str, combiner: OpKind | None) -> str:
        return self.instantiated(name, [combiner]) if combiner else name

    def _template_argument(self, argument: TemplateArgument) -> str:
        if isinstance(argument, Type):
            return self.type(argument)
        if argument is None or isinstance(argument, OpKind):
            return f"kb::{argument.name.title() if argument else 'Exchange'}"
        return syntax.literal(argument)

    def expression(self, op: Op) -> Expression:
        kind, operands = op.kind, self.operands(op)
        if kind is ops.SELECT:
            return syntax.conditional(*operands)
        if kind.spelling or kind.libm:
            return self._arithmetic(op, operands)
        match kind:
            case ops.CAST:
                return self.cast(operands[0], op.operands[0].type, op.attribute)
            case ops.BITCAST:
                return call(f"kb::bit_cast<{self.type(op.attribute)}>", operands)
            case ops.MAKE:
                return Expression(self.type(op.attribute) + braced(op.attribute, [each.text for each in operands]))
            case ops.EXTRACT:
                return self._member(self.place(op.operands[0]), op.operands[0].type, op.operands[1])
            case ops.MEMBER:
                return address_of(self._member(dereference(operands[0]), pointee(op.operands[0]), op.operands[1]))
            case ops.OFFSET:
                return binary(operands[0], "+", operands[1])
            case ops.LOAD:
                return dereference(operands[0])._replace(undone=None)
            case ops.STORE:
                return Expression(f"{dereference(operands[0])} = {operands[1]}")
            case ops.ATOMIC:
                self.include("common/atomic.h")
                return call(self.instantiated("kb::atomic", [op.attribute]), operands)
            case ops.COMPARE_EXCHANGE:
                self.include("common/atomic.h")
                return call("kb::compare_exchange", operands)
            case ops.PRINT:
                self.include("common/print.h")
                promoted = [self._widened(each) for each in op.operands]
                return call("kb::print", [string_literal(op.attribute), *promoted])
        return self._tensor_op(op, operands)

    def cast(self, operand: Expression, source: Type, target: Type) -> Expression:
        assert isinstance(source, Scalar) and isinstance(target, Scalar)
        if is_small_float(source):
            operand, source = call("kb::to_float", [operand]), FLOAT
        if source is target:
            return operand
        if is_small_float(target):
            return call(f"{self.type(target)}::from", [operand if source.is_float else call("float", [operand])])
        if source.is_float and target.is_integer:
            return call(f"kb::to_integer<{self.type(target)}>", [operand])
        return call(self.type(target), [operand])

    def _widened(self, value: Value) -> Expression:
        return self.cast(self.value(value), value.type, FLOAT) if is_small_float(value.type) else self.value(value)

    def _member(self, whole: Expression, type: Type, index: Value) -> Expression:
        if isinstance(type, Struct):
            assert isinstance(index, Constant)
            return field_of(whole, self.declarations.fields(type)[int(index.number)])
        return field_of(whole, f"at[{self.value(index)}]")

    def _arithmetic(self, op: Op, operands: list[Expression]) -> Expression:
        type, result = op.operands[0].type, op.result.type
        assert isinstance(type, Scalar)
        if is_small_float(type):
            wide = self._operation(op, FLOAT, [self._widened(each) for each in op.operands])
            return wide if result is BOOL else self.cast(wide, FLOAT, type)
        expression = self._operation(op, type, operands)
        promoted_to_int = type.bits < 32 and result is not BOOL and expression.precedence != ATOM
        return call(self.type(type), [expression]) if promoted_to_int else expression

    def _operation(self, op: Op, type: Scalar, operands: list[Expression]) -> Expression:
        kind = op.kind
        libm = "fmod" if kind is ops.MOD and type.is_float else kind.libm
        if libm:
            return call(self.math_prefix + libm + ("f" if type is FLOAT else ""), operands)
        if kind is ops.NOT:
            return syntax.negation(operands[0])
        if type is BOOL and kind in _ON_BOOLS:
            return binary(operands[0], _ON_BOOLS[kind], operands[1])
        computed_in_signed = type.kind == "int" or (type.is_integer and type.bits < 32)
        if kind in _MAY_OVERFLOW and computed_in_signed and not self.signed_overflow_wraps:
            return call(f"kb::{kind.name}", operands)
        if kind in _UNGUARDED and _needs_no_guard(kind, type, op.operands[1]):
            return binary(operands[0], _UNGUARDED[kind], operands[1])
        if kind in _RARE_HEADERS:
            self.include(_RARE_HEADERS[kind])
        assert kind.spelling
        if kind.spelling.endswith(")"):
            return Expression(kind.spelling.format(*operands))
        if len(operands) == 1:
            return unary(kind.spelling[0], operands[0])
        return binary(operands[0], kind.spelling.split()[1], operands[1])

    def _tensor_op(self, op: Op, operands: list[Expression]) -> Expression:
        if op.kind is ops.TENSOR_ELEMENT or op.kind is ops.TENSOR_DATA:
            if op.kind is ops.TENSOR_DATA:
                return call(f"reinterpret_cast<{self.type(op.result.type)}>", [field_of(operands[0], "data")])
            return address_of(call(f"kb::at<{self.type(pointee(op.result))}>", operands))
        if op.kind is ops.TENSOR_SPAN:
            tensor = op.operands[0].type
            assert isinstance(tensor, types.Tensor)
            return call("kb::span_of", [*operands, str(types.layout(tensor.element).alignment)])
        if op.kind is ops.TENSOR_RANK:
            return call("unsigned", [field_of(operands[0], "rank")])
        assert op.kind is ops.TENSOR_SIZE or op.kind is ops.TENSOR_STRIDE, f"this target cannot print `{op.kind}`"
        field, dimension = op.kind.name.removeprefix("tensor_"), op.operands[1]
        if isinstance(dimension, Constant) and 0 <= dimension.number < types.MAX_RANK:
            return field_of(operands[0], f"{field}[{dimension.number}]")
        return call(f"kb::{field}_of", operands)


def _needs_no_guard(kind: OpKind, type: Scalar, right: Value) -> bool:
    """Whether C++'s own division or shift is defined for every left operand."""
    if type.is_float:
        return True
    if not isinstance(right, Constant):
        return False
    return right.number < type.bits if kind is ops.SHL or kind is ops.SHR else right.number not in (0, -1)
