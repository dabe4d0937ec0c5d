"""What a build makes of an update of a tensor's element, and what it says of one that cannot be atomic."""

import pytest

from kbuild.compiler import pipeline
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.diagnostics import UserError

HELPERS = """
[Differentiable] void bump(inout float total, float term) { total += term; }
[Differentiable] float bumped(inout float total, float term) { total += term; return total; }
void bumpOne(inout float3 total, int at) { total[at] += 1; }
void mean(inout float average, inout float count, float term) { count += 1; average += (term - average) / count; }
"""
KERNEL = """
[AutoPyBindCUDA] [CUDAKernel] {attribute}
void run(TensorView<int> bins, {view}<float> x, {view}<float> y, {view}<float> z, {view}<float3> w)
{{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    int k = bins[i];
    {body}
}}
"""


@pytest.fixture
def compiled(tmp_path):
    def compile(source, **options):
        (tmp_path / "k.slang").write_text(HELPERS + source)
        return pipeline.compile_source(tmp_path / "k.slang", Options(**options), Files(), "kb")

    return compile


def kernel(body, is_differentiable=False):
    attribute, view = ("[Differentiable]", "DiffTensorView") if is_differentiable else ("", "TensorView")
    return KERNEL.format(attribute=attribute, view=view, body=body)


def is_atomic(unit):
    return "common/atomic.h" in unit.cuda


@pytest.mark.parametrize("body", ["bump(y[i], x[k]);", "y[i] *= x[k];", "w[i][k] += 1;", "y[k] = x[i];"])
def test_what_is_no_scatter_stays_plain(compiled, body):
    unit = compiled(kernel(body))
    assert not is_atomic(unit) and not unit.warnings


def test_one_call_is_a_scatter_and_another_is_not(compiled):
    both, one = (compiled(kernel(f"bump(y[k], x[i]); bump(z[{at}], x[i]);"), optimise=False) for at in "ki")
    assert (both.cuda.count("kb::atomic<"), one.cuda.count("kb::atomic<")) == (2, 1)


@pytest.mark.parametrize("at", "ki")
def test_a_kernel_that_is_too_large_for_the_optimiser(compiled, at):
    helper = f"float mix(float v) {{ {'v = sin(v) * v + 1; ' * 100} return v; }}"
    unit = compiled(helper + kernel(f"float v = x[i]; {'v = mix(v); ' * 30} y[{at}] += v;"))
    assert is_atomic(unit) == (at == "k")


@pytest.mark.parametrize(
    "body",
    [
        "float old = y[k]; y[k] = old + x[i];",
        "w[k] = normalize(w[k]);",
        "mean(y[k], z[k], x[i]);",
        "bumpOne(w[k], bins[i + 1]);",
        "if (x[i] > y[k]) { y[k] = x[i]; z[k] = i; }",
        "if (x[i] > 0 && x[i] > y[bins[i + 1]]) y[bins[i + 1]] = x[i];",
    ],
)
def test_what_no_atomic_can_do_gets_a_warning(compiled, body):
    unit = compiled(kernel(body))
    assert not is_atomic(unit) and "lose each other's updates" in unit.warnings[0].message


def test_a_test_that_cannot_join_its_update_gets_a_warning(compiled):
    unit = compiled(kernel("if (y[k] < 3) { y[k] += 1; z[i] = 1; }"))
    (warning,) = unit.warnings
    assert is_atomic(unit) and "may change after its test" in warning.message
    assert not compiled(kernel("if (y[k] < 3) y[k] += 1;")).warnings


def test_a_ragged_row_may_be_scaled_in_place(compiled):
    unit = compiled(kernel("for (int j = k; j < bins[i + 1]; j++) y[j] *= x[i];", is_differentiable=True))
    assert "lose each other's updates" in unit.warnings[0].message


def test_a_retried_update_hides_no_other(compiled):
    (warning,) = compiled(kernel("y[k] *= x[i]; float old = z[k]; z[k] = old + x[i];")).warnings
    assert "`z`" in warning.message


@pytest.mark.parametrize(
    "body", ["y[k] *= x[i];", "y[k] = max(y[k], x[i]);", "z[i] = bumped(y[k], x[i]);", "if (k > 0) y[0] *= x[i];"]
)
def test_a_derivative_that_needs_distinct_subscripts_is_refused(compiled, body):
    with pytest.raises(UserError, match="no derivative where threads choose the same element of `y`"):
        compiled(kernel(body, is_differentiable=True))


@pytest.mark.parametrize(
    "function",
    [
        "float f(int k, uniform TensorView<float> y) { y[k] += 1; return y[0]; }",
        "void f(float x, uniform TensorView<float> y) { y[0] = y[0] / 2 + x; }",
        "[Differentiable] void f(int k, float x, uniform DiffTensorView y) { y[k] = max(y[k], x); }",
    ],
)
def test_a_plain_function_is_refused_where_atomics_are_not_enough(compiled, function):
    with pytest.raises(UserError, match="would race"):
        compiled(function, entry_kernels=("f",), plain_functions=("f",))
