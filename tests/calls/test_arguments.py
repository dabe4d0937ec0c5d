"""The forms that arguments take, and the errors for those that they do not."""

import copy
import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch

DTYPES = "float32 float16 bfloat16 float64 uint8 int8 int16 int32 int64 uint32 uint64 bool".split()  # noqa: SIM905


@pytest.mark.parametrize("name", DTYPES)
def test_each_dtype_is_copied_and_each_other_is_rejected(ops, run, device, name):
    dtype, kernel = getattr(torch, name), getattr(ops, f"copy_{name}")
    x, y = torch.tensor([0, 1, 7]).to(device, dtype), torch.zeros(4).to(device, dtype)
    run(kernel, x=x, y=y, last=1)
    assert y.tolist() == [*x.tolist(), 1]
    for other in [*(getattr(torch, each) for each in DTYPES if each != name), torch.complex64, torch.float8_e5m2]:
        with pytest.raises(RuntimeError, match=f"`x` must have dtype {dtype}, but has {other}"):
            run(kernel, x=torch.empty(3, dtype=other, device=device), y=y, last=1)


def passed(ops, run, name, value):
    y = torch.zeros(1, dtype=getattr(torch, name))
    run(getattr(ops, f"copy_{name}"), x=y[:0], y=y, last=value)
    return y.item()


@pytest.mark.parametrize("name", [name for name in DTYPES if "int" in name])
def test_integers_are_range_checked(ops, run, name):
    limits = torch.iinfo(getattr(torch, name))
    for value in (limits.min, limits.max):
        assert passed(ops, run, name, value) == value
    for value in (limits.min - 1, limits.max + 1, 10**30):
        with pytest.raises(OverflowError, match=f"`last` is {value}, .*{limits.min} to {limits.max}") as caught:
            passed(ops, run, name, value)
        assert isinstance(caught.value, TypeError)


def test_scalars_of_other_libraries_work(ops, run):
    for value in (np.int64(3), np.uint8(3), torch.tensor(3)):
        assert passed(ops, run, "int32", value) == passed(ops, run, "float32", value) == 3
    assert passed(ops, run, "float16", np.float32(0.1)) == torch.tensor(0.1).half().item()
    assert passed(ops, run, "bfloat16", -1) == -1
    assert passed(ops, run, "bool", np.True_) is True


@pytest.mark.parametrize(("name", "value"), [("int32", 1.5), ("int32", "1"), ("float32", None), ("bool", "no")])
def test_other_scalars_are_rejected(ops, run, name, value):
    with pytest.raises(TypeError, match="`last` must be"):
        passed(ops, run, name, value)


def test_kernels_take_exactly_their_keywords(ops):
    t = torch.zeros(1)
    with pytest.raises(ValueError, match="keyword arguments only"):
        ops.add(t, t, t)
    with pytest.raises(ValueError, match=r"missing required arguments \['b'\]"):
        ops.add(a=t, c=t)
    with pytest.raises(ValueError, match=r"unexpected arguments \['d'\]"):
        ops.add(a=t, b=t, d=t)
    with pytest.raises(TypeError, match="`b` must be a tensor, but got ndarray"):
        ops.add(a=t, b=np.zeros(1), c=t)


def test_keywords_come_in_any_order_and_by_any_route(ops):
    a, c = torch.ones(1), torch.zeros(1)
    partial(ops.add, c=c).__call__(b=a, a=a).launchRaw((1, 1, 1), (1, 1, 1))
    ops.add.__call__(a=c, b=a, c=c).launchRaw(gridSize=(1, 1, 1), blockSize=(1, 1, 1))
    assert c.item() == 3
    assert ops.scaled.__call__(a, **{"".join(["b", "y"]): 5}).item() == 5


def model(device="cpu", **changes):
    layers = [(torch.tensor([2.0], device=device), 10), {"bias": 100, "weights": torch.tensor([3.0], device=device)}]
    return {"steps": -1, "layers": layers, "shift": [0, 0, 0.5], "turn": ((0, 0), (4, 0)), "mode": 1} | changes


def test_structs_are_classes_dicts_or_tuples(ops, run, device):
    fields = model(device)
    for form in (fields, tuple(fields.values()), ops.Model(**fields)):
        y = torch.zeros(1, device=device)
        run(ops.evaluate, model=form, y=y)
        assert y.item() == 2 * (-1 + 0.5 + 4 + 20 + 300)


@pytest.mark.parametrize(
    ("value", "exception", "message"),
    [
        (model(extra=1), TypeError, "`model` is a Model with the fields"),
        ((1, 2), TypeError, "but got a tuple of 2"),
        (3, ValueError, "takes that class, a dict or a tuple"),
        (model(shift=(1, 2)), ValueError, "`model.shift` .* tuple or list of 3, but got a tuple of 2"),
        (model(turn=((0, 0), 1)), ValueError, r"`model.turn\[1\]`"),
        (model(layers=[{"weights": 1, "bais": 2}] * 2), TypeError, r"`model.layers\[0\]` .*'bais'"),
        (model(layers=[(torch.ones(1), 1), (None, 1)]), TypeError, r"`model.layers\[1\].weights` must be a tensor"),
        (model(layers=[(torch.ones(1), 1), (torch.ones(1).int(), 1)]), RuntimeError, r"`model.layers\[1\].weights`"),
        (model(steps=128), OverflowError, "`model.steps` is 128"),
    ],
)
def test_an_error_names_the_field(ops, run, value, exception, message):
    with pytest.raises(exception, match=message):
        run(ops.evaluate, model=value, y=torch.zeros(1))


def test_names_that_python_reserves(ops, run):
    y, odd = torch.zeros(1), ops.Odd(_pad=1, **{"lambda": 5})
    run(ops.odd, y=y, **{"from": odd})
    assert (y.item(), odd._pad, getattr(odd, "lambda")) == (4, 1, 5)


def test_a_pointer_is_an_address(ops, run, device):
    x, y = torch.tensor([1.0, 2.0], device=device), torch.zeros(1, device=device)
    run(ops.by_address, x=x.data_ptr(), y=y)
    assert y.item() == 2
    with pytest.raises(TypeError, match=r"`x` .* takes an address, such as t.data_ptr\(\), but got Tensor"):
        run(ops.by_address, x=torch.zeros(1, dtype=torch.int64), y=y)
    for address in (x.data_ptr() + 1, -4):
        with pytest.raises(ValueError, match="a multiple of 4"):
            run(ops.by_address, x=address, y=y)


def test_forms_of_a_diff_tensor_view(ops, run, device):
    x, grad = torch.tensor([3.0], device=device), torch.zeros(1, device=device)
    for form in (x, (x,), (x, grad), (x, None), ops.DiffTensorView(value=x, grad=grad), ops.DiffTensorView(x)):
        y = torch.zeros(1, device=device)
        run(ops.square, x=form, y=y)
        assert y.item() == 9
    run(ops.square, x=(x, torch.empty(7)), y=y)  # the primal kernel never accesses it
    for wrong in ((), (x, x, x), 1.0):
        with pytest.raises(ValueError, match="`x` is a DiffTensorView"):
            run(ops.square, x=wrong, y=y)
    with pytest.raises(RuntimeError, match=r"`x\.grad` must have dtype torch\.float32"):
        run(ops.square, x=(x, grad.double()), y=y)


def test_a_kernel_without_derivatives_says_so(ops):
    for mode in ("fwd", "bwd"):
        with pytest.raises(ValueError, match=f"add has no {mode}-mode derivative"):
            getattr(ops.add, mode)(a=1)


def test_a_loaded_module_and_its_members_are_pickled_and_copied_as_themselves(ops):
    for member in (ops, ops.add, ops.scaled):
        for protocol in (2, pickle.HIGHEST_PROTOCOL):
            assert pickle.loads(pickle.dumps(member, protocol)) is member
        assert copy.deepcopy(member) is copy.copy(member) is member
    layer = ops.Layer(torch.ones(1), 2)
    for other in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert (type(other), other, other.weights is layer.weights) == (ops.Layer, layer, False)


def test_exports_describe_themselves(ops):
    assert ops.kernels.add is ops.add is copy.deepcopy(ops.add)
    assert "Adds two tensors." in ops.add.__doc__
    assert "add(*, a: TensorView<float>, b:" in repr(ops.add)
    assert str(inspect.signature(ops.add)) == "(*, a, b, c)"
    assert str(inspect.signature(ops.scaled)) == "(x, by)"
    assert not hasattr(ops, "scale_kernel")
