"""Variants work out indices in 32 bits, which must not change what a kernel computes in 64."""

import itertools

import pytest
import torch

EXPRESSIONS = [
    "(j + s) % n",
    "(j * s + 3) / n",
    "((j * 73856093 ^ s) - j) % n",
    "T(j < s)",
    "T(float(x[j]) == INFINITY)",
    "T(j + s >= 8)",
    "(j + s) / 8",
]
SHIFTS = [0, 8, -8, 2**31 - 4, 2**32 - 8, 2**32, 2**32 + 1, 2**40 + 16, -(2**32), 2**62]
FORMS = {
    "threads": "[CUDAKernel] void {name}(int64_t given, TensorView<int64_t> x, TensorView<int64_t> y) {{ {sizes} "
    "uint j = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; if (j < x.size(0)) {store} }}",
    "row": "void {name}(uniform int64_t given, TensorView<int64_t> x, TensorView<int64_t> y) {{ {sizes} "
    "for (uint j = 0; j < x.size(0); j++) {store} }}",
}


@pytest.mark.parametrize("type", ["int64_t", "uint64_t"])
def test_sums_quotients_and_comparisons_past_32_bits(type, gpu, cpu):
    source = entry_points = ""
    names = []
    for (form, text), (at, expression) in itertools.product(FORMS.items(), enumerate(EXPRESSIONS)):
        names.append(name := f"{form}{at}")
        sizes, store = f"typedef {type} T; T s = T(given), n = x.size(0);", f"y[j] = x[j] + int64_t({expression});"
        source += text.format(name=name, sizes=sizes, store=store) + "\n"
        launch = ', threads = "x.shape[0]"' * (form == "threads")
        entry_points += f'{name} = {{ outputs = {{ y = "x.shape" }}{launch} }}\n'
    fast, plain = gpu.build(source, entry_points), cpu.build(source, entry_points, optimise=False)
    for name, shift, length in itertools.product(names, SHIFTS, (48, 1000)):
        x = torch.arange(length)
        found = getattr(fast, name)(shift, x.to(gpu.device)).cpu()
        assert found.equal(getattr(plain, name)(shift, x)), (name, shift, length)
