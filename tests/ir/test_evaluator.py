import pytest

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.evaluator import Evaluator
from kbuild.compiler.ir.nodes import constant
from kbuild.compiler.ir.types import FLOAT, INT, UINT
from kbuild.diagnostics import Source, Span, UserError


@pytest.fixture
def evaluator():
    return Evaluator()


def test_unknown_until_bound_and_fresh_after_each_binding(builder, evaluator):
    i, j, *_ = builder.function.parameters
    blocks = builder.ceildiv(builder.mul(i, 3), j)
    evaluator.bind(i, 5)
    assert evaluator.evaluate(blocks) is None
    evaluator.bind(j, 4)
    assert evaluator.evaluate(blocks) == 4
    evaluator.bind(j, 2)
    assert evaluator.evaluate(blocks) == 8


def test_launch_dimensions_and_shapes(builder, evaluator):
    t = builder.function.parameters[-1]
    threads = builder.mul(builder.value(ops.BLOCK_SIZE, attribute=1), builder.value(ops.GRID_SIZE, attribute=0))
    sizes = [builder.value(ops.TENSOR_SIZE, t, constant(UINT, axis)) for axis in range(3)]
    queries = [threads, *sizes, builder.value(ops.TENSOR_RANK, t)]
    assert [evaluator.evaluate(each) for each in queries] == [None] * 5
    evaluator.bind_launch(ops.BLOCK_SIZE, (32, 4, 1))
    evaluator.bind_launch(ops.GRID_SIZE, (10, 1, 1))
    evaluator.bind_shape(t, (7, 9))
    assert [evaluator.evaluate(each) for each in queries] == [40, 7, 9, 1, 2]


def test_negation_and_casts(builder, evaluator):
    i, _, x, *_ = builder.function.parameters
    evaluator.bind(i, 3)
    evaluator.bind(x, 2.75)
    assert evaluator.evaluate(builder.cast(builder.value(ops.NEG, x), INT)) == -2
    assert evaluator.evaluate(builder.div(builder.cast(i, FLOAT), 2)) == 1.5
    assert evaluator.evaluate(builder.cast(builder.value(ops.NEG, i), UINT)) == 2**32 - 3


def test_memory_is_unknown(builder, evaluator):
    assert evaluator.evaluate(builder.load(builder.variable(INT, initial=constant(INT, 1)))) is None


def test_shared_values_are_worked_out_once_and_long_chains_need_no_stack(builder, evaluator):
    i = value = builder.function.parameters[0]
    for _ in range(5000):
        value = builder.sub(builder.add(value, value), value)
    evaluator.bind(i, 7)
    assert evaluator.evaluate(value) == 7


def test_being_constant_does_not_depend_on_bindings(builder, evaluator):
    i = builder.function.parameters[0]
    evaluator.bind(i, 1)
    assert evaluator.is_constant(builder.add(2, 3))
    assert not evaluator.is_constant(builder.add(i, 3))


def test_only_inputs_can_be_bound(builder, evaluator):
    i, *_, t = builder.function.parameters
    for value, words in ((constant(INT, 1), "constant"), (builder.add(i, 1), "computes"), (t, "to a number")):
        with pytest.raises(ValueError, match=words):
            evaluator.bind(value, 2)


def test_division_by_zero_is_located_unless_guarded(builder, evaluator):
    i, j, *_ = builder.function.parameters
    builder.span = Span(Source("a.slang", "\n  i / j"), 3, 8)
    evaluator.bind(i, 1)
    evaluator.bind(j, 0)
    assert evaluator.evaluate(builder.select(builder.eq(j, 0), i, builder.div(i, j))) == 1
    for failing in (builder.div(i, j), builder.mod(i, j)):
        with pytest.raises(UserError, match=r"a\.slang:2:3: error: division by zero"):
            evaluator.evaluate(failing)


def test_it_prints_its_context(builder, evaluator):
    i, *_, t = builder.function.parameters
    evaluator.bind(i, 3)
    evaluator.bind_shape(t, [2, 5])
    evaluator.bind_launch(ops.BLOCK_SIZE, [8, 1, 1])
    assert str(evaluator) == "%i: int = 3\n%t: TensorView<float> = (2, 5)\nblock_size = (8, 1, 1)"
