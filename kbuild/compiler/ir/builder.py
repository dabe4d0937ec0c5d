"""The one way to make ops. It types results, folds constants and reuses equal pure values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from kbuild.compiler.budget import current_budget
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.folding import only_member, simplify
from kbuild.compiler.ir.nodes import (
    Calculus,
    Constant,
    ConstantAggregate,
    Function,
    Op,
    OpKind,
    Region,
    Value,
    constant,
    is_constant,
    zero,
)
from kbuild.compiler.ir.numbers import Number
from kbuild.compiler.ir.types import (
    BOOL,
    DOUBLE,
    INT,
    INT64,
    Matrix,
    Scalar,
    Tile,
    Type,
    Vector,
)
from kbuild.diagnostics import Span

Operand = Value | Number


class Builder:
    """Appends to one function. Ops added after a region's terminator could never run, and are dropped."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.region = function.body
        self.span: Span | None = function.span  # given to each new op
        self.budget = current_budget()
        self._pure: dict[tuple[Any, ...], tuple[Value, ...]] = {}
        self._pure_in_region: list[tuple[Any, ...]] = []

    @property
    def terminated(self) -> bool:
        added = self.region.ops
        return bool(added) and added[-1].kind.terminates

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Append to `region`, which will belong to an op that is added to the present region."""
        outer = self.region, self._pure_in_region
        self.region, self._pure_in_region = region, []
        try:
            yield region
        finally:
            for key in self._pure_in_region:
                del self._pure[key]
            self.region, self._pure_in_region = outer

    def op(
        self, kind: OpKind, *operands: Value, attribute: Any = None, regions: tuple[Region, ...] = ()
    ) -> tuple[Value, ...]:
        """Add any op, and return its results."""
        return self.add_op(kind, operands, attribute, regions)

    def value(self, kind: OpKind, *operands: Value, attribute: Any = None) -> Value:
        """Add an op that has one result."""
        return self.add_op(kind, operands, attribute, ())[0]

    def add_op(
        self, kind: OpKind, operands: tuple[Value, ...], attribute: Any, regions: tuple[Region, ...]
    ) -> tuple[Value, ...]:
        """The same as `op`, without the cost of keywords, since every pass calls this for every op."""
        self.budget.spend(1 + len(operands), self.span)
        if kind.is_pure:
            key = kind, attribute, operands
            known = self._pure.get(key)
            if known:
                return known
            result_types = kind.rule(operands, attribute)
            simpler = simplify(kind, operands, result_types[0])
            if simpler:
                if kind is ops.MAKE and isinstance(simpler, ConstantAggregate):
                    self.budget.spend(simpler.leaves, self.span)
                return (simpler,)
            op = Op(kind, operands, attribute, regions, result_types, self.span)
            self._pure_in_region.append(key)
            self._pure[key] = op.results
        else:
            op = Op(kind, operands, attribute, regions, kind.rule(operands, attribute), self.span)
        added = self.region.ops
        if not (added and added[-1].kind.terminates):
            added.append(op)
        return op.results

    def named(self, value: Value, name: str | None) -> Value:
        if value.name is None and not is_constant(value):
            value.name = name
        return value

    # Scalar arithmetic. Operands are promoted to one type; a Python number takes the type of the others.

    def cast(self, value: Operand, type: Type) -> Value:
        if not isinstance(value, Value):
            return constant(type, value)
        return value if value.type is type else self.add_op(ops.CAST, (value,), type, ())[0]

    def arithmetic(self, kind: OpKind, *operands: Operand) -> Value:
        known = [
            operand.type for operand in operands if isinstance(operand, Value) and isinstance(operand.type, Scalar)
        ]
        type = reduce(types.promote, known) if known else INT64
        if len(known) < len(operands) and not type.is_float and any(isinstance(each, float) for each in operands):
            type = DOUBLE
        return self.add_op(kind, tuple([self.cast(operand, type) for operand in operands]), None, ())[0]

    def add(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.ADD, left, right)

    def sub(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.SUB, left, right)

    def mul(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.MUL, left, right)

    def div(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.DIV, left, right)

    def mod(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.MOD, left, right)

    def ceildiv(self, left: Operand, right: Operand) -> Value:
        """The integer quotient rounded up, for any signs and without overflow."""
        quotient, remainder = self.div(left, right), self.mod(left, right)
        rounded_down = self.and_(self.ne(remainder, 0), self.eq(self.lt(remainder, 0), self.lt(right, 0)))
        return self.add(quotient, self.cast(rounded_down, quotient.type))

    def eq(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.EQ, left, right)

    def ne(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.NE, left, right)

    def lt(self, left: Operand, right: Operand) -> Value:
        return self.arithmetic(ops.LT, left, right)

    def and_(self, left: Operand, right: Operand) -> Value:
        return self.value(ops.AND, self.cast(left, BOOL), self.cast(right, BOOL))

    def or_(self, left: Operand, right: Operand) -> Value:
        return self.value(ops.OR, self.cast(left, BOOL), self.cast(right, BOOL))

    def not_(self, value: Operand) -> Value:
        return self.value(ops.NOT, self.cast(value, BOOL))

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.value(ops.SELECT, condition, if_true, if_false)

    # Aggregates.

    def make(self, type: Type, members: Sequence[Value]) -> Value:
        return self.value(ops.MAKE, *members, attribute=type)

    def extract(self, aggregate: Value, index: Value | int) -> Value:
        return self.value(ops.EXTRACT, aggregate, _index(index))

    def members(self, aggregate: Value) -> list[Value]:
        return [self.extract(aggregate, index) for index in range(types.member_count(aggregate.type))]

    def lift(self, on_scalars: Callable[..., Value], *operands: Value) -> Value:
        """Map over vectors or matrices of one shape. An operand with fewer dimensions is used for every member."""
        if model := next((each.type for each in operands if isinstance(each.type, Tile)), None):
            return self.map(model, on_scalars, *operands)
        for shape in (Matrix, Vector):
            length = next((operand.type.length for operand in operands if isinstance(operand.type, shape)), None)
            if length is None:
                continue
            columns = [self.members(each) if isinstance(each.type, shape) else [each] * length for each in operands]
            results = [self.lift(on_scalars, *row) for row in zip(*columns, strict=True)]
            member = results[0].type
            if isinstance(member, Vector):
                return self.make(types.matrix(member.element, length, member.length), results)
            assert isinstance(member, Scalar)
            return self.make(types.vector(member, length), results)
        return on_scalars(*operands)

    def map(self, model: Type, on_scalars: Callable[..., Value], *operands: Value) -> Value:
        """A tile of the model's shape. `on_scalars` builds a function, so it may use only what it is given."""
        given = [only_member(each) or each for each in operands]
        parameters = {
            each: Value(types.scalar_of(each.type) or each.type) for each in given if not isinstance(each, Constant)
        }
        outer, self._pure = self._pure, {}
        try:
            with self.inside(Region(*parameters.values())) as body:
                result = on_scalars(*(parameters.get(each, each) for each in given))
                self.op(ops.RETURN, result)
        finally:
            self._pure = outer
        assert isinstance(result.type, Scalar)
        type = types.with_scalar(model, result.type)
        if same := next((each for each in parameters if parameters[each] is result and each.type is type), None):
            return same
        if isinstance(result, Constant):
            return self.make(type, [result] * types.member_count(type))
        calculus = Calculus.of_helper(parameters, result.type)
        function = Function("each", body, result.type, span=self.span, inline=True, calculus=calculus)
        return self.value(ops.MAP, zero(type), *parameters, attribute=function)

    # Memory.

    def variable(self, type: Type, name: str | None = None, initial: Value | None = None) -> Value:
        address = self.named(self.value(ops.VARIABLE, attribute=type), name)
        if initial is not None:
            self.store(address, initial)
        return address

    def member(self, address: Value, index: Value | int) -> Value:
        return self.value(ops.MEMBER, address, _index(index))

    def load(self, address: Value) -> Value:
        return self.value(ops.LOAD, address)

    def store(self, address: Value, value: Value) -> None:
        self.op(ops.STORE, address, value)

    # Control flow. Fill the regions with `inside` first, then add the op that holds them.

    def if_(self, condition: Value, then: Region, otherwise: Region | None = None) -> tuple[Value, ...]:
        """Add an `if`. An arm with no terminator yields nothing. A constant condition adds only its arm's ops."""
        arms = then, otherwise or Region()
        yields = [end for end in map(self.close, arms) if end.kind is ops.YIELD]
        result_types = tuple(value.type for value in yields[0].operands) if yields else ()
        if isinstance(condition, Constant):
            return self.splice(arms[0 if condition.number else 1], result_types)
        if len(yields) == 2 and all(len(arm.ops) == 1 for arm in arms):
            return tuple(self.select(condition, *pair) for pair in zip(*(end.operands for end in yields), strict=True))
        results = self.op(ops.IF, condition, attribute=result_types, regions=arms)
        if not yields:
            self.op(ops.UNREACHABLE)
        return results

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `if` with no `else`, around what the `with` block adds."""
        with self.inside(Region()) as then:
            yield
        self.if_(condition, then)

    @contextmanager
    def counting(
        self, count: Value, name: str, start: Value | None = None, hints: ops.Loop | None = None
    ) -> Iterator[Value]:
        """A `for` from zero or `start`, around what the `with` block adds. Yields its counter."""
        with self.inside(Region(Value(count.type, name))) as body:
            yield body.arguments[0]
        self.for_(body, start or constant(count.type, 0), count, constant(count.type, 1), hints=hints)

    def for_(self, body: Region, *operands: Value, hints: ops.Loop | None = None) -> tuple[Value, ...]:
        """Add a `for`. `operands` are the start, stop, step and initial values. A body with no terminator continues."""
        self.close(body, ops.CONTINUE)
        return self.op(ops.FOR, *operands, attribute=hints or ops.Loop(), regions=(body,))

    def loop(self, body: Region, *initial: Value, hints: ops.Loop | None = None) -> tuple[Value, ...]:
        self.close(body, ops.CONTINUE)
        leave = next((end for end in loop_exits(body) if end.kind is ops.BREAK), None)
        result_types = tuple(value.type for value in leave.operands) if leave else ()
        results = self.op(
            ops.LOOP, *initial, attribute=(hints or ops.Loop())._replace(results=result_types), regions=(body,)
        )
        if leave is None:
            self.op(ops.UNREACHABLE)
        return results

    def call(self, callee: Function, *arguments: Value) -> tuple[Value, ...]:
        return self.op(ops.CALL, *arguments, attribute=callee)

    def close(self, region: Region, kind: OpKind = ops.YIELD) -> Op:
        """End `region` with `kind`, unless it has ended; return its terminator."""
        if region.terminator is None:
            region.ops.append(Op(kind, (), None, (), [], self.span))
        return region.ops[-1]

    def splice(self, arm: Region, result_types: Sequence[Type] = ()) -> tuple[Value, ...]:
        """Move a finished arm's ops here, and return what it yields: placeholders, if it leaves another way."""
        end = self.close(arm)
        if not self.terminated:
            self.region.ops += arm.ops[:-1] if end.kind is ops.YIELD else arm.ops
        return end.operands if end.kind is ops.YIELD else tuple(map(Value, result_types))


def _index(index: Value | int) -> Value:
    # One type for constant indices, so that equal accesses are found equal.
    if isinstance(index, Constant):
        index = int(index.number)
    return index if isinstance(index, Value) else constant(INT, index)
