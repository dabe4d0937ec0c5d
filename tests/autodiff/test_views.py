"""What `.fwd` and `.bwd` do with the tensors that they are given, and derivatives that code asks for itself."""

import pytest
import torch
from autodiff.harness import KERNELS, launch

import kbuild


@pytest.fixture(scope="module")
def views():
    return kbuild.load(KERNELS / "views.slang")


@pytest.fixture
def tensor(device):
    return lambda *values, **options: torch.tensor(values, device=device, **options)


def test_load_adds_to_a_gradient_and_store_clears_one(views, tensor):
    dx, y, dy = tensor(100.0, 100), tensor(7.0, 7), tensor(1.0, 10)
    launch(views.square.bwd, 2, x=(tensor(2.0, 3), dx), y=(y, dy))
    assert (dx.tolist(), y.tolist(), dy.tolist()) == ([104, 160], [7, 7], [0, 0])


def test_load_once_overwrites_a_gradient_and_store_once_leaves_one(views, tensor):
    dx, dy = tensor(100.0, 100), tensor(1.0, 10)
    launch(views.square_once.bwd, 2, x=(tensor(2.0, 3), dx), y=(tensor(0.0, 0), dy))
    assert (dx.tolist(), dy.tolist()) == ([4, 60], [1, 10])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("square", torch.float32),
        ("square_once", torch.float32),
        ("square_half", torch.half),
        ("square_bfloat", torch.bfloat16),
    ],
)
def test_each_element_type_has_a_float_gradient(views, tensor, name, dtype):
    x, y, dx, dy = tensor(2, 3, dtype=dtype), tensor(0, 0, dtype=dtype), tensor(0.0, 0), tensor(9.0, 9)
    launch(getattr(views, name).fwd, 2, x=(x, tensor(1.0, 0.5)), y=(y, dy))
    assert (y.tolist(), dy.tolist()) == ([4, 9], [4, 3])
    launch(getattr(views, name).bwd, 2, x=(x, dx), y=(y, dy))
    assert dx.tolist() == [16, 18]


def test_an_absent_gradient_is_skipped(views, tensor):
    a, b, db, dy = tensor(2.0, 3), tensor(5.0), tensor(0.0), tensor(1.0, 10)
    y, z = tensor(0.0, 0), tensor(0.0, 0)
    launch(views.product.bwd, 2, a=a, b=(b, db), y=(y, dy), z=(z,))
    assert db.tolist() == [32]
    launch(views.product.fwd, 2, a=a, b=(b, db), y=(y, dy), z=z)
    assert (y.tolist(), dy.tolist(), z.tolist()) == ([10, 15], [64, 96], [2, 3])


def test_a_broadcast_gradient_is_read_but_never_cleared(views, tensor):
    x, dx, y, one = tensor(2.0, 3), tensor(0.0, 0), tensor(0.0, 0), tensor(1.0)
    with pytest.raises(RuntimeError, match=r"y\.grad"):
        launch(views.square.bwd, 2, x=(x, dx), y=(y, one.expand(2)))
    launch(views.square_once.bwd, 2, x=(x, dx), y=(y, one.expand(2)))
    assert (dx.tolist(), one.tolist()) == ([4, 6], [1])


def test_empty_tensors_are_a_no_op(views, device):
    empty = [torch.zeros(0, device=device) for _ in range(4)]
    for kernel in (views.square.fwd, views.square.bwd):
        launch(kernel, 32, x=tuple(empty[:2]), y=tuple(empty[2:]))
    assert not any(each.numel() for each in empty)


def test_autograd_notices_an_input_that_a_derivative_overwrote(views, tensor):
    saved = tensor(2.0, 3, requires_grad=True)
    loss = (saved * saved).sum()
    launch(views.square.fwd, 2, x=tensor(1.0, 1), y=saved.detach())
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_every_form_of_subscript_on_strided_tensors(views, device):
    x = torch.randn(2, 2, 2, 3, device=device).permute(3, 0, 1, 2).requires_grad_()
    rows = [x[:, 0, 1, 0] * x[:, 1, 1, 1], 4 * x[:, 1, 0, 0], 3 * x[:, 0, 0, 1], x[:, 0, 0, 0]]
    seed, dx = torch.randn(3, 4, device=device).T, torch.zeros(x.shape, device=device)
    torch.stack(rows).backward(seed)
    launch(views.subscripts.bwd, 3, x=(x.detach(), dx), y=(torch.zeros_like(seed), seed))
    torch.testing.assert_close(dx, x.grad)


def test_a_vector_load_has_the_gradient_of_its_scalars(views, device):
    x, y = torch.randn(4, 3, device=device), torch.zeros(4, device=device)
    for kernel in (views.by_vector, views.by_scalars):
        launch(kernel.bwd, 4, x=(x, dx := torch.zeros_like(x)), y=(y, torch.ones_like(y)))
        torch.testing.assert_close(dx, x / x.norm(dim=1, keepdim=True))


def test_views_in_an_array_of_structs(views, tensor):
    first, second = (tensor(2.0), tensor(0.0)), (tensor(5.0), tensor(0.0))
    launch(views.layers.bwd, stack=[(first, 1.0), (second, 7.0)], count=2, y=(tensor(0.0), tensor(1.0)))
    assert (first[1].item(), second[1].item()) == (5, 3)


def test_a_backward_pass_repeats_no_store(views, tensor):
    visits, copy, dx = tensor(0, dtype=torch.int32), tensor(0.0), tensor(0.0)
    launch(views.with_by_products.bwd, x=(tensor(3.0), dx), y=(tensor(0.0), tensor(1.0)), visits=visits, copy=copy)
    assert (dx.item(), visits.item(), copy.item()) == (6, 0, 0)


def test_a_kernel_may_have_a_written_derivative(views, tensor):
    arguments = {"x": (tensor(1.0), dx := tensor(0.0)), "y": (tensor(0.0), tensor(2.0))}
    launch(views.tripled.bwd, **arguments)
    assert dx.item() == 6
    with pytest.raises(RuntimeError, match=r"views.slang:\d+: `tripled` has no forward derivative"):
        launch(views.tripled.fwd, **arguments)


def test_host_code_dispatches_derivatives(views, tensor):
    x, dx, y, dy = tensor(1.0, 2), tensor(1.0, 1), tensor(0.0, 0), tensor(0.0, 0)
    views.launch_cube(x, dx, y, dy, False)
    assert (y.tolist(), dy.tolist()) == ([1, 8], [3, 12])
    views.launch_cube(x, dx, y, dy, True)
    assert dx.tolist() == [10, 145]


def test_each_thread_has_its_own_statics(views, tensor):
    y = tensor(0.0, 0, 0)
    for _ in range(2):
        launch(views.counted, 3, y=y)
        assert y.tolist() == [12, 43, 74]
    launch(views.counted_forward, 3, y=y)
    assert y.tolist() == [1, 4, 7]


def test_hessian_vector_products_in_every_order(views, device):
    at, along, steps = (0.7, 1.0, -0.4), (0.3, -1.1, 0.5), 150

    def energy(v):
        total, cells = v[0] ** (v[1] - 1), list(v)
        for k in range(steps):
            cells[k % 3] = cells[k % 3] + torch.tensor(0.02).item() * (cells[(k + 1) % 3] * total).sin()
            total = total + torch.tensor(0.01).item() * cells[k % 3] * v[2] * (k % 4 != 0)
        return total * v.norm()

    def gradient(shift):
        return torch.func.grad(energy)(torch.tensor(at, dtype=torch.float64) + shift * direction)

    direction = torch.tensor(along, dtype=torch.float64)
    products = torch.zeros(6, 3, dtype=torch.float64, device=device)
    launch(views.hessian_products, 3, at=at, along=along, steps=steps, products=products)
    expected = (gradient(1e-6) - gradient(-1e-6)) / 2e-6
    torch.testing.assert_close(products.cpu(), expected.expand(6, 3), rtol=1e-5, atol=1e-7)
