"""Derivatives of random kernels whose threads work together.

KBUILD_RANDOM_KERNELS is a number of batches, or a range such as 10:50. KBUILD_RANDOM_FAMILIES chooses among the
FAMILIES of random_cooperation.py, as in `waves,shared*` or `-blocks`.
"""

import os
import re
import warnings

import pytest
import torch
from autodiff.random_cooperation import PRELUDE, Program, choose_families
from emulator.targets import Emulator
from torch.autograd import forward_ad

IS_SEARCH = "KBUILD_RANDOM_KERNELS" in os.environ
BATCHES = range(*map(int, os.environ.get("KBUILD_RANDOM_KERNELS", "1").split(":")))
FAMILIES = choose_families(os.environ.get("KBUILD_RANDOM_FAMILIES", ""))
BATCH = 20  # batch 3 starts at seed 60
STEP = 1e-6
REFUSAL = (
    "reverse mode cannot recover this value"  # of the few outputs that are read back in a way that it cannot follow
)


def programs_of(batch, count):
    return [Program(batch * BATCH + number, FAMILIES) for number in range(count)]


def like(tensors, generator):
    return [torch.randn(each.shape, generator=generator, dtype=each.dtype).to(each.device) for each in tensors]


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def differences(function, point, direction, step):
    ahead, behind = ([p + sign * step * d for p, d in zip(point, direction, strict=True)] for sign in (1, -1))
    return (flat(function(*ahead)) - flat(function(*behind))) / (2 * step)


def smooth_point(function, program, device, generator):
    """Inputs, a direction, and the slope along it. Now and then a step crosses a branch, so it may draw again."""
    for _ in range(4):
        point = [each.to(device) for each in program.inputs(generator)]
        direction = like(point, generator)
        fine, coarse = (differences(function, point, direction, step) for step in (STEP, 4 * STEP))
        if (fine - coarse).abs().max() < 1e-7 * (1 + fine.abs().max()):
            return point, direction, fine
    raise AssertionError("the kernel itself is not smooth")


def check_first_derivatives(function, program, device):
    generator = torch.Generator().manual_seed(program.seed)
    for _ in range(2):
        point, direction, slope = smooth_point(function, program, device, generator)
        expected = function(*point)

        with forward_ad.dual_level():
            duals = [forward_ad.unpack_dual(each) for each in function(*map(forward_ad.make_dual, point, direction))]
        torch.testing.assert_close(flat(each.primal for each in duals), flat(expected), rtol=1e-10, atol=1e-10)
        tangent = flat(each.tangent for each in duals)
        error = (tangent - slope).abs().max() / (1 + slope.abs().max())
        assert error < 1e-6, f"forward mode is {error:.2g} from finite differences"

        leaves, weights = [each.clone().requires_grad_() for each in point], like(expected, generator)
        outputs = function(*leaves)
        gradient = flat(torch.autograd.grad(outputs, leaves, weights))
        assert flat(leaves).equal(flat(point)), "the backward pass changed an input"
        torch.testing.assert_close(flat(outputs), flat(expected), rtol=1e-10, atol=1e-10)
        backward, scale = gradient @ flat(direction), 1 + (flat(weights) * slope).norm()
        for name, other, tolerance in [("finite differences", slope, 1e-6), ("forward mode", tangent, 1e-9)]:
            error = (backward - flat(weights) @ other).abs() / scale
            assert error < tolerance, f"reverse mode is {error:.2g} from {name}"


def check_second_derivatives(function, program, device):
    generator = torch.Generator().manual_seed(program.seed)
    point, _, _ = smooth_point(function, program, device, generator)
    weights = like(function(*point), generator)
    torch.autograd.gradgradcheck(
        function,
        [each.requires_grad_() for each in point],
        [each.requires_grad_() for each in weights],
        atol=1e-7,  # fast mode multiplies this by the sums of its two directions
        rtol=1e-5,
        nondet_tol=1e-9,
        fast_mode=True,
        check_fwd_over_rev=True,
    )


def with_tuple(operator):
    def function(*inputs):
        outputs = operator(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    return function


def failures(target, programs, check, optimise):
    """Pairs of a program and what went wrong. A module that does not build is halved, to find the culprits."""
    source = PRELUDE + "\n".join(program.text for program in programs)
    entry_points = "\n".join(program.entry_point(check is check_second_derivatives) for program in programs)
    try:
        module = target.build(source, entry_points, optimise=optimise)
    except Exception as problem:
        if len(programs) == 1:
            return [(programs[0], re.sub(r'^{"wheel".*', "It does not build.", str(problem)))]
        halves = programs[: len(programs) // 2], programs[len(programs) // 2 :]
        found = [failure for half in halves for failure in failures(target, half, check, optimise)]
        return found or [(programs[0], f"This builds, but not with the {len(programs) - 1} after it: {problem}")]
    found = []
    for program in programs:
        try:
            with target.watching(seed=program.seed):
                check(with_tuple(getattr(module, program.name)), program, target.device)
        except Exception as problem:
            if IS_SEARCH and REFUSAL in str(problem):
                warnings.warn(f"seed {program.seed} is refused", stacklevel=1)
                continue
            found.append((program, f"{type(problem).__name__}, with {optimise=}: {problem}"))
    return found


def check_batch(target, batch, check, on_cpu, elsewhere):
    """Checks the first so many programs of the batch."""
    if target.device == "cpu" and not isinstance(target, Emulator):
        found = failures(target, programs_of(batch, on_cpu), check, optimise=False)
        if batch % 10 == 9:  # the CPU's vector code takes ten times as long to build
            found += failures(target, programs_of(batch, 1), check, optimise=True)
    else:
        found = failures(target, programs_of(batch, elsewhere), check, optimise=batch % 2 == 1)
    if found:
        reports = [f"{program.describe()}{problem[:2000]}" for program, problem in found]
        seeds = ", ".join(str(program.seed) for program, _ in found)
        pytest.fail("\n\n".join([f"These seeds fail: {seeds}", *reports]), pytrace=False)


@pytest.mark.parametrize("batch", BATCHES)
def test_both_modes_agree_with_each_other_and_with_finite_differences(target, batch):
    check_batch(target, batch, check_first_derivatives, *((BATCH, 2) if IS_SEARCH else (4, 1)))


@pytest.mark.parametrize("batch", BATCHES)
def test_second_derivatives_agree_with_finite_differences(target, batch):
    if isinstance(target, Emulator) and not IS_SEARCH:
        pytest.skip("takes too long unless KBUILD_RANDOM_KERNELS asks for it")
    check_batch(target, batch, check_second_derivatives, *((5, 1) if IS_SEARCH else (1, 1)))
