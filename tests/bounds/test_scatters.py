"""Updates of an element that several threads reach, none of which may get lost."""

from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).with_name("scatters.slang").read_text()
ENTRY_POINTS = """
sums = { outputs = { y = [5, 7], vectors = [7, 3] }, threads = "x.shape[0]" }
largest = { outputs = { y = [7] }, threads = "x.shape[0]" }
largestOfDistinct = { outputs = { y = [7] }, threads = "x.shape[0]" }
fused = { outputs = { y = [7] }, threads = "x.shape[0]" }
binned = { outputs = { y = [7] } }
tallied = {}
throughCalls = { threads = "x.shape[0]" }
"""
COUNT = 7 * 1025
LAUNCH = (205, 1, 1), (35, 1, 1)


@pytest.fixture(scope="module")
def ops(target):
    return target.build(SOURCE, ENTRY_POINTS)


@pytest.fixture(autouse=True)
def on_device(target):
    with torch.device(target.device):
        yield


@pytest.fixture
def bins(on_device):
    return torch.arange(COUNT, dtype=torch.int32) % 7


@pytest.fixture
def x(on_device):
    return torch.arange(COUNT) % 4.0


def summed(bins, terms):
    return torch.zeros(7).index_add(0, bins, terms)


def test_adds_through_inout_parameters_and_their_derivatives(ops, bins, x):
    def expected(x):
        terms = x * x, x * x.detach() * (x.detach() % 2), -x * bins, x, x * (bins > 0) + 1
        rows, columns = ([summed(bins, each) for each in group] for group in (terms, (x + 3, 2 * x + 3, 3 - x)))
        return torch.stack(rows), torch.stack(columns, 1)

    def with_derivatives(function):
        results, pull = torch.func.vjp(function, x)
        gradients = pull((torch.arange(35.0).view(5, 7), torch.arange(21.0).view(7, 3)))
        return results, gradients, torch.func.jvp(function, (x,), (x + 1,))

    torch.testing.assert_close(
        with_derivatives(lambda x: ops.sums(bins, x)), with_derivatives(expected), rtol=0, atol=0
    )


def test_a_call_is_one_update(ops, bins, x):
    y, vectors, copy = torch.zeros(3, 7), torch.zeros(7, 3), torch.zeros(COUNT)
    counts, slots = torch.zeros(2, 7).int(), torch.zeros(COUNT).int()
    ops.throughCalls(bins, x, y, vectors, counts, slots, copy)
    total = summed(bins, x)
    assert torch.equal(y, torch.stack([total, total.minimum(1000 + 500 * torch.arange(7)), summed(bins, x * (x > 1))]))
    vectors[0] -= 1025 * torch.tensor([3, 2, 2])
    assert torch.equal(vectors, torch.stack([total, total, -total], 1)) and torch.equal(copy, x)
    assert counts.tolist() == [summed(bins, (x > 1).float()).tolist(), [1025] * 7]
    assert slots.view(-1, 7).T.sort().values.tolist() == [list(range(1025))] * 7


def test_any_function_of_the_old_value(ops, bins):
    x = torch.where(torch.arange(COUNT) % 1000 == 3, 2.0, -1.0)
    y, products, pairs = torch.ones(5, 7), torch.ones(7).long(), torch.ones(7, 2).half()
    counts = torch.zeros(8, dtype=torch.uint8)  # whole words, which is what the GPU changes
    ops.others(bins=bins, x=x, y=y, products=products, pairs=pairs, bytes=counts).launchRaw(*LAUNCH)
    product, largest = x.view(-1, 7).prod(0), (x * torch.arange(COUNT)).view(-1, 7).amax(0)
    assert y[:4].tolist() == [product.tolist(), largest.tolist(), largest.tolist(), [1026 % 300] * 7]
    assert y[4, 0] == x.prod() and pairs.T.tolist() == [product.tolist(), [-1] * 7]
    assert [each % 2**64 for each in products.tolist()] == [pow(3, 1025, 2**64)] * 7
    assert counts.tolist() == [1025 % 251] * 7 + [0]


def test_an_element_that_holds_nan_is_updated(ops, bins, x):
    y, rest = torch.full((5, 7), torch.nan), {"products": torch.ones(7).long(), "pairs": torch.ones(7, 2).half()}
    ops.others(bins=bins, x=x, y=y, bytes=torch.zeros(8, dtype=torch.uint8), **rest).launchRaw(*LAUNCH)
    assert y[[0, 1, 3]].isnan().all() and not y[2].isnan().any()


def test_flags(ops, bins):
    x, y = torch.zeros(COUNT), torch.tensor([[False], [True], [False], [False]]).repeat(1, 7)
    x[[0, 7, 3501]] = 1
    ops.flags(bins=bins, x=x, y=y).launchRaw(*LAUNCH)
    assert y.int().tolist() == [[1, 1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0, 0], [1] * 7]


def test_a_flag_in_a_kernel_that_the_cpu_vectorises(ops, bins):
    x, y = torch.zeros(COUNT), torch.zeros(8, dtype=torch.bool)
    x[[0, 3501]] = 1
    ops.anyPositive(bins=bins, x=x, y=y).launchRaw(*LAUNCH)
    assert y.view(torch.uint8).tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


def test_a_test_of_the_element_is_part_of_its_update(ops, bins):
    y = torch.zeros(7, dtype=torch.int32)
    ops.capped(bins=bins, y=y).launchRaw(*LAUNCH)
    assert y.tolist() == [300] * 7


def test_leaders_add_their_warps_and_blocks_sums(ops, x):
    y = torch.zeros(2)
    ops.byLeaders(x=x, y=y).launchRaw(*LAUNCH)
    assert y.tolist() == [x.sum().item()] * 2


def test_a_fused_multiply_add_is_an_add(ops, bins, x):
    y = ops.fused(bins, x.requires_grad_())
    y.backward(torch.arange(7.0))
    assert torch.equal(y, summed(bins, x * x)) and torch.equal(x.grad, 2 * x * bins)


def test_a_maximum_with_a_hand_written_derivative(ops, bins):
    x = (1 + torch.randperm(COUNT).float()).requires_grad_()
    found, expected = ops.largest(bins, x), x.view(-1, 7).amax(0)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(each, x, torch.arange(7.0))[0] for each in (found, expected)))


def test_an_update_through_a_variable_has_a_derivative_where_subscripts_never_repeat(ops):
    order, x = torch.tensor([3, 0, 6, 1, 5, 2, 4]).int(), torch.tensor([1.0, -1, 2, 3, -2, 4, 5], requires_grad=True)
    ops.largestOfDistinct(order, x).backward(torch.arange(7.0))
    assert torch.equal(x.grad, order * (x > 0).float())


def test_a_product_whose_derivative_is_sure_to_be_wrong_is_refused(ops):
    with pytest.raises(RuntimeError, match=r"kernels\.slang:\d+.*one element of `y`"):
        ops.product(x=torch.ones(4), y=torch.ones(1)).launchRaw((4, 1, 1), (1, 1, 1))


def test_an_element_is_not_touched_where_a_test_skips_it(ops):
    y = torch.zeros(3)
    ops.guarded(bins=torch.tensor([2, -1, 1]).int(), y=y, z=torch.ones(1)).launchRaw((3, 1, 1), (1, 1, 1))
    assert y.tolist() == [0, 1, 2]


def test_derivatives_that_are_written_or_called_by_hand(ops, bins, x):
    totals = torch.zeros(7)
    ops.byHand.bwd(bins=bins, x=(x, 0 * x), y=(0 * x, x.clone()), totals=totals).launchRaw(*LAUNCH)
    assert torch.equal(totals, summed(bins, x))
    y = torch.zeros(7), torch.zeros(7)
    ops.calledByHand(bins=bins, x=(x, 2 * x), y=y).launchRaw(*LAUNCH)
    assert torch.equal(y[0], totals) and torch.equal(y[1], 2 * totals)


def test_plain_functions_update_uniform_views(ops, bins, x):
    y = ops.binned(bins, x.requires_grad_())
    y.backward(torch.arange(7.0))
    assert torch.equal(y, summed(bins, x * x)) and torch.equal(x.grad, 2 * x * bins)
    signs, y = torch.where(x == 1, -1.0, 1.0), torch.ones(2, 7)
    ops.tallied(bins, signs, y)
    assert torch.equal(y, torch.stack([1 + summed(bins, signs), signs.view(-1, 7).prod(0)]))
