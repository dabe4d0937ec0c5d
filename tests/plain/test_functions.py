"""Plain functions as entry points. One file, so that one worker builds them."""

import inspect
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from philox import philox
from project.scratch import environment
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from kbuild.testing import check

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def blend(a, b, by=0.25):
    a, b, by = (each.float() if torch.is_tensor(each) else each for each in (a, b, by))
    return a * (1 - by) + b * b * by


def polar(point, gain=None, origin=(0, 1)):
    moved = point - point.new_tensor(origin)
    squared = moved.square().sum(-1)
    radius, angle = squared.sqrt() * (1 if gain is None else gain), moved[..., 1].atan2(moved[..., 0])
    radius, angle, squared = torch.broadcast_tensors(radius, angle, squared)
    return torch.stack([radius, angle], -1), squared


def scale_rows(x, weight, by=2):
    return x * x.sum(-1, keepdim=True) * by * (1 if weight is None else weight)


def assert_agrees(function, reference, *arguments, **tolerances):
    """In its values and its gradients."""
    leaves = [each.requires_grad_() for each in arguments if torch.is_tensor(each) and each.is_floating_point()]
    found = []
    for each in (function, reference):
        outputs = each(*arguments)
        outputs = [output.float() for output in (outputs if isinstance(outputs, tuple) else [outputs])]
        loss = sum(
            (output * torch.arange(output.numel()).view(output.shape).to(output).cos()).sum() for output in outputs
        )
        found.append((outputs, torch.autograd.grad(loss, leaves)))
    assert_close(*found, **{"rtol": 1e-4, "atol": 1e-4} | tolerances)


@pytest.fixture
def randn(target):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(target.device)


# Broadcasting.


@pytest.mark.parametrize(
    "shapes",
    [
        [(), ()],
        [(1029,), (1029,)],
        [(0, 3), (3,)],
        [(5, 256), (256,)],
        [(5, 256), (5, 1)],
        [(7, 1), (1, 3)],
        [(2, 3, 4, 64), (3, 1, 1)],
        [(2, 1, 3, 1, 2, 1, 2, 3), (2, 1, 2, 1, 3, 2, 1)],
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(ops, randn, shapes):
    assert_agrees(ops.blend, blend, *(randn(*shape) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_strides_and_offsets(ops, randn, dtype):
    chance = random.Random(1)

    def laid_out(shape):
        shape = [1 if chance.random() < 0.15 else size for size in shape][chance.choice([0, 0, 0, 1]) :]
        order, step, start = (
            chance.sample(range(len(shape)), len(shape)),
            chance.choice([1, 1, 2]),
            chance.choice([0, 0, 1]),
        )
        order = order if chance.random() < 0.5 else sorted(order)
        memory = randn(math.prod(shape) * step + start).to(dtype)[start::step]
        return memory.view([shape[at] for at in order]).permute([order.index(at) for at in range(len(shape))])

    tolerances = {"rtol": 3e-2, "atol": 0.3} if dtype is torch.bfloat16 else {}
    for shape in [(64, 128), (3, 32, 64), (33, 40), (2, 3, 2, 5, 8), (2, 520)] * 4:
        assert_agrees(ops.blend, blend, laid_out(shape), laid_out(shape), laid_out(shape), **tolerances)


def test_a_scalar_takes_a_number_and_has_its_default(ops, randn):
    x = randn(700)
    for arguments in [(x, 2), (2.5, x), (x, x, 0.5), (1, 2, x)]:
        assert_agrees(ops.blend, blend, *arguments)
    assert_close(ops.blend(b=x, a=1), blend(1, x))
    assert ops.blend(x.bfloat16(), 2).dtype is torch.bfloat16
    assert str(inspect.signature(ops.polar)) == "(point, gain=None, origin=(0.0, 1.0))"


def test_an_output_has_its_inputs_memory_order(ops, randn):
    x = randn(2, 8, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    for arguments in [(x, randn(8, 1, 1)), (randn(8, 1, 1), x), (x, 1.0)]:
        y = ops.blend(*arguments)
        assert y.stride() == x.stride()
        assert torch.autograd.grad(y, x, torch.ones_like(y))[0].stride() == x.stride()
    rows = randn(3, 5, 8).transpose(0, 1)
    assert ops.scale_rows(rows, None).stride() == rows.stride()


def test_strided_and_broadcast_inputs_keep_the_fast_variant(emulator, emulated):
    x = torch.randn(64, 256)
    for other in (x, x[0], x[:, :1], torch.randn(256, 64).T, torch.randn(64 * 256 + 1)[1:].view(64, 256), 2.0):
        with emulator.watching() as ran:
            assert_close(emulated.blend(x, other), blend(x, other))
        assert [launch.variant for launch in ran] == ["tiled"]


@pytest.mark.cuda
def test_more_positions_than_32_bits_count(cuda, hardware):
    ops, device = hardware
    if device != "cuda" or torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB on a GPU")
    a, b = (torch.arange(size, device=device).remainder(16).bfloat16() for size in (70_000, 65_536))
    y = ops.blend(a[:, None], b, 0.5)
    assert y.numel() > 2**32
    for rows in (slice(0, 40), slice(32_760, 32_780), slice(-40, None)):
        assert_close(y[rows], blend(a[rows, None], b, 0.5).bfloat16())


# Trailing dimensions.


def test_vectors_out_parameters_and_optionals(ops, randn):
    for arguments in [(randn(300, 2),), (randn(4, 1, 2), randn(160)), (randn(2), 3.0, (1, 2)), (randn(2, 300).T, None)]:
        assert_agrees(ops.polar, polar, *arguments)


def test_a_struct_goes_field_by_field(ops, randn):
    def reference(linear, shift, point):
        return (linear @ point[..., None])[..., 0] + shift + 0.5

    def mapped(linear, shift, point):
        return ops.transform({"linear": linear, "shift": shift, "noise": 0.5}, point)[0]

    assert_agrees(mapped, reference, randn(2, 3), randn(200, 2), randn(3, 200, 3))
    noise = randn(5).requires_grad_()
    point, sign = ops.transform(ops.Affine(randn(2, 3), randn(2), noise), randn(3))
    assert sign.dtype is torch.int32 and sign.tolist() == point[:, 0].sign().tolist()


def test_a_view_takes_as_many_dimensions_as_it_has_subscripts(ops, randn):
    for x, weight in [
        (randn(8), None),
        (randn(3, 5, 8), randn(8)),
        (randn(3, 1, 8), randn(5, 8)),
        (randn(4, 0), randn(0)),
    ]:
        assert_agrees(ops.scale_rows, scale_rows, x, weight)


@pytest.mark.parametrize("rows", [5, 40_000])
def test_a_broadcast_table_sums_its_gradient(ops, target, randn, rows):
    """The larger one would not fit once for each position."""
    chosen = torch.randint(rows, (3, 700), dtype=torch.int32, device=target.device)
    assert_agrees(
        ops.look_up, lambda table, row, by: table[row, 0] * by + table[row, 1], randn(rows, 2), chosen, randn(700)
    )


def test_a_uniform_view_is_one_for_all_positions(ops, target, randn):
    table, chosen = randn(5), torch.randint(5, (3, 700), dtype=torch.int32, device=target.device)
    assert_agrees(
        lambda *given: ops.look_up_shared(*given)[0], lambda table, row: table[row] ** 2, table, chosen, atol=1e-3
    )
    assert ops.look_up_shared(table, chosen)[1].tolist() == chosen.flatten().bincount().tolist()
    assert ops.look_up_shared(table, chosen[:0])[1].tolist() == [0] * 5


def test_inout_updates_in_place(ops, randn):
    whole, gradient = randn(6, 400), randn(200)
    expected = whole.clone()
    expected[:, ::2] -= 0.5 * gradient
    assert ops.step(whole[:, ::2], gradient, 0.5) is None
    assert_close(whole, expected)
    assert whole._version == 1


def test_8_bit_floats_round_as_torchs_do(ops, target):
    every = torch.arange(256, dtype=torch.uint8, device=target.device)
    narrow, wide = every.view(torch.float8_e4m3fn), every.view(torch.float8_e5m2)
    _, _, back = ops.to_8_bits(0, narrow, wide)
    assert_close(back, torch.stack([narrow.float(), wide.float()], -1), rtol=0, atol=0, equal_nan=True)
    values = back.T.flatten()
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, values * 1.03, values * 0.97])
    first, second, _ = ops.to_8_bits(x, 0, 0)
    assert_close(first.float(), x.clamp(-448, 448).to(narrow.dtype).float(), rtol=0, atol=0, equal_nan=True)
    assert_close(second.float(), x.to(wide.dtype).float(), rtol=0, atol=0, equal_nan=True)


# Errors.

ONES = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda ops: ops.blend(ONES, ONES.T), RuntimeError, r"do not broadcast: \(4, 3\) of `a`, \(3, 4\) of `b`"),
        (lambda ops: ops.blend(ONES, ONES.double()), RuntimeError, "`b` must have dtype torch.float32"),
        (lambda ops: ops.blend(ONES, None), TypeError, "`b` must be a tensor or a number"),
        (
            lambda ops: ops.polar(ONES),
            RuntimeError,
            r"`point` is a float2, so its shape must end in \(2,\), but ends in \(3,\)",
        ),
        (lambda ops: ops.polar(ONES[0, 0]), RuntimeError, r"`point` has shape \(\), but its rank must be at least 1"),
        (lambda ops: ops.scale_rows(ONES, ONES.T[0]), RuntimeError, r"weight.shape = \(4,\), x.shape = \(3,\)"),
        (lambda ops: ops.scale_rows(ONES, None, ONES), TypeError, "`by` must be a number"),
        (lambda ops: ops.step(ONES[0].clone(), ONES, 1), RuntimeError, "`weight` .* must not be broadcast"),
        (lambda ops: ops.step(ONES[0].clone().expand(4, 3), ONES, 1), RuntimeError, "must not be broadcast"),
        (lambda ops: ops.step(1.0, ONES, 1), TypeError, "`weight` must be a tensor"),
        (lambda ops: ops.step(ONES.clone().requires_grad_(), ONES, 1), RuntimeError, "torch.no_grad"),
        (
            lambda ops: ops.to_8_bits(ONES.clone().requires_grad_(), 0, 0),
            RuntimeError,
            r"mark `to_8_bits` \[Differentiable\]",
        ),
        (
            lambda ops: ops.look_up(ONES[:, :2], 4, 1),
            IndexError,
            "kernels.slang:.* index 4 .* dimension 0 of `table`, whose size is 4",
        ),
        (
            lambda ops: ops.look_up(ONES[:, :2], torch.tensor([0, -1]).int(), 1),
            IndexError,
            "index -1 .* dimension 0 of `table`",
        ),
        (lambda ops: ops.blend.foreach([ONES], [ONES, ONES]), ValueError, "lists of one length"),
        (lambda ops: torch.vmap(ops.scale_rows)(torch.ones(3), weight=None), RuntimeError, "rank must be at least 1"),
        (lambda ops: ops.step(x := torch.ones(3, 2), x[0], 1), RuntimeError, "some of its memory as `gradient`"),
        (lambda ops: ops.step((x := torch.ones(9))[1:], x[:-1], 1), RuntimeError, "some of its memory"),
        (lambda ops: ops.step(x := torch.ones(3, 3), x.T, 1), RuntimeError, "some of its memory"),
        (lambda ops: ops.blend.foreach(ONES, ONES), ValueError, "at least one list"),
    ],
)
def test_a_bad_call_says_why(on_cpu, call, kind, message):
    with pytest.raises(kind, match=message):
        call(on_cpu)


def test_a_written_tensor_may_be_an_input_or_lie_between_its_rows(on_cpu):
    x = torch.ones(3, 4)
    on_cpu.step(x, x, 0.5)
    on_cpu.step(*x.chunk(2, 1), 3)
    assert x.tolist() == [[-1, -1, 0.5, 0.5]] * 3


# Lists.


def test_foreach_is_a_loop_of_calls(ops, randn):
    shapes = [(3,), (), (0,), (40, 50), (1025,), (2, 3, 4)] * 30
    weights, gradients = [randn(*shape) for shape in shapes], [randn(*shape) for shape in shapes]
    gradients[3], weights[9] = randn(50), randn(50, 40).T
    expected = [weight - 0.5 * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    assert ops.step.foreach(weights, gradients, rate=0.5) is None
    assert_close(weights, expected)
    factors = [0.5, 0.5, 1, randn(1)]
    assert_close(
        ops.blend.foreach(weights[:4], 2, factors),
        [blend(*each) for each in zip(weights, [2] * 4, factors, strict=False)],
    )
    points = [randn(5, 2), randn(2).requires_grad_()]
    assert_close(
        list(zip(*ops.polar.foreach(points, origin=[1, 2]), strict=True)),
        [polar(each, None, (1, 2)) for each in points],
    )
    assert ops.polar.foreach(points, origin=[(1, 2), (3, 4)])[1][1].requires_grad
    assert ops.blend.foreach([], 1) == []
    assert len(ops.blend.foreach((each for each in weights[:2]), 1)) == 2


def test_foreach_takes_few_launches_and_keeps_the_order_of_writes(emulator, emulated):
    weights = [torch.zeros(size) for size in range(1, 900, 3)]
    with emulator.watching() as ran:
        emulated.step.foreach([*weights, weights[-1]], [torch.ones_like(each) for each in [*weights, weights[-1]]], 1)
    assert [launch.variant for launch in ran] == ["bundled_tiled"] * len(ran) and len(ran) <= 5
    assert [each.unique().tolist() for each in weights] == [[-1]] * 299 + [[-2]]


# Random numbers.


def test_draws_are_philoxs_whatever_the_layout(ops, target):
    assert philox(0, [0] * 4) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # the authors' known answer
    x = torch.ones(3, 5, 64, device=target.device)
    torch.manual_seed(3)
    key, positions = int(ops.noisy.arguments(x)[1][0]), range(x.numel())
    expected = [philox(key, [3, 0, at // 4, 0])[at % 4] for at in positions]  # its fourth draw
    for layout in (x, x.permute(2, 0, 1).contiguous().permute(1, 2, 0), x[0, 0, 0].expand(x.shape)):
        torch.manual_seed(3)
        assert ops.noisy(layout)[2].flatten().tolist() == expected
    assert ops.noisy(x)[2].flatten().tolist() != expected


def test_a_function_that_draws_keeps_its_fast_variants(emulator, emulated):
    x = torch.ones(4096, requires_grad=True)
    with emulator.watching() as ran:
        emulated.noisy(x)[0].backward(torch.ones(4096))
    assert ran == [("noisy", "tiled"), ("noisy_backward", "tiled")]


def test_draws_are_distributed_and_the_backward_pass_sees_them(ops, target):
    x = torch.ones(20_000, device=target.device, requires_grad=True)
    uniform, normal, _ = ops.noisy(x)
    assert uniform.min() >= 0 and uniform.max() < 1
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (uniform * normal).mean()]
    assert_close(torch.stack(moments).tolist(), [0.5, 1 / 12, 0.0, 1.0, 0.0], rtol=0, atol=0.05)
    assert torch.autograd.grad(uniform.sum(), x)[0].equal(uniform)
    assert not torch.equal(*ops.noisy.foreach([x, x])[0])


# The rest of torch.


def test_each_form_passes_opcheck(hardware):
    ops, device = hardware
    channels_last = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(ops.blend, blend, torch.randn(3, 1, 1), channels_last, 0.5, devices=[device])
    check(ops.polar, polar, torch.randn(5, 2), devices=[device])
    check(ops.scale_rows, scale_rows, torch.randn(2, 3, 4).transpose(0, 1), torch.randn(4), devices=[device])
    check(
        ops.step,
        lambda weight, gradient, rate: weight.sub_(rate * gradient).grad,
        torch.randn(5),
        2,
        0.5,
        devices=[device],
    )


@pytest.fixture
def calls():
    """Counts the calls of each operator that reach its kernel."""

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        names = ()

        def __torch_dispatch__(self, op, types, arguments=(), named=None):
            self.names += (op.name().partition("::")[2],) if op.namespace.startswith("kernels") else ()
            return op(*arguments, **named or {})

    return Counting


def test_vmap_is_one_call_both_ways(hardware, calls):
    ops, device = hardware
    x, weight = torch.randn(3, 6, 4, device=device), torch.randn(4, device=device)

    def per_sample(function):
        return torch.vmap(torch.func.grad(lambda weight, x: function(x, weight).sin().sum(), (0, 1)), (None, 1))(
            weight, x
        )

    with calls() as counted:
        found = per_sample(ops.scale_rows)
    assert counted.names == ("scale_rows", "scale_rows__backward")
    assert_close(found, per_sample(scale_rows), rtol=1e-4, atol=1e-4)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(*(transform(function, (0, 1))(x[0], weight) for function in (ops.blend, blend)))
    nested = torch.vmap(torch.vmap(ops.blend, (None, 0)), (0, None))(x, weight)
    assert_close(nested, blend(x[:, None], weight[:, None, None]))


def test_vmap_chooses_the_same_or_different_draws(hardware):
    ops, device = hardware
    x = torch.ones(3, 50, device=device)
    same, different = (torch.vmap(ops.noisy, randomness=kind)(x)[0] for kind in ("same", "different"))
    assert same[0].equal(same[2]) and not different[0].equal(different[2])
    jacobian, values = torch.func.jacrev(lambda x: (ops.noisy(x)[0],) * 2, has_aux=True)(x[0])
    assert jacobian.equal(values.diag())


def test_a_float_that_changes_compiles_once_more_and_no_more(hardware):
    ops, device = hardware
    counter = CompileCounterWithBackend("aot_eager")

    def function(x, by):
        return ops.scale_rows(ops.blend(x, by, 1 - by), None, by)

    compiled, x = torch.compile(function, backend=counter, fullgraph=True), torch.randn(3, 4, device=device)
    for by in (0.1, 0.2, 0.3, 0.4, 0.5):
        assert_agrees(compiled, function, x, by)
    assert counter.frame_count == 2
    with pytest.raises(RuntimeError, match="`by > 0` is required"):
        compiled(x, -1.0)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("hardware", ["cuda"], indirect=True)
def test_inductor_and_its_cuda_graphs_freeze_no_float(hardware, mode):
    ops = hardware[0]
    torch.compiler.reset()

    def function(x, by):
        return ops.scale_rows(ops.blend(x, by, 1 - by), None, by).sin()

    x = torch.randn(3, 4, device="cuda", requires_grad=True)
    compiled = torch.compile(function, mode=mode, fullgraph=True)
    for step, by in enumerate(torch.linspace(0.1, 0.9, 12).tolist()):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            found, expected = compiled(x, by), function(x, by)
        assert_close((found, *torch.autograd.grad(found.sum(), x)), (expected, *torch.autograd.grad(expected.sum(), x)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_inside_compile(hardware, backend):
    ops, device = hardware

    def tangent(function, x):
        return torch.func.jvp(lambda x: function(x, x) + x, (x,), (x,))[1]

    x = torch.randn(3, device=device)
    assert_close(torch.compile(tangent, backend=backend, fullgraph=True)(ops.blend, x), tangent(blend, x))
    # From now on every tensor is asked for a tangent, which the other transforms must bear.
    slopes = torch.vmap(torch.func.grad(lambda x: ops.blend(x, x)))(x)
    assert_close(slopes, torch.func.grad(lambda x: torch.vmap(ops.blend)(x, x).sum())(x))
    with torch.inference_mode():
        constant = x.clone()
    assert_close(ops.blend.op(*ops.blend.arguments(x, constant)), blend(x, x))


def test_compile_with_symbolic_sizes_randomness_and_lists(hardware):
    ops, device = hardware
    counter = CompileCounterWithBackend("aot_eager")

    def function(x, weights):
        ops.step.foreach(weights, 1, 0.5)
        return ops.noisy(x)[0]

    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for size in (3, 5):
        x, weights = (
            torch.ones(size, 7, device=device, requires_grad=True),
            [torch.zeros(2, device=device).repeat(n) for n in (4, 5)],
        )
        y = compiled(x, weights)
        assert torch.autograd.grad(y.sum(), x)[0].equal(y) and weights[1].tolist() == [-0.5] * 10
    assert counter.frame_count == 1


def test_a_sum_over_positions_is_repeatable(hardware):
    ops, device = hardware
    table, chosen = torch.randn(5, device=device, requires_grad=True), torch.randint(5, (99_999,), device=device).int()

    def gradient():
        return torch.autograd.grad(ops.look_up_shared(table, chosen)[0].sum(), table)[0]

    torch.use_deterministic_algorithms(True)
    try:
        assert gradient().equal(gradient())
    finally:
        torch.use_deterministic_algorithms(False)


def test_dtensors_on_two_ranks(on_cpu, tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    package, site = Path(on_cpu.__file__).parents[:2]
    command = [sys.executable, script, f"{package.name}.ops", tmp_path / "store"]
    ranks = [
        subprocess.Popen([*command, str(rank)], env=environment(PYTHONPATH=site), stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    for rank in ranks:
        assert rank.wait(300) == 0, rank.stderr.read()
