"""`ops.f` is the operator, to everything in torch that can tell."""

import importlib
import io
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from kbuild.testing import check

MIX = ((1.0, 2.0), (3.0, 4.0))


def model_of(ops, x):
    return ops.Model([ops.Layer(x + 1, 0.5), {"bias": 2, "weight": x - 1}], repeats=(2, 3), negate=True)


def nested_reference(x, model, mix, lambda_):
    layers, repeats, negate = model
    for layer, count in zip(layers, repeats, strict=True):
        weight, bias = (layer["weight"], layer["bias"]) if isinstance(layer, dict) else layer
        x = x * weight + bias * count
    return (-x if negate else x) * mix[0][1] + mix[1][0] * lambda_


def test_schemas(ops):
    assert [str(function.op._schema) for function in (ops.square, ops.counting, ops.in_place, ops.shift)] == [
        "operated::square(Tensor x, float by, Tensor[]? floats=None) -> Tensor",
        "operated::counting(Tensor x, Tensor(m1!) calls) -> Tensor",
        "operated::in_place(Tensor x, Tensor(m1!) target) -> ()",
        "operated::shift(Tensor x, Scalar by) -> Tensor",
    ]
    assert str(torch.ops.operated.nested.default._schema) == (
        "operated::nested(Tensor x, Tensor model_layers_0_weight, float model_layers_0_bias, "
        "Tensor model_layers_1_weight, float model_layers_1_bias, SymInt[] model_repeats, bool model_negate, "
        "float[] mix, float lambda_, Tensor[]? floats=None) -> Tensor"
    )


def test_structs_arrays_and_matrices(ops, x):
    check(ops.nested, nested_reference, x, model_of(ops, x), MIX, 0.25, devices=[x.device])
    flat = list(ops.nested.arguments(x, model_of(ops, x), MIX, lambda_=0.25))
    flat[7] = [1.0, 2.0]
    with pytest.raises(ValueError, match="`mix` is a float2x2, so it takes a tuple or list of 4"):
        ops.nested.op(*flat)
    for tensor in (x, x.to("meta")):
        with pytest.raises(ValueError, match=r"`mix\[1\]` is a float2"):
            ops.nested(tensor, model_of(ops, tensor), ((1, 2), (3,)), 0)
        with pytest.raises(TypeError, match=r"`model.layers\[0\].weight` must be a tensor"):
            ops.nested(tensor, ([((tensor, tensor), 0), (tensor, 0)], (1, 1), False), MIX, 0)


def test_a_generic_kernel_is_chosen_by_its_input(ops, x):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        a = x.to(dtype)
        assert_close(ops.product(a, a), a * a)
        assert ops.product(a.to("meta"), a.to("meta")).dtype == dtype
    for shift in (ops.shift, torch.ops.operated.shift):
        assert_close(shift(x, 0.5), x + 0.5)
        assert_close(shift(x.int(), 2**24 + 1), x.int() + 2**24 + 1)
    with pytest.raises(RuntimeError, match=r"`x` must have dtype torch.int32 or torch.float32, but has torch.int64"):
        ops.shift(x.long(), 1)
    with pytest.raises(RuntimeError, match=r"`b` must have dtype torch.float16, but has torch.float32"):
        ops.product(x.half(), x)
    with pytest.raises(TypeError, match="`by` must be an integer"):
        ops.shift(x.int(), 0.5)
    y = torch.empty_like(x)
    ops.kernels.shift[torch.float32](x=x, by=1, y=y).launchRaw((8, 1, 1), (1, 1, 1))
    assert_close(y, x + 1)


def test_modes_and_subclasses_see_the_operator(ops, x):
    seen = []

    class Dispatching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    class Functional(TorchFunctionMode):
        __torch_function__ = Dispatching.__torch_dispatch__

    class Subclass(torch.Tensor):
        pass

    for mode in (Dispatching, Functional):
        with mode():
            y = ops.square(x, 2)
        assert_close(y, 2 * x * x)
    assert seen == ["operated.square.default"] * 2
    assert type(ops.square(x.as_subclass(Subclass), 2)) is Subclass
    y, ones = ops.square(x.requires_grad_(), 2), torch.ones_like(x)
    with Dispatching():
        y.backward(ones)
    assert "operated.square__backward.default" in seen
    assert_close(x.grad, 4 * x)


def test_tensors_that_a_raw_launch_rejects(ops, x):
    assert_close(ops.total((x * 1j).conj().imag, x), x)
    assert_close(ops.total(torch._efficientzerotensor(5, device=x.device), x), 2 * x)
    with pytest.raises(RuntimeError, match="`a` must be a dense tensor"):
        ops.total(x.to_sparse(), x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace(ops, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.jit is deprecated
        traced = torch.jit.trace(lambda x: ops.square(x, 2), x)
    assert "operated::square" in str(traced.graph)
    assert_close(traced(x[:3]), 2 * x[:3] ** 2)


def test_fx_and_the_profiler(ops, x):
    assert "operated.square" in torch.fx.symbolic_trace(lambda x: ops.square(x, 2)).code
    with torch.autograd.profiler.profile() as profile:
        ops.square(x, 2)
    assert [event.name for event in profile.function_events].count("operated::square") == 1


def test_meta_and_fake_shapes_are_the_real_ones(ops, device):
    for shape, window in (((9, 5), (0.7, (2, 0))), ((0,), (0.1, (3, 1))), ((40, 1, 8), (1.0, (3, -1)))):
        real = ops.shaped(torch.empty(shape, device=device), window)
        meta = ops.shaped(torch.empty(shape, device="meta"), window)
        with FakeTensorMode():
            fake = ops.shaped(torch.empty(shape, device=device), window)
        described = [[(each.shape, each.stride(), each.dtype) for each in outputs] for outputs in (real, meta, fake)]
        assert described[0] == described[1] == described[2]
        assert (meta[0].device.type, fake[0].device) == ("meta", real[0].device)
    with FakeTensorMode():
        fake = ops.ramp(3)
    assert (fake.shape, fake.device) == ((3,), ops.ramp(3).device)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_failed_checks_read_the_same_on_meta(ops, place):
    x = torch.empty(2, 3, device=place)
    with pytest.raises(RuntimeError, match=r"^square: `x.ndim == 1` is required, but x.ndim = 2$"):
        ops.square(x, 1)
    with pytest.raises(RuntimeError, match=r"`by >= 0` is required, but by = -0.5$"):
        ops.square(x[0], -0.5)
    with pytest.raises(RuntimeError, match=r"is required, but a.shape = \(3,\), b.shape = \(2,\)$"):
        ops.total(x[0], x[:, 0])
    with pytest.raises(RuntimeError, match="by zero"):
        ops.shaped(x, (1, (0, 0)))
    with pytest.raises(RuntimeError, match="must be on one device"):
        ops.total(torch.empty(3), torch.empty(3, device="meta"))


def test_compile_traces_operators_once_for_all_sizes(ops, device):
    from torch._dynamo.testing import CompileCounterWithBackend

    scaled = importlib.import_module("operated.scaled")

    def model(x, buffer):
        ops.in_place(x.detach(), buffer)
        sine, sign, _ = ops.several(ops.nested(x, model_of(ops, x), mix=MIX, lambda_=0.25), buffer + 1)
        shaped = ops.shaped(x.detach()[:, None], (0.5, (2, 1)))[0]
        return ops.padded(ops.total(sine, scaled.variant(FACTOR=100).square(x)), 2.0), sign, shaped

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    compilations = set()
    for size in (7, 12, 33):
        outcomes = []
        for function in (compiled, model):
            x, buffer = torch.linspace(0, 1, size, device=device).requires_grad_(), torch.zeros(size, device=device)
            outputs = function(x, buffer)
            outputs[0].sum().backward()
            outcomes.append((outputs, buffer, x.grad))
        assert_close(*outcomes)
        compilations.add(counter.frame_count)
    assert len(compilations) == 1
    assert "torch.ops.operated.several" in counter.graphs[-1].code


def test_inductor(ops, x):
    def model(x, buffer):
        ops.in_place(x.detach(), buffer)
        return ops.square(x.sin(), 2.0) + ops.ramp(5).to(x.device)

    buffer = torch.zeros_like(x)
    y = torch.compile(model, fullgraph=True)(x.requires_grad_(), buffer)
    y.sum().backward()
    assert_close((y, buffer, x.grad), (2 * x.sin() ** 2 + torch.arange(5).to(x), 3 * x, 4 * x.sin() * x.cos()))


def test_eager_calls_between_the_graphs_of_a_compiled_function(ops, x):
    uncompiled = torch.compiler.disable(lambda x: torch.ops.operated.square(ops.square(x, 1.0), 1.0), recursive=False)

    def step(x, y):
        (uncompiled(x) + y).sum().backward()

    torch.compile(step, backend="eager")(x.requires_grad_(), ops.square(x, 1.0))
    assert_close(x.grad, 4 * x**3 + 2 * x)


@pytest.mark.parametrize("strict", [False, True])
def test_export(ops, x, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.padded(ops.total(x, x), 2.0)

    exported = torch.export.export(Model(), (x,), dynamic_shapes=({0: torch.export.Dim("n")},), strict=strict)
    assert "torch.ops.operated.padded.default" in exported.graph_module.code
    torch.export.save(exported, saved := io.BytesIO())
    assert_close(torch.export.load(saved).module()(x[:3]), Model()(x[:3]))


def test_autocast(ops, x):
    low, target = x.bfloat16(), torch.zeros_like(x)
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        y = ops.square(low.requires_grad_(), 1.0)
        assert_close(y, x * x)
        assert ops.product(low, low).dtype == torch.bfloat16
        assert ops.product(low, x).dtype == ops.product(low, x.half()).dtype == torch.float32
        assert importlib.import_module("operated.workloads").swiglu(x, x).dtype == torch.float16
        ops.in_place(low.detach(), target)
        for refused in (lambda: ops.in_place(x, low.detach()), lambda: ops.square(x.double(), 1.0)):
            with pytest.raises(RuntimeError, match=r"must have dtype torch\.float32"):
                refused()
    y.sum().backward()
    assert_close((low.grad, target), (2 * low, 3 * x))


def test_inference_mode(ops, x):
    with torch.inference_mode():
        for via in (ops, torch.ops.operated):
            y = via.square(x.clone().requires_grad_(), 1.0)
            via.in_place(y.clone(), y)
            assert y.is_inference()
            assert_close(y, 3 * x * x)
    for via in (ops, torch.ops.operated):
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor outside InferenceMode"):
            via.in_place(x, y)
        assert_close(via.square(y, 1.0), 9 * x**4)


@pytest.mark.parametrize("how", ["eager", "dispatcher", "aot_eager", "inductor"])
def test_unsigned_arguments_have_all_64_bits(ops, x, how):
    def model(x, seed, key):
        return ops.seeded(x, seed, (-3, [1, key]))

    torch.compiler.reset()
    function = model if how in ("eager", "dispatcher") else torch.compile(model, fullgraph=True, backend=how)
    x.requires_grad_()
    for seed, key in ((2**63 + 5, 2**64 - 1), (2**64 - 2, 2**63), (2**63 + 9, 2**63 + 2**57), (6, 2**62)):
        by = (seed >> 60) + (key >> 56) + (seed + 1) % 8 - 3
        y = (
            function(x, seed, key)
            if how != "dispatcher"
            else torch.func.vmap(model, (0, None, None))(x[None], seed, key)[0]
        )
        assert_close(
            (y, *torch.autograd.grad(y.sum(), x, create_graph=how == "eager")), (by * x, torch.full_like(x, by))
        )


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_an_unsigned_argument_is_rejected_alike_by_each_way(ops, place):
    x = torch.ones(2, device=place)
    for key in (-1, 2**64):
        with pytest.raises(OverflowError, match=rf"`stream.keys\[1\]` is {key}, which does not fit uint64_t"):
            ops.seeded(x, 1, (0, [0, key]))
    with pytest.raises(RuntimeError, match=f"is required, but seed = {2**63}"):
        ops.seeded(x, 2**63, (0, [0, 0]))
    with pytest.raises(RuntimeError, match=f"is required, but seed = {2**63}"):
        torch.ops.operated.seeded(x, 2**63, [0, 0, 0])


def test_a_kernel_that_asks_for_a_rank_has_derivatives_at_each(ops, x):
    check(ops.any_rank, torch.square, x, devices=[x.device], opcheck=False)
    check(ops.any_rank, lambda x: 3 * x, x.outer(x), devices=[x.device], opcheck=False)


def test_compiled_autograd(ops, x):
    def loss(x, by):
        sine, _, cube = ops.several(ops.square(x, by), x.detach())
        return (ops.total(sine, torch.ops.operated.product(cube, x)) + ops.seeded(x, 2**63 + 1, (0, [0, 0]))).sum()

    x.requires_grad_()
    expected = {by: torch.autograd.grad(loss(x, by), x)[0] for by in (0.5, 0.25)}
    torch.compiler.reset()
    for by in expected:
        x.grad, total = None, loss(x, by)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            total.backward()
        assert_close(x.grad, expected[by])
    torch.compiler.reset()


@pytest.mark.cuda
def test_a_cuda_graph_of_forward_and_backward(ops):
    x = torch.ones(5, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(lambda x: ops.padded(ops.total(x, x), 2.0), (x,))
    for scale in (2.0, 3.0):
        x = (scale * torch.arange(5.0, device="cuda")).requires_grad_()
        y = graphed(x)
        y.sum().backward()
        assert_close((y, x.grad), (torch.cat([18 * x * x, x.new_zeros(2)]), 36 * x))


@pytest.mark.cuda
def test_torch_compiles_own_cuda_graphs(ops):
    compiled = torch.compile(lambda x: ops.padded(x + 1, 2.0).sum(), mode="reduce-overhead", fullgraph=True)
    for scale in range(4):
        x = (scale * torch.arange(5.0, device="cuda")).requires_grad_()
        compiled(x).backward()
        assert_close(x.grad, 4 * (x + 1))
