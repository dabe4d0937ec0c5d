"""[TorchEntryPoint] functions."""

import pytest
import torch


def test_results_are_ordinary_tensors_on_the_inputs_device(ops, device):
    x = torch.arange(100.0, device=device, requires_grad=True)
    y = ops.scaled(x, 3)
    assert torch.equal(y, 3 * x)
    assert (type(y), y.requires_grad, y.resize_(1000).numel()) == (torch.Tensor, False, 1000)


def test_structs_come_as_lists_and_go_as_tuples(ops, device):
    x = torch.ones(5, device=device)
    for request in ([x, 4], (x, 4), ops.Request(rows=4, x=x)):
        same, points, zeros, numbers = ops.answer(request)
        assert same is x
        assert (points.shape, points.device) == ((4, 2, 3), x.device)
        assert (zeros.dtype, zeros.tolist(), numbers) == (torch.int32, [0] * 4, (-1, 5))


def test_wrong_argument_lists(ops):
    x = torch.ones(1)
    with pytest.raises(TypeError, match=r"missing required arguments \['by'\]"):
        ops.scaled(x)
    with pytest.raises(TypeError, match="takes 2 arguments, but got 3"):
        ops.scaled(x, 1, 2)
    with pytest.raises(TypeError, match=r"more than one value for \['x'\]"):
        ops.scaled(x, x=x)


def test_a_failed_dispatch_ends_the_call(ops, device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=r"scale_kernel cannot be launched.*1024"):
        ops.scale_twice(x, 2048)
    assert x.tolist() == [1] * 3
    assert ops.scale_twice(x, 32) is None
    assert x.tolist() == [6] * 3
    assert x._version > 0


def test_an_error_gives_the_callers_name_and_the_kernels(ops):
    with pytest.raises(RuntimeError, match=r"scaled: `x` \(scale_kernel's `input`\) has shape \(2, 2\)"):
        ops.scaled(torch.ones(2, 2), 1)


def test_with_no_tensor_the_gpu_is_preferred(ops):
    y = ops.ones(3)
    assert (y.tolist(), y.is_cuda) == ([1] * 3, torch.cuda.is_available())


def test_variables_that_would_overflow_the_stack_are_rejected(load_text):
    with pytest.raises(RuntimeError, match="`f` has 16,000,000 bytes of local variables"):
        load_text("[TorchEntryPoint] float f(int n) { float a[4000000]; a[n] = 1; return a[2 * n]; }")
