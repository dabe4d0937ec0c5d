import importlib
import weakref

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from kbuild.testing import check


@pytest.fixture(params=["function", "operator"])
def via(request, ops):
    """Both ways to call: the one that skips the dispatcher, and the one that does not."""
    return ops if request.param == "function" else torch.ops.operated


def test_a_sum_whose_gradient_has_stride_0(via, x):
    y = via.square(x.requires_grad_(), 3.0)
    assert type(y.grad_fn).__name__ == "squareBackward"
    y.sum().backward()
    assert_close(x.grad, 6 * x)


def test_an_incoming_gradient_is_left_as_it_was(via, x):
    y = via.square(x.requires_grad_(), 1.0)
    dense = torch.arange(10.0, device=x.device)
    for incoming in (dense[:5], dense[::2], dense[3].expand(5), dense[:5].to_sparse(), (dense[:5] * 1j).conj().imag):
        before = incoming.clone()
        assert_close(torch.autograd.grad(y, x, incoming, retain_graph=True)[0], 2 * x * before.to_dense())
        assert_close(incoming, before)
    assert dense._version == 0


def test_an_overwritten_input_makes_autograd_raise(via, ops, x):
    for overwrite in (lambda t: via.in_place(x, t), lambda t: t.add_(1)):
        middle = x.clone().requires_grad_() * 1
        y = via.square(middle, 1.0)
        with torch.no_grad():
            overwrite(middle)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_only_what_the_derivative_reads_is_saved(via, x):
    middle = x.requires_grad_() * 1
    y, gone = via.total(middle, middle), weakref.ref(middle)
    del middle
    assert y.grad_fn.saved_tensors == () and gone() is None
    y.mul_(2).sum().backward()
    assert_close(x.grad, torch.full_like(x, 6))


def test_saved_tensors_pass_through_hooks(via, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), lambda v: 2 * x.new_tensor(v)):
        y = via.square(x.requires_grad_(), 1.0)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * x)


def test_only_needed_gradients_are_computed(via, x):
    y = via.product(x, x.clone().requires_grad_())
    computed = []
    y.grad_fn.register_hook(lambda gradients, _: computed.extend(each is not None for each in gradients))
    y.sum().backward()
    assert computed == [False, True]
    first, second = torch.ops.operated.product__backward(x, x, x, [False, True])
    assert first.numel() == 0 and torch.equal(second, x * x)


@pytest.mark.parametrize("shape", [(0,), (0, 3)])
def test_empty_tensors(via, device, shape):
    x = torch.empty(shape, device=device, requires_grad=True)
    via.total(x, x).sum().backward()
    assert x.grad.shape == shape


def test_several_outputs_of_which_some_are_used(via, x):
    sine, sign, cube = via.several(x.requires_grad_(), x.detach())
    assert (sine.requires_grad, sign.requires_grad) == (True, False)
    assert_close(torch.autograd.grad(cube.sum(), x, retain_graph=True)[0], 3 * x * x)
    assert_close(torch.autograd.grad((sine + cube).sum(), x)[0], 3 * x * x + x.cos() * x)


def test_a_counter_beside_a_derivative_counts_once(via, x):
    calls = torch.zeros(1, dtype=torch.int32, device=x.device)
    via.counting(x.requires_grad_(), calls).sum().backward()
    assert_close(x.grad, x.exp())
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="reads `calls`, which the kernel overwrites"):
        via.counting(forward_ad.make_dual(x.detach(), torch.ones_like(x)), calls)
    assert calls.item() == 5


def test_a_kernel_may_not_overwrite_what_is_saved_through_another_argument(via, x):
    with pytest.raises(RuntimeError, match="writes to `calls`, which is a view of the same tensor as `x`"):
        via.counting(x.requires_grad_(), x.detach().view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_derivatives_have_their_tensors_dtype(via, x, dtype):
    a = x.to(dtype).requires_grad_()
    via.product(a, a).sum().backward()
    assert_close(a.grad, 2 * a)
    assert_close(func.jvp(via.product, (a, a), (a, a))[1], 2 * a * a)


def test_a_derivative_is_never_dropped(via, x):
    for call, said in (
        (lambda t: via.several(x, t), "`weight` {}, but it is a plain TensorView"),
        (lambda t: via.unmarked(t), "`x` {}, but kernel `unmarked` has no .* derivative"),
        (lambda t: via.in_place(x, t), "`target` {}, but the kernel writes to it"),
        (lambda t: via.in_place(t, x.clone()), "`x` {}, but the kernel writes to `target` in place"),
    ):
        with pytest.raises(RuntimeError, match=said.format("requires grad")):
            call(x.clone().requires_grad_())
        with pytest.raises(RuntimeError, match=said.format("requires grad")):
            func.vjp(call, x.clone())
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match=said.format("has a tangent")):
            call(forward_ad.make_dual(x.clone(), x.clone()))
        with torch.no_grad():
            call(x.clone().requires_grad_())
    assert torch.equal(via.positive(x.requires_grad_()), x > 0)  # which has no derivative to lose


def test_a_derivative_that_could_not_be_made_says_why(via, x):
    assert_close(func.jvp(via.one_way, (x,), (x,))[1], x)
    with pytest.raises(RuntimeError, match=r"kernels.slang:\d+: `loud` has no backward derivative"):
        via.one_way(x.requires_grad_()).sum().backward()


def test_an_output_that_the_derivative_reads_is_saved(ops, via, x):
    check(ops.running_product, lambda x: x.cumprod(0), x, devices=[x.device], opcheck=via is ops)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        via.running_product(x.requires_grad_()).mul_(2).sum().backward()


def test_an_output_that_is_read_before_it_is_written(via, x):
    y, top = via.summed_in_place(x.requires_grad_())
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (y + top, x.sum().sin() + x.max())))


def test_a_gradient_passes_through_an_output_that_the_caller_ignores(via, x):
    _, y = via.by_way_of(x.requires_grad_())
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, (x * x).sin())))


def test_a_tensor_is_no_number(ops, x):
    by = torch.tensor(2.0, requires_grad=True)
    for call in (lambda: ops.square(x, by), lambda: func.vmap(ops.square, (0, None))(x[None], by)):
        with pytest.raises(TypeError, match=r"`by` must be a number .* but got Tensor"):
            call()


def test_transforms(via, x):
    def ours(x):
        sine, _, cube = via.several(via.square(x, 0.5), torch.ones_like(x))
        return via.total(sine, cube)

    def theirs(x):
        return (0.5 * x * x).sin() + 2 * (0.5 * x * x) ** 3

    def summed(f):
        return lambda x: f(x).sum()

    batch = torch.stack([x, x / 2, -x], 1)
    for transformed in (
        lambda f: func.grad(summed(f))(x),
        lambda f: func.jvp(f, (x,), (x + 1,)),
        lambda f: func.vmap(f, 1)(batch),
        lambda f: func.vmap(func.vmap(f, 1))(batch[None]),
        lambda f: func.vmap(f)(batch.T[:0]),
        lambda f: func.vmap(func.grad(summed(f)), 1)(batch),
        lambda f: func.grad(summed(func.vmap(f, 1)))(batch),
        lambda f: func.jacrev(f)(x),
        lambda f: func.jacfwd(f)(x),
        lambda f: func.functionalize(f)(x),
        lambda f: func.grad(lambda outer: func.grad(lambda inner: (f(outer) * inner).sum())(x).sum())(x),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ):
        assert_close(transformed(ours), transformed(theirs), rtol=1e-4, atol=1e-4)


def test_vmap_over_a_tensor_that_is_written(via, x):
    target = x.new_zeros(5, 2)
    func.vmap(lambda t: (via.in_place(x, t), t)[1], 1)(target)
    assert_close(target, 3 * x[:, None].expand(5, 2))
    with pytest.raises(RuntimeError, match="writes to `target`, so vmap must map over that too"):
        func.vmap(lambda t: (via.in_place(t, x), t)[1], 1)(target)


def test_a_second_derivative_raises(via, x):
    def f(x):
        return via.square(x, 1.0).sum()

    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(f(leaf), leaf, create_graph=True)
    assert_close(gradient, 2 * x)
    orders = [(outer, inner) for outer in (func.jacrev, func.jacfwd) for inner in (func.jacrev, func.jacfwd)]
    for outer, inner in orders:
        with pytest.raises(RuntimeError, match="operated::square has no second derivative"):
            outer(inner(f))(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient + leaf).sum().backward()


def test_checkpointing(ops, x):
    from torch.utils.checkpoint import checkpoint

    checkpoint(lambda x: ops.square(ops.square(x, 1.0), 1.0), x.requires_grad_(), use_reentrant=False).sum().backward()
    assert_close(x.grad, 4 * x**3)


def test_the_torch_abi(site, x):
    square = importlib.import_module("operated.pinned").pinned_square
    square(x.requires_grad_()).sum().backward()
    assert_close(x.grad, 10 * x)
    assert_close(func.jacfwd(square)(x.detach()), torch.diag(10 * x))
    assert_close(torch.ops.operated.pinned_square((x.detach() * 1j).conj().imag), square(x.detach()))
