"""A torch that has lost a private name costs a wheel speed, and nothing else."""

import ast
import importlib
import itertools
import re
import shutil
import sys
from functools import partial

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from kbuild import runtime

INTERNALS = (runtime.GLUE / "torch_internals.py").read_text()
NAMES = re.findall(r'(?:\b_find\(|\b_symbol\(|_SYMBOL = )"([^"]+)"', INTERNALS)
NUMBERS = itertools.count()

# The private attributes that are not torch's: the glue's own, and Python's.
NOT_TORCHS = {"_callables", "_entry", "_operator", "_origin", "_variants", "_fields", "_getframe", "_handle"}
PRIVATE = re.compile("_(?!_|kbuild).")


def private_names(source):
    """Those that it takes from elsewhere: attributes, imports, keywords, and texts that may be looked up."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                continue
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=name) | ast.keyword(arg=name):
                pass
            case ast.Constant(value=str(name)) if re.fullmatch(r"[\w.:]+", name):
                pass
            case _:
                continue
        yield from (part for part in re.split("[.:]", name or "") if PRIVATE.match(part) and part not in NOT_TORCHS)


def test_private_names_are_in_one_module(site):
    generated = (site / "operated").glob("*.py")
    for path in [*runtime.GLUE.glob("*.py"), *generated]:
        if path.name != "torch_internals.py":
            assert not list(private_names(path.read_text())), path
    # The torch ABI's own file is built for one torch, against its headers.
    for path in {*runtime.sources("stable")[0].parent.iterdir()} - {*runtime.sources("torch")[:1]}:
        assert not list(filter(PRIVATE.match, re.findall(r'"(\w+)"', path.read_text()))), path


def test_and_are_looked_up_there_so_that_they_may_be_missing():
    rest = re.sub("|".join(f'"{re.escape(name)}"' for name in NAMES), '""', INTERNALS)
    used_once_found = {"_backward_cls", "_compiled_autograd_key", "_current_level"}
    only_written = {"_dynamo_marked_constant", "_torchdynamo_disable", "_torchdynamo_disable_msg"}
    assert set(private_names(rest)) == used_once_found | only_written
    assert used_once_found <= {re.split("[.:]", name)[-1] for name in NAMES}


def test_this_torch_has_them_all(ops):
    torch_internals = sys.modules["operated._kbuild.torch_internals"]
    assert torch_internals.HAS_LEVELS and torch_internals.active_modes() == []
    assert all(torch_internals.native_functions()) and torch_internals.added_keys()[0]


@pytest.fixture(params=[*NAMES, "all"])
def lacking(request, site):
    """A copy of the package, with operators of its own, whose glue looks for that name in vain."""
    name = f"lacking_{next(NUMBERS)}"
    copy = shutil.copytree(site / "operated", site / name, ignore=shutil.ignore_patterns("lib-[!o]*"))
    text = INTERNALS
    for hidden in NAMES if request.param == "all" else [request.param]:
        text = text.replace(f'"{hidden}"', f'"{hidden}_gone"')
    (copy / "_kbuild/torch_internals.py").write_text(text)
    generated = copy / "_kbuild_ops.py"
    generated.write_text(generated.read_text().replace("namespace='operated'", f"namespace={name!r}"))
    importlib.invalidate_caches()
    return importlib.import_module(f"{name}.ops")


def test_a_wheel_works_without_a_name(lacking, x):
    for square in (lacking.square, lacking.square.op):
        check_derivatives(lambda x, square=square: square(x, 0.5), x)
    check_calls(lacking, x)
    check_lost_derivatives(lacking, x)
    check_raw_launches(lacking, x)
    check_tracers(lacking, x)


def check_derivatives(halved_square, x):
    def summed(x):
        return halved_square(x).sum()

    leaf, batch = x.clone().requires_grad_(), torch.stack([x, 2 * x])
    assert_close(torch.autograd.grad(summed(leaf), leaf)[0], x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(halved_square(forward_ad.make_dual(x, x + 1))).tangent, x * (x + 1))
    assert_close(func.jvp(halved_square, (x,), (x + 1,))[1], x * (x + 1))
    assert_close(func.vmap(func.grad(summed))(batch), batch)
    assert_close(func.grad(lambda batch: func.vmap(summed)(batch).sum())(batch), batch)
    assert_close(func.functionalize(halved_square)(x), x * x / 2)
    for outer, inner in itertools.product((func.jacrev, func.jacfwd), repeat=2):
        with pytest.raises(RuntimeError, match="square has no second derivative"):
            outer(inner(summed))(x[:1])


def check_calls(ops, x):
    assert_close(ops.padded(x, 1.0), torch.cat([x * x, x.new_zeros(2)]))
    assert_close(ops.total((x * 1j).conj().imag, x), x)
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        assert ops.square(x.bfloat16(), 1.0).dtype == torch.float32
        assert torch.is_autocast_enabled(x.device.type)
    with torch.autograd.profiler.profile() as profile:
        ops.square(x, 1.0)
    assert ops.square.op.name() in [event.name for event in profile.function_events]
    assert str(ops.square.op) in make_fx(lambda x: ops.square(x, 1.0), tracing_mode="fake")(x).code
    with pytest.raises(RuntimeError, match=r"`x.ndim == 1` is required"):
        ops.square(x[None].to("meta"), 1.0)
    large = x.repeat(20_000)  # so torch fills the result on the CPU too
    assert_close(func.grad(lambda w: (w * ops.padded(large, 1.0)[:5]).sum())(x), x * x)


def check_lost_derivatives(ops, x):
    leaf = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="`weight` requires grad"):
        func.grad(lambda weight: func.grad(lambda x: ops.several(x, weight)[0].sum())(x).sum())(x)
    with pytest.raises(RuntimeError, match="`x` has a tangent"):
        func.jvp(ops.unmarked, (x,), (x,))
    with pytest.raises(RuntimeError, match="view of the same tensor"):
        ops.counting(leaf, leaf.detach().view(torch.int32))
    with torch.no_grad():
        assert_close(func.grad(lambda x: ops.several(x, leaf)[2].sum())(x), 3 * x * x)
    y = ops.square(middle := leaf * 1, 1.0)
    with torch.no_grad():
        ops.in_place(x, middle)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def launch(ops, x, y=None):
    y = torch.zeros_like(x) if y is None else y
    ops.kernels.square(x=x, by=1, y=y).launchRaw((32, 1, 1), (1, 1, 1))
    return y


def check_raw_launches(ops, x):
    with FlopCounterMode(display=False):
        assert_close(launch(ops, x), x * x)
    with pytest.raises(RuntimeError, match="negative bit"):
        launch(ops, (x * 1j).conj().imag)
    with torch.inference_mode():
        inferred = launch(ops, x)
    with pytest.raises(RuntimeError, match="inference tensor"):
        launch(ops, x, inferred)
    inferred.data = x.clone()  # now it is no inference tensor, but still has no version counter
    with pytest.raises(RuntimeError, match=r"(?i)inference tensor"):
        launch(ops, x, inferred)
    leaf = x.repeat(2).requires_grad_()
    launch(ops, x, leaf[:5])
    launch(ops, x, (computed := leaf * 2)[:5])
    with pytest.raises(RuntimeError, match="square wrote to `y`"):
        computed.sum().backward()


def check_tracers(ops, x):
    class Squared(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(ops, x))

    def faked(function):
        with FakeTensorMode(allow_non_fake_inputs=True):
            function(x)

    def selectively(function):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        return checkpoint(function, x.clone().requires_grad_(), use_reentrant=False, context_fn=contexts)

    tracers = [lambda f: make_fx(f)(x), lambda f: make_fx(f, pre_dispatch=True)(x), faked, selectively]
    tracers += [lambda f: torch.jit.trace(f, x, check_trace=False)] * hasattr(torch.jit, "trace")
    y = x.clone()
    for tracer in tracers:
        with pytest.raises(RuntimeError, match="square is not an operator"):
            tracer(lambda _: launch(ops, x, y))
    assert_close(selectively(Squared.apply), x * x)
