"""Ranges, and the narrowing that rests on them, against the values of random expressions in many launches."""

import random

import pytest

from kbuild.compiler.indices.launch import MAX_THREADS
from kbuild.compiler.indices.ranges import Range, Ranges
from kbuild.compiler.indices.terms import TRUE
from kbuild.compiler.ir import numbers, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, Module, Region, Value, constant
from kbuild.compiler.ir.types import INT, INT8, INT64, UINT, UINT16, UINT64, pointer
from kbuild.compiler.ir.verifier import verify
from kbuild.compiler.optimise.narrowing import Narrow

TYPES = [INT64, INT64, INT64, UINT64, UINT64, INT, UINT]
INPUTS = [INT8, UINT16, INT, UINT, INT64, UINT64]
BINARY = [ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.MOD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR]
COMPARISONS = [ops.LT, ops.LE, ops.GT, ops.GE, ops.EQ, ops.NE]
EDGES = [
    0,
    1,
    2,
    7,
    -1,
    -2,
    1000,
    *(sign * (1 << bits) + step for sign in (1, -1) for bits in (31, 32, 63) for step in (-1, 0, 1)),
]


def random_function(pick):
    """It stores each value that it computes."""
    builder = Builder(Function("f", Region(Value(pointer(INT64)), *map(Value, INPUTS))))
    result, *values = builder.function.parameters
    thread, block, size, grid = (builder.cast(builder.value(kind, attribute=0), INT64) for kind in ops.LAUNCH)
    values += [thread, size, builder.mul(grid, size), *[builder.add(builder.mul(block, size), thread)] * 4]
    for _ in range(25):
        type = pick.choice(TYPES)
        left, right = (builder.cast(pick.choice(values), type) for _ in range(2))
        if pick.random() < 0.3:
            right = constant(type, numbers.convert(pick.choice(EDGES[1:]), type) or 3)
        form = pick.random()
        if form < 0.65:
            value = builder.value(pick.choice(BINARY), left, right)
        elif form < 0.8:
            value = builder.select(
                builder.value(pick.choice(COMPARISONS), left, right), left, builder.value(ops.NEG, right)
            )
        else:
            value = builder.value(
                pick.choice([ops.SHL, ops.SHR]), left, constant(UINT, pick.choice([1, 5, 31, 32, 40, 64]))
            )
        values.append(value)
        builder.store(result, builder.cast(value, INT64))
    builder.op(ops.RETURN)
    return builder.function


def random_inputs(pick):
    size = pick.choice([1, 3, 256, 1024])
    grid = pick.choice([1, 5, MAX_THREADS // size])
    launch = pick.choice([0, size - 1]), pick.choice([0, grid // 2, grid - 1]), size, grid
    return dict(zip(ops.LAUNCH, launch, strict=True)), [numbers.convert(pick.choice(EDGES), type) for type in INPUTS]


def run(function, launch, inputs):
    """Every value, and those that were stored."""
    known, stored = dict(zip(function.parameters[1:], inputs, strict=True)), []
    for op in function.body.ops[:-1]:
        given = [each.number if isinstance(each, Constant) else known.get(each) for each in op.operands]
        if op.kind is ops.STORE:
            stored.append(given[1])
        elif op.kind in launch:
            known[op.result] = launch[op.kind]
        elif op.kind is ops.SELECT:
            known[op.result] = given[1] if given[0] else given[2]
        elif op.kind in (ops.DIV, ops.MOD) and given[1] == 0:
            known[op.result] = numbers.convert(-1, op.result.type)
        else:
            known[op.result] = ops.fold(op.kind, given, op.operands[0].type, op.result.type)
    return known, stored


@pytest.mark.parametrize("seed", range(4))
def test_values_lie_in_their_ranges_and_narrowing_keeps_them(seed):
    pick, bounded = random.Random(seed), 0
    for _ in range(100):
        function = random_function(pick)
        ranges, narrowed = Ranges(function), (narrow := Narrow(function)).run()
        assert narrow.condition == TRUE
        verify(Module([narrowed]))
        for _ in range(12):
            inputs = random_inputs(pick)
            known, stored = run(function, *inputs)
            assert run(narrowed, *inputs)[1] == stored
            integers = {value: number for value, number in known.items() if value.type.is_integer}
            assert all(ranges.of(value).low <= number <= ranges.of(value).high for value, number in integers.items())
        bounded += sum(ranges.of(value) != Range.of_type(value.type) for value in integers)
    assert bounded > 2000
