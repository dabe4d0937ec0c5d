"""Raw launches and host functions under torch's tracers and modes: the right answer, or an error with the cure."""

import itertools
import warnings
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

NUMBERS = itertools.count()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def jit_trace(function, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        return torch.jit.trace(function, x, check_trace=False)


def aot_autograd(function, x):
    from functorch.compile import aot_function, nop

    (traced := aot_function(function, nop))(x)
    return traced


def faked(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)
    return function


def selectively(function, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    (kept := partial(checkpoint, function, use_reentrant=False, context_fn=contexts))(x)
    return kept


def transformed(function, x):
    (functional := torch.func.functionalize(function))(x)
    return functional


# Each takes a function and an example, and gives what stands for the function.
TRACERS = {
    **{mode: lambda f, x, mode=mode: make_fx(f, tracing_mode=mode)(x) for mode in ("real", "fake", "symbolic")},
    "pre-dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Calling(f), (x,), strict=False).module(),
    "strict export": lambda f, x: torch.export.export(Calling(f), (x,), strict=True).module(),
    "jit": jit_trace,
    "aot": aot_autograd,
    "fake tensors": faked,
    "selective checkpoint": selectively,
    "functionalize": transformed,
}


@pytest.fixture(params=["kernel", "function"])
def doubled(ops, request):
    def launch(x):
        ops.add(a=x, b=x, c=(y := torch.zeros_like(x))).launchRaw((32, 1, 1), (1, 1, 1))
        return y

    return launch if request.param == "kernel" else lambda x: ops.scaled(x, 2)


@pytest.fixture
def x(device):
    return torch.arange(4.0, device=device)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_that_would_miss_the_call_is_rejected(doubled, x, tracer):
    with pytest.raises(RuntimeError, match="entry point"):
        TRACERS[tracer](doubled, x)
    assert doubled(x).equal(2 * x)


@pytest.mark.parametrize("tracer", ["real", "pre-dispatch", "export", "jit", "aot"])
def test_so_is_one_that_has_no_tensor_to_tell_it_by(ops, tracer):
    with pytest.raises(RuntimeError, match=r"ones is not an operator.*entry point"):
        TRACERS[tracer](lambda x: x + ops.ones(4).cpu(), torch.ones(4))


def test_transforms_point_to_entry_points(doubled, x):
    for call in (
        lambda: torch.func.grad(lambda x: doubled(x).sum())(x),
        lambda: torch.func.vmap(doubled)(x[None]),
        lambda: torch.func.jvp(doubled, (x,), (x,)),
        lambda: torch.fx.symbolic_trace(doubled),
        lambda: doubled(x.to("meta")),
    ):
        with pytest.raises((RuntimeError, TypeError), match="entry point"):
            call()


def test_a_transform_allows_a_call_on_tensors_that_are_not_its_own(ops, x):
    x = x.repeat(50_000)  # so torch fills the result on the CPU too
    assert torch.func.grad(lambda w: (w * ops.scaled(x, 2)).sum())(x + 1).equal(2 * x)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_custom_operator_may_launch_under_any_tracer(doubled, x, tracer):
    name = f"traced::doubled_{next(NUMBERS)}"
    operator = torch.library.custom_op(name, doubled, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(torch.empty_like)
    assert TRACERS[tracer](lambda x: operator(x), x)(x + 1).equal(2 * x + 2)


def test_an_autograd_function_may_launch_wherever_it_is_run_as_it_is(doubled, x):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: doubled(x))
        backward = staticmethod(lambda ctx, gradient: doubled(gradient))

    def model(x):
        return Doubled.apply(x).sin()

    x.requires_grad_()
    kept = [partial(checkpoint, model, use_reentrant=reentrant) for reentrant in (False, True)]
    for function in (model, *kept, selectively(model, x), jit_trace(model, x + 1)):
        x.grad = None
        function(x).sum().backward()
        torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    with pytest.raises(RuntimeError, match="entry point"):
        make_fx(model)(x)


def test_what_only_observes_is_no_obstacle(doubled, x):
    for context in (
        x.device,
        torch.autograd.profiler.profile(),
        FlopCounterMode(display=False),
        torch.inference_mode(),
    ):
        with context:
            y = doubled(x)
        assert y.equal(2 * x)


def test_compile_breaks_its_graph_around_the_call(doubled, x):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: doubled(x + 1) + 1, backend="aot_eager")
    for given in (x, 3 * x):
        assert compiled(given).equal(2 * given + 3)
