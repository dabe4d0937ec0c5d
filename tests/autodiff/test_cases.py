"""Both modes of each kernel in kernels/, against finite differences."""

import pytest
import torch
from autodiff import harness

import kbuild

pytestmark = pytest.mark.filterwarnings("error")


def no_diff_expressions(x, c):
    return [
        x[0] * c[0] ** 2 + x[1] * c[1],
        x[0] * c[2] + x[1] * c[3] * c[4],
        x[0] * c[1] ** 2 + x[1] * c[0] ** 2,
        x[0] * 3 * c[1],
    ]


def no_diff_declarations(x, c):
    return [x[0] * c[1] + c[0] * c[1] * x[2], c[0] ** 2 * x[1], x[3] * c[4], c[3] * x[5] + c[0]]


def straight_through(x, c):
    return [(x[1] - c[1] + c[1].round()) * x[0], *torch.zeros_like(x[:3])]


# Of the input, and of a constant that equals it.
STATED = {each.__name__: each for each in (no_diff_expressions, no_diff_declarations, straight_through)}


@pytest.fixture(scope="module")
def language():
    return kbuild.load(harness.KERNELS / "language.slang")


@pytest.fixture(scope="module")
def loops():
    return kbuild.load(harness.KERNELS / "loops.slang")


@pytest.mark.parametrize("name", harness.cases_in("language.slang"))
def test_the_language(language, name, device):
    x, expected = harness.point(device), None
    if name in STATED:
        expected = torch.autograd.functional.jacobian(lambda at: torch.stack(STATED[name](at, x)), x)
    harness.check_both_modes(getattr(language, name), x, expected=expected)


@pytest.mark.parametrize("name", harness.cases_in("loops.slang"))
def test_loops_and_memory(loops, name, device):
    harness.check_both_modes(getattr(loops, name), harness.point(device), 4 if name.startswith("threads") else 1)


def test_unrolling_changes_no_gradient(loops, device):
    x = harness.point(device)
    torch.testing.assert_close(
        *(harness.by_backward(each, x) for each in (loops.perceptron, loops.unrolled_perceptron))
    )


def test_a_maximum_shares_its_gradient_among_ties_when_an_unsigned_counter_falls(loops, device):
    gradient = harness.by_backward(loops.peak_from_the_end, torch.ones(200, dtype=torch.float64, device=device))[0]
    torch.testing.assert_close(gradient, torch.full_like(gradient, 1 / 200))
