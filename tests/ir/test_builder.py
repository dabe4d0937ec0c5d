import math

import pytest

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Region, constant, is_constant, zero
from kbuild.compiler.ir.types import BFLOAT16, BOOL, DOUBLE, FLOAT, HALF, INT, INT8, UINT, UINT8


def kinds(region):
    return [op.kind.name for op in region.ops]


@pytest.mark.parametrize(
    ("kind", "type", "operands", "expected"),
    [
        (ops.ADD, INT, (2**31 - 1, 1), -(2**31)),
        (ops.SUB, UINT8, (0, 1), 255),
        (ops.MUL, INT8, (100, 2), -56),
        (ops.DIV, INT, (-7, 2), -3),
        (ops.MOD, INT, (-7, 2), -1),
        (ops.DIV, FLOAT, (-1, 0), -math.inf),
        (ops.ADD, FLOAT, (2**24, 1), 2**24),
        (ops.ADD, HALF, (2048, 1), 2048),
        (ops.MUL, HALF, (300, 300), math.inf),
        (ops.ADD, BFLOAT16, (256, 3), 260),
        (ops.MIN, FLOAT, (math.nan, 2), 2),
        (ops.SHL, UINT, (1, 32), 0),
        (ops.ROUND, FLOAT, (-2.5,), -3),
        (ops.RINT, FLOAT, (2.5,), 2),
    ],
)
def test_constants_fold_as_kernels_compute(builder, kind, type, operands, expected):
    assert builder.value(kind, *(constant(type, each) for each in operands)) is constant(type, expected)
    assert not builder.region.ops


@pytest.mark.parametrize(
    ("number", "type", "expected"), [(-2.9, INT, -2), (1e20, INT, 2**31 - 1), (-1.0, UINT, 0), (math.nan, INT, 0)]
)
def test_casts_of_constants_saturate(builder, number, type, expected):
    assert builder.cast(constant(FLOAT, number), type) is constant(type, expected)


def test_what_python_cannot_compute_is_left_for_the_kernel(builder):
    builder.div(1, 0)
    builder.value(ops.SQRT, constant(FLOAT, -1))
    assert kinds(builder.region) == ["div", "sqrt"]


def test_identities_hold_for_integers_but_never_change_a_float(builder):
    i, _, x, flag, _ = builder.function.parameters
    assert builder.add(0, i) is builder.mul(i, 1) is builder.div(i, 1) is i
    assert builder.mul(i, 0) is constant(INT, 0)
    assert builder.and_(flag, True) is builder.or_(flag, False) is flag
    assert builder.mul(x, 1) is x
    assert not builder.region.ops
    assert builder.add(x, 0) is not x  # -0 + 0 is 0
    assert not is_constant(builder.mul(x, 0))


def test_composite_forms_promote_their_operands(builder):
    i, j, x, _, _ = builder.function.parameters
    forms = [builder.sub(i, x), builder.mod(i, 3), builder.mul(i, 0.5), builder.lt(i, x), builder.and_(i, j)]
    assert [each.type for each in forms] == [FLOAT, INT, DOUBLE, BOOL, BOOL]


def test_ceildiv_rounds_up_for_all_signs(builder):
    for left in [*range(-7, 8), 2**63 - 1]:
        for right in (-3, -2, 1, 2, 3):
            assert builder.ceildiv(left, right).number == -(-left // right)


def test_pure_values_are_reused_and_loads_are_not(builder):
    i, j, *_ = builder.function.parameters
    assert builder.add(i, j) is builder.add(i, j)
    cell = builder.variable(INT, initial=i)
    assert builder.load(cell) is not builder.load(cell)
    assert builder.variable(INT) is not cell


def test_reuse_follows_scope(builder):
    i, j, _, flag, _ = builder.function.parameters
    outer = builder.add(i, j)
    with builder.when(flag):
        assert builder.add(i, j) is outer
        inner = builder.mul(i, j)
    assert builder.mul(i, j) is not inner


def test_each_builder_keeps_to_its_own_function(builder):
    other = Builder(Function("g", Region()))
    assert builder.value(ops.THREAD_INDEX, attribute=0) is not other.value(ops.THREAD_INDEX, attribute=0)


def test_aggregates_are_seen_through(builder):
    i, j, *_ = builder.function.parameters
    pair = types.vector(INT, 2)
    assert builder.members(builder.make(pair, [i, j])) == [i, j]
    assert builder.make(pair, [constant(INT, 0)] * 2) is zero(pair)
    loaded = builder.load(builder.variable(pair))
    assert builder.make(pair, builder.members(loaded)) is loaded


def test_lift_broadcasts_scalars(builder):
    i, j, *_ = builder.function.parameters
    compared = builder.lift(builder.lt, builder.make(types.vector(INT, 2), [i, j]), j)
    assert compared.type is types.vector(BOOL, 2)
    assert builder.members(compared) == [builder.lt(i, j), builder.lt(j, j)]


def test_a_constant_condition_keeps_one_arm(builder):
    for taken, kind in ((True, ops.BARRIER), (False, ops.FENCE)):
        with builder.when(constant(BOOL, taken)):
            builder.op(kind)
    assert kinds(builder.region) == ["barrier"]


def test_arms_that_only_yield_become_a_select(builder):
    i, j, _, flag, _ = builder.function.parameters
    arms = Region(), Region()
    for arm, value in zip(arms, (i, j), strict=True):
        with builder.inside(arm):
            builder.op(ops.YIELD, value)
    assert builder.if_(flag, *arms) == (builder.select(flag, i, j),)


def test_nothing_follows_an_endless_loop(builder):
    builder.loop(Region())
    builder.op(ops.BARRIER)
    assert kinds(builder.region) == ["loop", "unreachable"]


def test_operands_of_the_wrong_type_are_rejected(builder):
    i, _, x, _, _ = builder.function.parameters
    with pytest.raises(AssertionError, match="expected operands"):
        builder.value(ops.ADD, i, x)
