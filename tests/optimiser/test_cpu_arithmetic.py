"""Vectors give the bits that scalars do, and the math functions are accurate."""

import itertools
import math

import pytest
import torch
from backends.harness import element, module_of, new_kernel
from backends.test_arithmetic import cases, edge_values, from_word, to_word, words
from optimiser.cpu_harness import VECTORS, Forms, needs_vectors

from kbuild.compiler.ir import numbers, ops
from kbuild.compiler.ir.types import BFLOAT16, BOOL, DOUBLE, FLOAT, HALF, INT, INT8, INT64, UINT, UINT16, UINT64
from kbuild.compiler.optimise.cpu.arithmetic import OWN_MATH

TYPES = [BOOL, INT8, UINT16, INT, UINT, INT64, UINT64, HALF, BFLOAT16, FLOAT, DOUBLE]
FUNCTIONS = sorted([*OWN_MATH, ops.RSQRT], key=str)
MOST_ULPS = {"tan": 3.5, "atan": 2.5, "atan2": 2.5, "asin": 2.5, "sinh": 2.5, "expm1": 2.5}  # and 2 for the rest


def own_cases(type):
    return [case for case in cases(type) if case[0] not in OWN_MATH or type is FLOAT or case[0] is ops.EXP]


def arithmetic_kernel(type):
    builder, x, y = new_kernel(f"arithmetic {type}", x=INT64, y=INT64)
    place = builder.value(ops.THREAD_INDEX, attribute=0)
    a, b = (from_word(builder, builder.load(element(builder, x, row, place)), type) for row in (0, 1))
    for row, (kind, arity, extra) in enumerate(own_cases(type)):
        second = builder.cast(b, UINT) if kind in (ops.SHL, ops.SHR) else b
        result = builder.value(kind, *[a, extra or second, a][:arity], attribute=extra if kind is ops.CAST else None)
        builder.store(element(builder, y, row, place), to_word(builder, result))
    return builder


def math_kernel():
    builder, x, y = new_kernel("math", x=FLOAT, y=FLOAT)
    block, thread = (builder.value(kind, attribute=0) for kind in (ops.BLOCK_INDEX, ops.THREAD_INDEX))
    operands = [builder.load(element(builder, x, row, block, thread)) for row in (0, 1)]
    for row, kind in enumerate(FUNCTIONS):
        builder.store(element(builder, y, row, block, thread), builder.value(kind, *operands[: kind.rule.arity]))
    return builder


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    return Forms(module_of(*map(arithmetic_kernel, TYPES), math_kernel()), tmp_path_factory.mktemp("arithmetic"))


@needs_vectors
@pytest.mark.parametrize("form", VECTORS)
@pytest.mark.parametrize("type", TYPES, ids=str)
def test_vectors_give_the_scalars_bits(forms, form, type):
    pairs = list(itertools.product(edge_values(type), repeat=2))
    x = words(pairs, type).T.contiguous()
    results = {each: torch.zeros(len(own_cases(type)), len(pairs), dtype=torch.int64) for each in (form, "scalar")}
    for each, y in results.items():
        assert forms.launch(each, f"arithmetic {type}", [x, y], (len(pairs), 1, 1))
    wrong = []
    for row, column in (results[form] != results["scalar"]).nonzero().tolist():
        kind, _, extra = own_cases(type)[row]
        result = extra if kind is ops.CAST else getattr(kind.rule, "result", None) or type
        found, wanted = (numbers.from_bits(int(y[row, column]) % 2**result.bits, result) for y in results.values())
        if repr(found) != repr(wanted):  # so all NaNs are alike
            wrong.append(f"{kind} {extra or ''} {pairs[column]}: {found}, not {wanted}")
    assert wrong[:20] == []


def arguments():
    """Floats from all over the range, then those of moderate size, then every pair of special ones."""
    torch.manual_seed(0)
    anywhere = torch.randint(-(2**31), 2**31, (2, 1 << 16)).int().view(torch.float32)
    moderate = [(torch.rand(2, 1 << 15) * 2 - 1) * reach for reach in (1, 4, 30, 110, 70000)]
    near_one = torch.stack([1 + torch.randn(1 << 14) / 1000, torch.randn(1 << 14) * 30000])
    whole_powers = torch.stack([torch.randn(1 << 14) * 3, torch.randint(-40, 40, (1 << 14,)).float()])
    special = torch.tensor(
        [0, 1e-45, 0.5, 1, 2, 3, math.pi, 88.7, 89.3, 103.9, 128, 149, 2**24 - 1, 3e38, math.inf, math.nan]
    )
    pairs = torch.cartesian_prod(*[torch.cat([special, -special])] * 2).T
    return torch.cat([anywhere, *moderate, near_one, whole_powers, pairs], 1).view(2, -1, 256)


def evaluate(forms, form):
    x = arguments()
    y = torch.zeros(len(FUNCTIONS), *x.shape[1:])
    assert forms.launch(form, "math", [x, y], (256, 1, 1), (x.shape[1], 1, 1))
    return x, dict(zip(FUNCTIONS, y, strict=True))


def check_accuracy(kind, x, found, most_ulps):
    exact = getattr(torch, kind.name)(*x[: kind.rule.arity].double())
    rounded = exact.float()
    ulp = torch.ldexp(torch.ones_like(exact), torch.frexp(exact).exponent - 24).clamp(min=2**-149)
    errors = (found.double().clamp(-(2.0**128), 2.0**128) - exact.clamp(-(2.0**128), 2.0**128)).abs() / ulp
    errors = torch.where((found == rounded) | (found.isnan() & rounded.isnan()), 0, errors).nan_to_num(math.inf)
    errors[(exact == 0) & (found.signbit() != exact.signbit())] = math.inf
    excess = (errors / most_ulps).flatten()
    assert excess.max() <= 1, (kind, x.flatten(1)[:, excess.argmax()], errors.flatten()[excess.argmax()])


def test_math_functions_are_accurate_and_the_same_in_every_form(forms):
    x, scalar = evaluate(forms, "scalar")
    for kind, found in scalar.items():
        check_accuracy(kind, x, found, MOST_ULPS.get(kind.name, 2))
    for form in VECTORS:
        for kind, found in evaluate(forms, form)[1].items():
            same = (found.view(torch.int32) == scalar[kind].view(torch.int32)) | (found.isnan() & scalar[kind].isnan())
            assert same.all(), (form, kind, x[:, ~same][:, :4])


@needs_vectors
def test_fast_math_functions_are_accurate(tmp_path):
    forms = Forms(module_of(math_kernel()), tmp_path, "-DKB_FAST_MATH")
    for form in VECTORS:
        x, results = evaluate(forms, form)
        # As on a GPU, a power's error grows with its logarithm, and rsqrt may take a denormal for zero.
        growth = (x[1] * x[0].abs().log2()).abs().nan_to_num(0, 0).clamp(max=150)
        normal = (x[0].abs() >= 2**-126) | (x[0] == 0) | x[0].isnan()
        check_accuracy(ops.POW, x, results.pop(ops.POW), 2 + 2.5 * growth)
        check_accuracy(ops.RSQRT, x[:, normal], results.pop(ops.RSQRT)[normal], 4)
        for kind, found in results.items():
            check_accuracy(kind, x, found, MOST_ULPS.get(kind.name, 2))
