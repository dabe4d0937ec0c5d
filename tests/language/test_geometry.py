"""The standard library's functions of vectors and matrices against PyTorch."""

import pytest
import torch
import torch.nn.functional as F

TYPES = {"half": 2e-2, "BFloat16": 1e-1, "float": 1e-5, "double": 1e-12, "int": 0}


def refract(i, n, eta):
    k = 1 - eta * eta * (1 - (n @ i) ** 2)
    return eta * i - (eta * (n @ i) + k.sqrt()) * n if k >= 0 else 0 * i


# `a` and `b` are 4 by 4; `u` and `v` are the first three of their first rows.
OF_NUMBERS = {
    "dot(u, v)": lambda u, v, **_: u @ v,
    "dot(a[1], b[1])": lambda a, b, **_: a[1] @ b[1],
    "dot(u.x, v.x)": lambda u, v, **_: u[0] * v[0],
    "cross(u, v)": lambda u, v, **_: torch.linalg.cross(u, v),
    "mul(u, v)": lambda u, v, **_: u @ v,
    "mul(u.x, v)": lambda u, v, **_: u[0] * v,
    "mul(a, u.y)": lambda a, u, **_: a * u[1],
    "mul(a, b)": lambda a, b, **_: a @ b,
    "mul((matrix<T, 2, 3>)a, v)": lambda a, v, **_: a[:2, :3] @ v,
    "mul(u, (matrix<T, 3, 2>)b)": lambda u, b, **_: u @ b[:3, :2],
    "mul((matrix<T, 2, 3>)a, (matrix<T, 3, 4>)b)": lambda a, b, **_: a[:2, :3] @ b[:3],
    "transpose((matrix<T, 2, 3>)a)": lambda a, **_: a[:2, :3].T,
    **{f"determinant((matrix<T, {n}, {n}>)a)": lambda a, n=n, **_: a[:n, :n].det() for n in (1, 2, 3, 4)},
    "any(u)": lambda u, **_: u.any(),
    "all(a)": lambda a, **_: a.all(),
}
OF_FLOATS = OF_NUMBERS | {
    "length(u)": lambda u, **_: u.norm(),
    "length(u.y)": lambda u, **_: u[1].abs(),
    "distance(u, v)": lambda u, v, **_: (u - v).norm(),
    "normalize(u)": lambda u, **_: F.normalize(u, dim=0),
    "reflect(u, v)": lambda u, v, **_: u - 2 * (u @ v) * v,
    "refract(u, v, T(0.5))": lambda u, v, **_: refract(u, v, 0.5),
    "refract(u / 16, v, T(2))": lambda u, v, **_: refract(u / 16, v, 2),
    "faceforward(u, v, u)": lambda u, v, **_: u if u @ v < 0 else -u,
    "dst(a[1], b[1])": lambda a, b, **_: torch.tensor([1, a[1, 1] * b[1, 1], a[1, 2], b[1, 3]]),
}
PRELUDE = """
void put<T : __BuiltinType>(double* row, T value) { row[0] = double(value); }
void put<T : __BuiltinType, let N : int>(double* row, vector<T, N> v) { for (int i = 0; i < N; i++) row[i] = v[i]; }
void put<T : __BuiltinType, let R : int, let C : int>(double* row, matrix<T, R, C> m)
{
    for (int i = 0; i < R; i++) put(row + C * i, m[i]);
}
"""


def table(type):
    return OF_NUMBERS if type == "int" else OF_FLOATS


def kernel(type):
    results = "".join(f"put(&results[{row}, 0], {call});\n" for row, call in enumerate(table(type)))
    return f"""[AutoPyBindCUDA] [CUDAKernel] void of_{type}(TensorView<double4> given, TensorView<double> results)
    {{
        typealias T = {type};
        matrix<T, 4, 4> a, b;
        for (int i = 0; i < 4; i++) {{ a[i] = given[0, i]; b[i] = given[1, i]; }}
        let u = a[0].xyz, v = b[0].xyz;
        {results}
    }}
    """


@pytest.fixture(scope="module")
def kernels(load_text):
    return load_text(PRELUDE + "".join(map(kernel, TYPES)))


@pytest.mark.parametrize("type", TYPES)
def test_geometry(kernels, type, device):
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randint(-3, 4, (2, 4, 4), generator=generator).double() for _ in range(6)]
    for given in [*samples, torch.zeros_like(samples[0]), torch.ones_like(samples[0])]:
        results = torch.zeros(len(table(type)), 16, dtype=torch.float64, device=device)
        launch = getattr(kernels, f"of_{type}")(given=given.to(device), results=results)
        launch.launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
        a, b = given
        for (call, reference), found in zip(table(type).items(), results.cpu(), strict=True):
            expected = reference(a=a, b=b, u=a[0, :3], v=b[0, :3]).double().flatten()
            tolerance = max(TYPES[type], 1e-9)
            assert torch.allclose(found[: len(expected)], expected, rtol=tolerance, atol=tolerance), (call, given)
