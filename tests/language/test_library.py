"""The standard library's functions of scalars against PyTorch and Python's integers, at every type that they take."""

import itertools
import math
import re

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*wraps as")

FLOATS = {"half": torch.float16, "BFloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
INTEGERS = {f"{sign}int{bits}_t": (not sign, bits) for bits in (8, 16, 32, 64) for sign in ("", "u")}
FLOAT_EDGES = [0.0, -0.0, 2**-14, 0.25, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 100.0, math.inf, -math.inf, math.nan]


def smoothstep(x, y, z):
    t = clamp((z - x) / (y - x), 0 * torch.ones_like(x), torch.ones_like(x))
    return t * t * (3 - 2 * t)


def clamp(x, y, z):
    return x.fmax(y).fmin(z)


def median(x, y, z):
    return x.fmin(y).fmax(x.fmax(y).fmin(z))


def times_pi(x):
    return x * torch.full_like(x, math.pi)


SAME_NAME = "abs sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
SAME_NAME += " asinh acosh atanh erf floor ceil trunc isnan isinf isfinite"
OF_FLOATS = {f"{name}(x)": getattr(torch, name) for name in SAME_NAME.split()} | {
    "fabs(x)": torch.abs,
    "rint(x)": torch.round,
    "round(x)": lambda x: (x.double().abs() + 0.5).floor().copysign(x),
    "sign(x)": lambda x: (x > 0).int() - (x < 0).int(),
    "frac(x)": lambda x: x - x.floor(),
    "fract(x)": lambda x: x - x.floor(),
    "rcp(x)": torch.reciprocal,
    "saturate(x)": lambda x: x.nan_to_num(0).clamp(0, 1),
    "degrees(x)": torch.rad2deg,
    "radians(x)": torch.deg2rad,
    "sinpi(x)": lambda x: times_pi(x).sin(),
    "cospi(x)": lambda x: times_pi(x).cos(),
    "tanpi(x)": lambda x: times_pi(x).tan(),
    "exp10(x)": lambda x: 10 ** x.double(),
    "min(x, y)": torch.fmin,
    "max(x, y)": torch.fmax,
    "fmin(x, y)": torch.fmin,
    "fmax(x, y)": torch.fmax,
    "pow(x, y)": lambda x, y: x.double() ** y.double(),
    "powr(x, y)": lambda x, y: x.double().abs() ** y.double(),
    "atan2(x, y)": torch.atan2,
    "fmod(x, y)": lambda x, y: x.double().fmod(y.double()),
    "divide(x, y)": torch.div,
    "fdim(x, y)": lambda x, y: (x - y).fmax(torch.zeros_like(x)),
    "copysign(x, y)": torch.copysign,
    "nextafter(x, y)": torch.nextafter,
    "step(x, y)": lambda x, y: ~(y < x),
    "ldexp(x, y)": lambda x, y: x * y.exp2(),
    "clamp(x, y, z)": clamp,
    "lerp(x, y, z)": lambda x, y, z: x + (y - x) * z,
    "smoothstep(x, y, z)": smoothstep,
    "mad(x, y, z)": lambda x, y, z: x * y + z,
    "fma(x, y, z)": lambda x, y, z: x.double() * y.double() + z.double(),
    "min3(x, y, z)": lambda x, y, z: x.fmin(y).fmin(z),
    "max3(x, y, z)": lambda x, y, z: x.fmax(y).fmax(z),
    "median3(x, y, z)": median,
    "fmin3(x, y, z)": lambda x, y, z: x.fmin(y).fmin(z),
    "fmax3(x, y, z)": lambda x, y, z: x.fmax(y).fmax(z),
    "fmedian3(x, y, z)": median,
    "select(x < y, y, z)": lambda x, y, z: torch.where(x < y, y, z),
    "and(x > 0, y > 0)": lambda x, y: (x > 0) & (y > 0),
    "or(x > 0, y > 0)": lambda x, y: (x > 0) | (y > 0),
    "not(x > 0)": lambda x: ~(x > 0),
    "(sincos(x, first, second), first)": torch.sin,
    "(sincos(x, first, second), second)": torch.cos,
    "modf(x, first)": lambda x: torch.where(x.isinf(), 0, x.frac()),
    "(modf(x, first), first)": torch.trunc,
    "frexp(x, exponent)": lambda x: x.frexp().mantissa,
    "(frexp(x, exponent), exponent)": lambda x: torch.where(x.isfinite(), x.frexp().exponent, 0),
}
EXACT = ("nextafter", "floor", "ceil", "trunc", "r[oi]u?n[dt]", "frexp", "copysign", "abs")


def extract(x, signed):
    field = x >> 2 & 15
    return field - 16 * (signed and field >= 8)


# Each takes x, y, z, whether the type is signed, and its width; results of the type itself then wrap.
OF_INTEGERS = {
    "abs(x)": lambda x, **_: abs(x),
    "min(x, y)": lambda x, y, **_: min(x, y),
    "max(x, y)": lambda x, y, **_: max(x, y),
    "clamp(x, y, z)": lambda x, y, z, **_: min(max(x, y), z),
    "mad(x, y, z)": lambda x, y, z, **_: x * y + z,
    "min3(x, y, z)": lambda x, y, z, **_: min(x, y, z),
    "max3(x, y, z)": lambda x, y, z, **_: max(x, y, z),
    "median3(x, y, z)": lambda x, y, z, **_: sorted([x, y, z])[1],
    "sign(x)": lambda x, **_: (x > 0) - (x < 0),
    "countbits(x)": lambda x, bits, **_: (x % 2**bits).bit_count(),
    "reversebits(x)": lambda x, bits, **_: int(f"{x % 2**bits:0{bits}b}"[::-1], 2),
    "firstbithigh(x) + 1": lambda x, **_: (~x if x < 0 else x).bit_length(),
    "firstbitlow(x) + 1": lambda x, **_: (x & -x).bit_length(),
    "bitfieldExtract(x, 2, 4)": lambda x, signed, **_: extract(x, signed),
    "bitfieldExtract(x, 0, 8 * sizeof(T))": lambda x, **_: x,
    "bitfieldExtract(x, 3, 0)": lambda **_: 0,
    "bitfieldInsert(x, y, 2, 4)": lambda x, y, **_: x & ~60 | y << 2 & 60,
    "bitfieldInsert(x, y, 0, 8 * sizeof(T))": lambda y, **_: y,
}

# A shape's type, and the component that holds the input; the others hold 1.
SHAPES = {"scalar": ("{}", ""), "vector": ("vector<{}, 3>", "[2]"), "matrix": ("matrix<{}, 2, 2>", "[1][0]")}


def forms(types, all_shapes_of):
    return [(type, shape) for type in types for shape in SHAPES if shape == "scalar" or type in all_shapes_of]


FLOAT_FORMS = forms(FLOATS, ["half", "float"])
INTEGER_FORMS = forms(INTEGERS, ["int32_t", "uint8_t"])


def kernel(type, shape, carrier, calls):
    pattern, part = SHAPES[shape]
    inputs = "".join(f"V {name} = T(1); {name}{part} = T(given[{row}, i]);\n" for row, name in enumerate("xyz"))
    results = "".join(f"results[{row}, i] = {carrier}(T(({call}){part}));\n" for row, call in enumerate(calls))
    return f"""[AutoPyBindCUDA] [CUDAKernel]
    void {type}_{shape}(TensorView<{carrier}> given, TensorView<{carrier}> results)
    {{
        typealias T = {type};
        typealias V = {pattern.format("T")};
        uint i = cudaBlockIdx().x;
        V first, second;
        {pattern.format("int")} exponent;
        {inputs}{results}
    }}
    """


@pytest.fixture(scope="module")
def kernels(load_text):
    of_floats = [kernel(*form, "double", OF_FLOATS) for form in FLOAT_FORMS]
    return load_text("".join(of_floats + [kernel(*form, "int64_t", OF_INTEGERS) for form in INTEGER_FORMS]))


def run(kernel, given, rows, device):
    given = given.to(device)
    results = given.new_zeros(rows, given.shape[1])
    kernel(given=given, results=results).launchRaw(blockSize=(1, 1, 1), gridSize=(given.shape[1], 1, 1))
    return results.cpu()


@pytest.mark.parametrize(("type", "shape"), FLOAT_FORMS)
def test_functions_of_floats(kernels, type, shape, device):
    dtype = FLOATS[type]
    given = torch.tensor(list(itertools.product(FLOAT_EDGES, repeat=3)), dtype=torch.float64).T
    results = run(getattr(kernels, f"{type}_{shape}"), given, len(OF_FLOATS), device)
    wrong = {}
    for (call, reference), found in zip(OF_FLOATS.items(), results, strict=True):
        operands = [row.to(dtype) for name, row in zip("xyz", given, strict=True) if re.search(rf"\b{name}\b", call)]
        expected = reference(*operands).to(dtype).double()
        tolerance = 0 if re.search("|".join(EXACT), call) else 8 * torch.finfo(dtype).eps
        close = torch.isclose(found, expected, rtol=tolerance, atol=tolerance * (len(operands) == 3), equal_nan=True)
        close |= (found - expected).abs() < torch.finfo(dtype).tiny * bool(tolerance)
        if not close.all():
            at = int(close.int().argmin())
            wrong[call] = given[:, at].tolist(), found[at].item(), expected[at].item()
    assert not wrong


def wrap(number, signed, bits):
    return (number + signed * 2 ** (bits - 1)) % 2**bits - signed * 2 ** (bits - 1)


@pytest.mark.parametrize(("type", "shape"), INTEGER_FORMS)
def test_functions_of_integers(kernels, type, shape, device):
    signed, bits = INTEGERS[type]
    edges = [wrap(each, signed, bits) for each in (0, 1, -1, 44, -100, 2 ** (bits - 1), 2 ** (bits - 1) - 1)]
    triples = list(itertools.product(edges, repeat=3))
    given = torch.tensor([[wrap(each, True, 64) for each in triple] for triple in triples]).T
    results = run(getattr(kernels, f"{type}_{shape}"), given, len(OF_INTEGERS), device)
    for (call, reference), found in zip(OF_INTEGERS.items(), results.tolist(), strict=True):
        expected = [reference(x=x, y=y, z=z, signed=signed, bits=bits) for x, y, z in triples]
        assert found == [wrap(wrap(each, signed, bits), True, 64) for each in expected], call
