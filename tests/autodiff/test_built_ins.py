"""Every differentiable built-in, in both modes, against PyTorch's autograd in float64."""

import math
import re

import pytest
import torch
from autodiff.harness import launch

from kbuild.compiler.ir import ops

POINTS = torch.rand(5, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(4)) * 1.8 - 0.9
WIDTH = 4  # of the widest result


def refract(i, n, eta):
    k = 1 - eta**2 * (1 - n.dot(i) ** 2)
    return eta * i - (eta * n.dot(i) + k.sqrt()) * n


def smoothstep(low, high, x):
    t = ((x - low) / (high - low)).clamp(0, 1)
    return t * t * (3 - 2 * t)


SAME_NAME = "abs acos asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor log1p sin sinh tan tanh trunc round"
OF_POSITIVES = "log log2 log10 sqrt rsqrt"

# `a`, `b` and `c` are scalars in (-0.9, 0.9); `u`, `v` and `w` have 3 components; `m` is 3x3, and `q` 4x4.
TABLE = {
    **{f"{name}(a)": f"torch.{name}(a)" for name in SAME_NAME.split()},
    **{f"{name}(a + 1)": f"torch.{name}(a + 1)" for name in OF_POSITIVES.split()},
    "acosh(a + 2)": "torch.acosh(a + 2)",
    "-a * b + a / c - b": "-a * b + a / c - b",
    "a % b + fmod(c, a)": "a.fmod(b) + c.fmod(a)",
    "pow(a + 1, b) + pow(c, 3.0)": "(a + 1) ** b + c**3",
    "powr(a + 1, b) + exp10(c)": "(a + 1) ** b + 10**c",
    "atan2(a, b)": "torch.atan2(a, b)",
    "min(a, b) + 2 * max(b, c)": "a.minimum(b) + 2 * b.maximum(c)",
    "fmin(a, b) + 2 * fmax(b, c) + fabs(a)": "a.minimum(b) + 2 * b.maximum(c) + a.abs()",
    "min3(a, b, c) + 2 * max3(a, b, c) + 3 * median3(a, b, c)": "u.min() + 2 * u.max() + 3 * u.median()",
    "fmin3(a, b, c) + 2 * fmax3(a, b, c) + 3 * fmedian3(a, b, c)": "u.min() + 2 * u.max() + 3 * u.median()",
    "clamp(a, b, c)": "a.maximum(b).minimum(c)",
    "saturate(2 * u)": "(2 * u).clamp(0, 1)",
    "fdim(a, b)": "(a - b).relu()",
    "copysign(a, b)": "torch.copysign(a, b)",
    "fma(a, b, c) + mad(b, c, a)": "a * b + c + b * c + a",
    "rint(3 * a) + step(a, b) + sign(c)": "(3 * a).round() + (b >= a) + c.sign()",
    "frac(3 * a) + fract(b)": "3 * a - (3 * a).floor() + b - b.floor()",
    "rcp(a) + divide(b, c)": "1 / a + b / c",
    "lerp(u, v, w)": "u.lerp(v, w)",
    "smoothstep(a - 1, b + 1, c)": "smoothstep(a - 1, b + 1, c)",
    "degrees(a) + radians(b)": "a.rad2deg() + b.deg2rad()",
    "sinpi(a) + cospi(b) + tanpi(c / 4)": "(math.pi * a).sin() + (math.pi * b).cos() + (math.pi * c / 4).tan()",
    "ldexp(a, b)": "a * 2**b",
    "select(u > v, u, w)": "torch.where(u > v, u, w)",
    "(sincos(a, b, c), b + 2 * c)": "a.sin() + 2 * a.cos()",
    "(c = modf(3 * a, b), c + 2 * b)": "3 * a + (3 * a).trunc()",
    "frexp(a, exponent)": "a * 2.0 ** -torch.frexp(a.detach())[1].double()",
    "dot(u, v) + mul(v, w)": "u.dot(v) + v.dot(w)",
    "cross(u, v)": "torch.linalg.cross(u, v)",
    "length(u) + distance(v, w)": "u.norm() + (v - w).norm()",
    "normalize(u)": "u / u.norm()",
    "reflect(u, v)": "u - 2 * u.dot(v) * v",
    "refract(u, v, a)": "refract(u, v, a)",
    "faceforward(u, v, w)": "-u * w.dot(v).sign()",
    "dst(q[0], q[1])": "torch.stack([a * 0 + 1, q[0, 1] * q[1, 1], q[0, 2], q[1, 3]])",
    "mul(m, v) + 2 * mul(w, m)": "m @ v + 2 * w @ m",
    "mul(m, transpose(m))[1] + mul(a, m)[2] + (m * m)[0]": "(m @ m.T)[1] + a * m[2] + m[0] ** 2",
    "determinant(m)": "m.det()",
    "determinant(q)": "q.det()",
    "determinant(double2x2(a, b, c, v.x))": "a * v[0] - b * c",
}

# Where there is no derivative, or PyTorch's formula fails: the expression, `a`, `b` and `c`, and the gradient.
KINKS = [
    ("b / (1 + exp(-a))", (-1000, 2, 0), (0, 0, 0)),  # the exponential overflows
    ("b / (1 + 2 * exp(-a))", (-1000, 2, 0), (0, 0, 0)),
    ("min(a, b)", (1, 1, 0), (0.5, 0.5, 0)),
    ("max(a, b)", (1, 1, 0), (0.5, 0.5, 0)),
    ("max(a, a)", (1, 0, 0), (1, 0, 0)),
    ("clamp(a, b, c)", (1, 1, 2), (1, 0, 0)),
    ("clamp(a, b, c)", (2, 1, 2), (1, 0, 0)),
    ("saturate(a) + saturate(b)", (0, 1, 0), (1, 1, 0)),
    ("abs(a)", (0, 0, 0), (0, 0, 0)),
    ("sqrt(a)", (0, 0, 0), (0, 0, 0)),
    ("length(u)", (0, 0, 0), (0, 0, 0)),
    ("normalize(u).y", (0, 0, 0), (0, 1, 0)),
    ("pow(a, b)", (0, 2, 0), (0, 0, 0)),
    ("pow(a, b)", (0, 1, 0), (1, 0, 0)),
    ("pow(a, b)", (0, 0, 0), (0, 0, 0)),
    ("pow(a, b)", (0, 0.5, 0), (0, 0, 0)),
    ("pow(a, b)", (-2, 3, 0), (12, 0, 0)),
    ("atan2(a, b)", (0, 0, 0), (0, 0, 0)),
    ("asin(a) + acos(b) + acosh(c)", (1, -1, 1), (0, 0, 0)),
    ("select(b > 0, a * INFINITY, a)", (1, -1, 0), (1, 0, 0)),
]
EXPRESSIONS = list(dict.fromkeys([*TABLE, *(expression for expression, _, _ in KINKS)]))

SOURCE = """
typealias View = TensorView<double>;
[Differentiable] double4 widened(double r) { return double4(r, 0, 0, 0); }
[Differentiable] double4 widened(double3 r) { return double4(r, 0); }
[Differentiable] double4 widened(double4 r) { return r; }

[Differentiable] double4 evaluate(int which, double4x4 q)
{
    double a = q[0][0], b = q[0][1], c = q[0][2];
    double3 u = q[0].xyz, v = q[1].xyz, w = q[2].xyz;
    double3x3 m = double3x3(u, v, w);
    int exponent;
    double4 result;
    CASES
    return result;
}

// Each thread gives one column of the Jacobian by forward mode, and the first four a row by reverse mode.
[AutoPyBindCUDA] [CUDAKernel]
void jacobian(int which, View x, View value, View forward, View backward)
{
    uint t = cudaThreadIdx().x;
    double4x4 q, axis = double4x4(0);
    for (int k = 0; k < 16; k++) q[k / 4][k % 4] = x[k];
    axis[t / 4][t % 4] = 1;
    let pushed = fwd_diff(evaluate)(which, diffPair(q, axis));
    for (int k = 0; k < 4; k++) forward[k, t] = pushed.d[k];
    if (t >= 4) return;
    value[t] = pushed.p[t];
    var pulled = diffPair(q);
    bwd_diff(evaluate)(which, pulled, axis[0]);
    for (int k = 0; k < 16; k++) backward[t, k] = pulled.d[k / 4][k % 4];
}
"""


@pytest.fixture(scope="module")
def evaluate(load_text):
    cases = [f"if (which == {index}) result = widened({text});" for index, text in enumerate(EXPRESSIONS)]
    kernel = load_text(SOURCE.replace("CASES", "\n".join(cases))).jacobian

    def evaluate(expression, x):
        value, forward, backward = x.new_zeros(WIDTH), x.new_zeros(WIDTH, 16), x.new_zeros(WIDTH, 16)
        launch(kernel, 16, which=EXPRESSIONS.index(expression), x=x, value=value, forward=forward, backward=backward)
        return value.cpu(), forward.cpu(), backward.cpu()

    return evaluate


@pytest.mark.parametrize("expression", TABLE)
def test_against_autograd(evaluate, expression, device):
    def reference(x):
        q = x.view(4, 4)
        names = dict(zip("abcuvw", [*q[0, :3], *q[:3, :3]], strict=True), m=q[:3, :3], q=q, math=math)
        result = eval(TABLE[expression], globals(), names).reshape(-1)
        return torch.cat([result, x.new_zeros(WIDTH - len(result))])

    for x in POINTS:
        jacobian = torch.autograd.functional.jacobian(reference, x)
        expected = reference(x), jacobian, jacobian
        torch.testing.assert_close(evaluate(expression, x.to(device)), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("expression", "at", "gradient"), KINKS)
def test_at_a_kink(evaluate, expression, at, gradient, device):
    _, forward, backward = evaluate(expression, torch.tensor([*at, *[0] * 13], dtype=torch.float64, device=device))
    assert forward[0, :3].tolist() == backward[0, :3].tolist() == list(gradient)


def test_the_table_has_every_op_with_partials():
    assert {name for name, kind in ops.BUILT_INS.items() if kind.partials} <= set(re.findall(r"\w+", " ".join(TABLE)))
