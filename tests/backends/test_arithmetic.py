"""Every scalar op and atomic, on edge values, against what the IR says that it means."""

import itertools
import math

import pytest
import torch
from backends.harness import DEVICES, Compiled, code_for, element, module_of, new_kernel, nvcc
from philox import philox

from kbuild.compiler.ir import numbers, ops, rules, types
from kbuild.compiler.ir.nodes import OpKind, SharedVariable, constant
from kbuild.compiler.ir.types import BFLOAT16, BOOL, DOUBLE, FLOAT, HALF, INT64, SCALARS, UINT

KINDS = [kind for kind in vars(ops).values() if isinstance(kind, OpKind) and isinstance(kind.rule, rules.Uniform)]
KINDS = [kind for kind in KINDS if kind.spelling or kind.libm]  # the rest are gone before code is emitted
ROUNDED_EXACTLY = [ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT, ops.COPYSIGN, ops.SQRT]
TOLERANCES = {HALF: 2e-3, BFLOAT16: 2e-2, FLOAT: 2e-6, DOUBLE: 1e-14}
BITS = {scalar.bits: scalar for scalar in SCALARS if scalar.kind == "uint"}
NUMERIC = [scalar for scalar in SCALARS if scalar is not BOOL]


def edge_values(type):
    if type.is_float:
        # Among them, ties for half and bfloat16, and a double that only looks like a tie once it is a float.
        ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 2**-11 + 2**-40, 65519, 65520, 2**-25, 3 * 2**-25, 1e-40]
        values = [0.0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3, 300.7, 2**31, -(2**31) - 256, 2**32, 2**63, -1e30, 1e300, *ties]
        values += [math.inf, -math.inf, math.nan]
    else:
        limits = numbers.integer_range(type)
        values = [
            0,
            1,
            -1,
            2,
            7,
            -7,
            8,
            16,
            31,
            32,
            63,
            64,
            100,
            40000,
            limits.start,
            limits.start + 1,
            limits.stop - 1,
        ]
    return [each.number for each in dict.fromkeys(constant(type, value) for value in values)]


def cases(type):
    """(op kind, how many operands it takes, attribute), or a constant in place of the second operand."""
    found = [(kind, kind.rule.arity, None) for kind in KINDS if type in kind.rule.domain]
    found += [(ops.CAST, 1, target) for target in SCALARS if target is not type]
    if type.is_integer:
        found += [(kind, 2, None) for kind in (ops.SHL, ops.SHR)]
        found += [(kind, 2, constant(UINT, count)) for kind in (ops.SHL, ops.SHR) for count in (7, type.bits)]
        found += [(kind, 2, constant(type, divisor)) for kind in (ops.DIV, ops.MOD) for divisor in (0, -1, 7, -7)]
    return found


def to_word(builder, value):
    return builder.cast(builder.value(ops.BITCAST, value, attribute=BITS[value.type.bits]), INT64)


def from_word(builder, word, type):
    return builder.value(ops.BITCAST, builder.cast(word, BITS[type.bits]), attribute=type)


def words(rows, type):
    return torch.tensor([[numbers.convert(numbers.to_bits(each, type), INT64) for each in row] for row in rows])


def arithmetic_kernel(type):
    builder, x, y = new_kernel(f"arithmetic {type}", x=INT64, y=INT64)
    row = builder.value(ops.BLOCK_INDEX, attribute=0)
    a, b = (from_word(builder, builder.load(element(builder, x, row, column)), type) for column in (0, 1))
    for column, (kind, arity, extra) in enumerate(cases(type)):
        second = builder.cast(b, UINT) if kind in (ops.SHL, ops.SHR) else b
        operands = [a, extra or second, a][:arity]
        result = builder.value(kind, *operands, attribute=extra if kind is ops.CAST else None)
        builder.store(element(builder, y, row, column), to_word(builder, result))
    return builder


def literal_kernel(type):
    builder, y = new_kernel(f"literals {type}", y=INT64)
    literals = [constant(type, value) for value in edge_values(type)]
    table = builder.make(types.array(type, len(literals)), literals)
    index = builder.value(ops.THREAD_INDEX, attribute=0)
    builder.store(element(builder, y, index), to_word(builder, builder.extract(table, index)))
    return builder


def combiners(type):
    return [ops.ADD, ops.MIN, ops.MAX, None, *([ops.AND, ops.OR, ops.XOR] if type.is_integer else [])]


def atomic_kernel(type):
    """Column c of `cells` takes combiner c: row 0 directly, and row 1 by way of groupshared memory."""
    builder, x, cells, old = new_kernel(f"atomics {type}", x=type, cells=type, old=type)
    thread, count = builder.value(ops.THREAD_INDEX, attribute=0), len(combiners(type))
    shared = builder.value(ops.SHARED, attribute=SharedVariable("cells", types.array(type, count)))
    with builder.when(builder.lt(thread, count)):
        builder.store(builder.member(shared, thread), builder.load(element(builder, cells, 1, thread)))
    builder.op(ops.BARRIER)
    value = builder.load(element(builder, x, thread))
    for column, kind in enumerate(combiners(type)):
        previous = builder.value(ops.ATOMIC, element(builder, cells, 0, column), value, attribute=kind)
        builder.store(element(builder, old, column, thread), previous)
        builder.op(ops.ATOMIC, builder.member(shared, column), value, attribute=kind)
    previous = builder.value(ops.COMPARE_EXCHANGE, element(builder, cells, 0, count), constant(type, 5), value)
    builder.store(element(builder, old, count, thread), previous)
    builder.op(ops.BARRIER)
    with builder.when(builder.lt(thread, count)):
        builder.store(element(builder, cells, 1, thread), builder.load(builder.member(shared, thread)))
    return builder


@pytest.fixture(scope="module")
def module():
    return module_of(*map(arithmetic_kernel, SCALARS), *map(literal_kernel, SCALARS), *map(atomic_kernel, NUMERIC))


@pytest.fixture(scope="module", params=DEVICES)
def compiled(request, module, tmp_path_factory):
    return Compiled(module, request.param, tmp_path_factory.mktemp("arithmetic"))


def expected(kind, operands, type, result):
    if kind is ops.BIT_REVERSE:
        return int(f"{operands[0]:0{type.bits}b}"[::-1], 2)
    if kind is ops.PHILOX:
        key, position, draw = operands
        return philox(key, [draw % 2**32, 0, position // 4 % 2**32, position >> 34])[position % 4]
    if kind is ops.FMA:
        return numbers.convert(operands[0] * operands[1] + operands[2], type)
    try:
        folded = ops.fold(kind, operands, type, result)
    except ZeroDivisionError:
        return numbers.convert(-1, type)
    if folded is not None:
        return folded
    name = {ops.MOD: "fmod", ops.RINT: "round"}.get(kind, kind.name)  # Python raised where IEEE has an answer
    return numbers.convert(getattr(torch, name)(*torch.tensor(operands, dtype=torch.float64)).item(), result)


def agrees(kind, type, found, wanted):
    if repr(found) == repr(wanted) or (kind in (ops.MIN, ops.MAX, ops.CLAMP) and found == wanted):
        return True
    approximate = (kind.libm or kind in (ops.POW, ops.RSQRT)) and kind not in [*ROUNDED_EXACTLY, ops.ROUND]
    smallest = numbers.from_bits(4, type)
    return approximate and math.isclose(found, wanted, rel_tol=TOLERANCES[type], abs_tol=smallest)


@pytest.mark.parametrize("type", SCALARS, ids=str)
def test_ops_match_the_ir(compiled, type):
    pairs = list(itertools.product(edge_values(type), repeat=2))
    results = torch.zeros(len(pairs), len(cases(type)), dtype=torch.int64)
    _, results = compiled.launch(f"arithmetic {type}", words(pairs, type), results, blocks=len(pairs))
    wrong = []
    for (a, b), row in zip(pairs, results.tolist(), strict=True):
        for (kind, arity, extra), word in zip(cases(type), row, strict=True):
            result = extra if kind is ops.CAST else getattr(kind.rule, "result", None) or type
            second = numbers.convert(b, UINT) if kind in (ops.SHL, ops.SHR) else b
            operands = [a, getattr(extra, "number", second), a][:arity]
            found, wanted = numbers.from_bits(word % 2**result.bits, result), expected(kind, operands, type, result)
            # Python rounds the product of a fused multiply-add, and so may cancel or overflow where it does not.
            unfused = kind is ops.FMA and type is DOUBLE and not 1e-3 < abs(b + 1) < 1e3
            if not agrees(kind, type, found, wanted) and not unfused:
                wrong.append(f"{kind} {extra or ''} {operands}: {found}, not {wanted}")
    assert list(dict.fromkeys(wrong))[:20] == []


@pytest.mark.parametrize("type", SCALARS, ids=str)
def test_literals_are_exact(compiled, type):
    values = edge_values(type)
    (found,) = compiled.launch(
        f"literals {type}", torch.zeros(len(values), dtype=torch.int64), block=(len(values), 1, 1)
    )
    assert [repr(numbers.from_bits(word % 2**type.bits, type)) for word in found.tolist()] == list(map(repr, values))


@pytest.mark.parametrize("type", NUMERIC, ids=str)
def test_atomics(compiled, type):
    dtype, kinds = getattr(torch, type.dtype), combiners(type)
    values = [(thread * 7 % 4 + 1) * (-1 if type.kind != "uint" and thread % 3 == 0 else 1) for thread in range(70)]
    cells = torch.tensor([[5] * (len(kinds) + 1)] * 2, dtype=dtype)
    old = torch.zeros(len(kinds) + 1, len(values)).to(dtype)
    _, cells, old = compiled.launch(f"atomics {type}", torch.tensor(values, dtype=dtype), cells, old, block=(70, 1, 1))
    cells, old = cells.tolist(), old.tolist()
    for column, kind in enumerate(kinds):
        if kind is None:
            assert sorted([*old[column], cells[0][column]]) == sorted([5, *values])
            assert cells[1][column] in values
            continue
        if kind is ops.ADD and type.is_float and type.bits == 8:
            continue  # Its sums round, so they depend on the order.
        total = 5
        for value in values:
            total = numbers.convert(kind.fold(total, value), type)
        assert (cells[0][column], cells[1][column]) == (total, total), kind
        assert 5 in old[column]
    winner = old[-1].index(5)
    assert old[-1].count(5) == 1
    assert cells[0][-1] == values[winner]


@pytest.mark.parametrize(("arch", "flags"), [("sm_75", []), ("sm_90", ["--use_fast_math", "-DKB_FAST_MATH"])])
def test_cuda_text_compiles(module, tmp_path, arch, flags):
    assert nvcc(code_for("cuda", module).text, tmp_path, *flags, arch=arch)


def test_pow_of_a_negative_base_under_fast_math(load_text, device):
    source = """[AutoPyBindCUDA][CUDAKernel]
    void power(TensorView<float> x) { uint i = cudaThreadIdx().x; x[i, 0] = pow(x[i, 0], x[i, 1]); }"""
    pairs = torch.cartesian_prod(torch.tensor([-2.5, -1, 0, 1, 3]), torch.tensor([-3, 0, 0.5, 2, 7]))
    x = pairs.to(device, copy=True)
    load_text(source, fast_math=True).power(x=x).launchRaw(blockSize=(len(x), 1, 1), gridSize=(1, 1, 1))
    torch.testing.assert_close(x[:, 0].cpu(), pairs[:, 0] ** pairs[:, 1], rtol=1e-4, atol=0, equal_nan=True)
