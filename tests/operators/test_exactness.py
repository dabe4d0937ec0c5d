"""Gradients keep their digits, and take nothing from what was not used."""

import importlib

import pytest
import torch
from torch.func import jvp

ONE_BLOCK = {"blockSize": (32, 1, 1), "gridSize": (1, 1, 1)}


@pytest.fixture(scope="module")
def exact(site):
    return importlib.import_module("operated.exact")


def gradient(loss, of):
    return torch.autograd.grad(loss, of)[0]


# Precision.


@pytest.mark.parametrize("form", range(3), ids=["variable", "struct and callee", "array"])
def test_the_derivative_of_a_16_bit_value_is_summed_as_a_float(exact, device, form):
    x = torch.ones(4, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert gradient(exact.narrow_rows(x, x.new_ones(8192, 4), form).sum(), x).tolist() == [8192] * 4


@pytest.mark.parametrize(("values", "scale"), [([1.0] * 65536, 1e-3 / 65536), ([300.0, -299.0], 1024.0)])
def test_terms_beyond_the_range_of_half(exact, device, values, scale):
    x = torch.tensor(values, dtype=torch.half, device=device)
    w = x.new_ones(1, requires_grad=True)
    expected = gradient((x.float() * w.float()).sum() * scale, w)
    torch.testing.assert_close(gradient(exact.half_loads(x, w).sum() * scale, w), expected)


def test_float64_from_end_to_end(exact, device):
    x = torch.tensor([1e-60, 1e45, 1 + 1e-12], dtype=torch.double, device=device, requires_grad=True)
    close = {"rtol": 1e-15, "atol": 0}
    torch.testing.assert_close(gradient(exact.wide(x).sum(), x), 0.2 * x, **close)
    torch.testing.assert_close(jvp(exact.wide, (x,), (x,))[1], 0.2 * x * x, **close)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_raw_derivative_of_float64_takes_either_width(exact, device, dtype):
    x = torch.tensor([5.0, 10, 15], dtype=torch.double, device=device)
    among_others = torch.ones(3, 2, dtype=dtype, device=device)
    broadcast = among_others.new_full((1,), 2).expand(3)
    exact.wide.bwd(x=(x, among_others[:, 1]), y=(x.clone(), broadcast.contiguous())).launchRaw(**ONE_BLOCK)
    torch.testing.assert_close(among_others, among_others.new_tensor([[1, 3], [1, 5], [1, 7]]))
    exact.wide.fwd(x=(x, broadcast), y=(x.clone(), among_others[:, 0])).launchRaw(**ONE_BLOCK)
    torch.testing.assert_close(among_others[:, 0], among_others.new_tensor([2, 4, 6]))


# Long sums.

SUMS = {
    "one address": ("shifted_alike", [30_000_000], 1, []),
    "remainders": ("shifted", [6_000_000], 3, [0]),
    "many remainders": ("shifted", [3000 * 3000], 3000, [0]),
    "quotients": ("shifted", [6_000_000], 3, [1]),
    "columns": ("biased", [60_000, 100], 100, []),
    "many columns": ("biased", [3000, 3000], 3000, []),
    "a loop's counter": ("biased_in_a_loop", [1_200_000, 5], 5, []),
    "a long loop": ("shifted_in_a_loop", [3, 300_000], 1, []),
    "loaded before a long loop": ("shifted_from_before", [3, 300_000], 3, []),
}


@pytest.fixture(params=[1, 3], ids=["alone", "with others"])
def workers(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_of_equal_terms(exact, device, workers, name):
    kernel, shape, count, more = SUMS[name]
    w = torch.ones(count, device=device, requires_grad=True)
    found = gradient(getattr(exact, kernel)(w.new_zeros(shape), w, *more).mean(), w)
    torch.testing.assert_close(found, torch.full_like(w, 1 / count), rtol=4e-6, atol=0)


def test_a_long_sum_of_atomic_adds_in_plain_code(exact, workers):
    x = torch.full((3_000_000,), 0.1)
    assert exact.plain_total(x).item() == pytest.approx(x.double().sum().item(), rel=1e-6)


@pytest.mark.parametrize("name", ["one address", "columns", "a long loop", "loaded before a long loop"])
def test_a_long_sum_keeps_whole_numbers_and_infinities(exact, device, name):
    kernel, shape, count, more = SUMS[name]
    w = torch.ones(count, device=device, requires_grad=True)
    y = getattr(exact, kernel)(w.new_zeros([size // 3 if size > 1000 else size for size in shape]), w, *more)
    incoming = torch.ones_like(y)
    assert torch.autograd.grad(y, w, incoming, retain_graph=True)[0].eq(y.numel() // count).all()
    incoming.view(-1)[0] = torch.inf
    assert torch.autograd.grad(y, w, incoming)[0][0] == torch.inf


# Zero times NaN.


@pytest.fixture
def from_zero(device):
    return torch.arange(3.0, device=device).requires_grad_()


def test_an_unused_output_adds_nothing(exact, from_zero):
    assert gradient(exact.with_logarithm(from_zero)[0].sum(), from_zero).tolist() == [2, 2, 2]
    x, dx = from_zero.detach(), torch.zeros_like(from_zero)
    exact.with_logarithm.bwd(x=(x, dx), y=(2 * x, torch.ones_like(x)), z=x.log()).launchRaw(**ONE_BLOCK)
    assert dx.tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ["overwritten", "overwritten_by_a_neighbour"])
def test_an_overwritten_store_adds_nothing(exact, from_zero, name):
    assert gradient(getattr(exact, name)(from_zero).sum(), from_zero).tolist() == [2, 2, 2]


def test_a_discarded_call_with_a_hand_written_derivative_adds_nothing(exact, from_zero):
    assert gradient(exact.discarded(from_zero).sum(), from_zero).tolist() == [2, 2, 2]


def test_a_loops_unused_last_value_adds_nothing(exact, from_zero):
    assert gradient(exact.one_iteration_too_many(from_zero, 1).sum(), from_zero).tolist() == [2, 2, 2]


def test_a_used_infinity_stays(exact, from_zero):
    assert gradient(exact.with_logarithm(from_zero)[1].sum(), from_zero).tolist() == [torch.inf, 1, 0.5]


# Hand-written derivatives, and promises that are not kept.


def test_a_hand_written_derivative_with_a_frozen_input(exact, x):
    w, dx = x + 1, torch.zeros_like(x)
    assert gradient(exact.product(x.requires_grad_(), w).sum(), x).equal(w)
    x = x.detach()
    assert jvp(lambda x: exact.product(x, w), (x,), (torch.ones_like(x),))[1].equal(w)
    exact.product.bwd(x=(x, dx), w=w, y=(x * w, torch.ones_like(x))).launchRaw(**ONE_BLOCK)
    assert dx.equal(w)


def test_an_operator_is_right_despite_a_misplaced_load_once(exact, from_zero):
    places = torch.tensor([0, 2, 2, 2] * 25, dtype=torch.int32, device=from_zero.device)
    assert gradient(exact.looked_up_once(from_zero, places).sum(), from_zero).tolist() == [75, 0, 225]
