"""What cannot be a plain function's entry point is an error at its line."""

import pytest

from kbuild.compiler.binding.module import bind_module
from kbuild.compiler.files import Files
from kbuild.compiler.pipeline import compile_source
from kbuild.diagnostics import UserError
from kbuild.manifest.entry_points import from_tables
from kbuild.plan.extension import Config, Extension

ROWS = "void f(TensorView<float> x, TensorView<float> y) { y[0] = x[0]; }"
KERNEL = "[CUDAKernel] void f(TensorView<float> x, TensorView<float> y) { y[0] = x[0]; }"
LAUNCH = {"outputs": {"y": "x.shape"}, "threads": 1}


@pytest.mark.parametrize(
    ("source", "table", "message"),
    [
        ("float g(float x) { return x; }", {}, "the module has no function `f`"),
        ("T f<T>(T x) { return x; }", {}, "list its `dtypes`"),
        ("float f(float x) { return x; } float f(int x) { return x; }", {}, "two functions named `f`"),
        ("float f(float x) { return x; }", {"threads": 1}, "a plain function only with no launch"),
        ("float f(float x) { return x; }", {"block": 32}, "kbuild chooses its blocks"),
        ("float f(float x) { return x; }", {"require": "x > 0"}, "mark the parameter `uniform`"),
        ("float f(float x) { return x; }", {"outputs": {"x": []}}, "mark it `out`"),
        ("void f(out float y) { y = 1; }", {"outputs": {"y": []}}, "an output already"),
        (KERNEL, {}, "is a kernel, so its entry point needs `threads`"),
        ("uint f() { return cudaThreadIdx().x; }", {}, "asking about the launch is not possible in a plain function"),
        ("float f(float x) { return WaveActiveSum(x); }", {}, "cooperating with other threads is not possible"),
        ("float f(TensorView<float> x) { return x.data_ptr()[1]; }", {}, "through a pointer"),
        ("float f(TensorView<float> x) { return x[0, 0, 0, 0, 0, 0]; }", {}, "limit is 5"),
        ("float f(float* x) { return *x; }", {}, "no tensor can stand for"),
        ("void f(out TensorView<float> y) {}", {}, "give its shape in `outputs`"),
        ("void f(uniform inout float x) {}", {}, "both `uniform` and `inout`"),
        ("void f(uniform TensorView<float> y, float x) { y[0] = y[0] / 2 + x; }", {}, "they would race"),
        ("float f(float2 x = { 1, 2 }) { return x.y; }", {}, "only a tensor can stand for it"),
        ("T f<T>(T x[]) { return x[0]; }", {"dtypes": ["float32"]}, "`x` has no length"),
        ("T f<T, let N : int>(T x[N]) { return x[0]; }", {"dtypes": ["float32"]}, "nothing gives `N` of `f` a value"),
        ("void f(Random a, Random b) {}", {}, "a second `Random`"),
        ("float f() { Random rng; return rng.nextFloat(); }", {}, "`rng` has no seed"),
        ("[CUDAKernel] void f(Random rng) {}", {"threads": 1}, "only a plain function's own parameter"),
        (ROWS, {"outputs": {"y": [2, 3]}}, "given rank 2 at each position"),
        ("float f(Optional<Optional<float>> x) { return 0; }", {}, "None could mean either"),
        (
            KERNEL + "[CUDAKernel] void b(TensorView<float> grad_z) {}",
            LAUNCH | {"backward": "b"},
            "nothing gives a value",
        ),
        (
            KERNEL + "[CUDAKernel] void b(TensorView<float> grad_x) {}",
            LAUNCH | {"backward": "b"},
            "gradient of an output",
        ),
        (KERNEL, LAUNCH | {"backward": "a b:c"}, "not the name of a Python function"),
        (KERNEL, LAUNCH | {"dtypes": [[]]}, "a dtype for each generic argument"),
    ],
)
def test_error(tmp_path, source, table, message):
    path = tmp_path / "f.slang"
    path.write_text(source)
    with pytest.raises(UserError, match=message) as raised:
        entry_points = from_tables({"f": table})
        options = Extension("m", "m", (path,), entry_points=entry_points).options(Config(backends=("cpu",)))
        bind_module("m", [compile_source(path, options, Files(tmp_path), "kb").interface], entry_points, ())
    assert raised.value.diagnostics[0].span
