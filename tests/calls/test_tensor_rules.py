"""What is checked of each tensor before a launch."""

import pytest
import torch
from torch._subclasses import FakeTensorMode


def numbered(*shape, device="cpu"):
    return torch.arange(float(torch.Size(shape).numel()), device=device).reshape(shape)


def test_strided_views_are_read_and_written(ops, run, device):
    x, whole = numbered(6, 8, device=device).t()[1::2, ::3], torch.zeros(5, 9, device=device)
    run(ops.copy2, x=x, y=whole[1:, 2::4])
    assert torch.equal(whole[1:, 2::4], x)
    assert whole.sum() == x.sum()


def test_a_broadcast_tensor_may_be_read(ops, run, device):
    x, y = numbered(3, device=device).expand(4, 3), torch.zeros(4, 3, device=device)
    run(ops.copy2, x=x, y=y)
    assert torch.equal(x, y)


def test_a_tensor_that_overlaps_itself_may_not_be_written(ops, run, device):
    memory = torch.zeros(8, device=device)
    for y in (memory[:3].expand(4, 3), memory[:6].unfold(0, 3, 1), memory.as_strided((4, 3), (1, 1))):
        with pytest.raises(RuntimeError, match=r"`y` has shape \(4, 3\).*overlap"):
            run(ops.copy2, x=torch.ones(4, 3, device=device), y=y)
    assert not memory.any()
    run(ops.copy2, x=torch.ones(1, 3, device=device), y=memory.as_strided((1, 3), (0, 1)))
    assert memory.sum() == 3


@pytest.mark.parametrize("shape", [(0,), (10, 0), (0, 3), (2, 0, 5, 1)])
def test_empty_tensors_are_a_no_op(ops, run, device, shape):
    empty = torch.empty(shape, device=device)
    for kernel in (ops.copy2, ops.copy4, ops.square, ops.corner5):
        run(kernel, x=empty, y=empty)
    run(ops.corner5, x=torch.ones(1, device=device), y=empty)
    assert empty._version == 0
    assert ops.scaled(empty, 2).shape == shape


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (0, 2, 2)])
def test_a_sum_over_nothing_still_writes(ops, run, device, shape):
    y = torch.ones(1, device=device)
    run(ops.total, x=torch.empty(shape, device=device), y=y)
    assert y.item() == 0


def test_emptiness_that_the_kernel_cannot_see_is_rejected(ops, run, device):
    with pytest.raises(RuntimeError, match=r"`a` has shape \(3, 0\)"):
        run(ops.add, a=torch.empty(3, 0, device=device), b=numbered(3, device=device), c=numbered(3, device=device))


def test_ranks_must_fit_the_subscripts(ops, run, device):
    y = torch.zeros(3, device=device)
    run(ops.add, a=numbered(3, 1, device=device), b=numbered(3, 1, 1, device=device), c=y)
    assert y.tolist() == [0, 2, 4]
    one = torch.tensor(2.0, device=device)
    run(ops.add, a=one, b=one, c=one)
    assert one.item() == 4
    with pytest.raises(RuntimeError, match=r"`b` has shape \(3, 2\).*1 subscript"):
        run(ops.add, a=y, b=numbered(3, 2, device=device), c=y)
    with pytest.raises(RuntimeError, match=r"`x` has shape \(3, 2, 2\).*2 subscripts"):
        run(ops.total, x=numbered(3, 2, 2, device=device), y=y)


def test_a_kernel_that_asks_for_the_rank_may_use_any_of_its_subscript_counts(ops, run, device):
    y = torch.zeros(1, device=device)
    for shape, expected in (((4,), 1), ((4, 4), 5)):
        run(ops.either_rank, x=numbered(*shape, device=device), y=y)
        assert y.item() == expected
    with pytest.raises(RuntimeError, match="`x` has shape"):
        run(ops.either_rank, x=numbered(2, 2, 2, device=device), y=y)


def test_five_dimensions_work_and_seven_do_not(ops, run, device):
    y = torch.zeros(1, device=device)
    run(ops.corner5, x=numbered(2, 3, 2, 3, 2, device=device), y=y)
    assert y.item() == 71
    with pytest.raises(RuntimeError, match="`x` has 7 dimensions, and the limit is 6"):
        run(ops.corner5, x=numbered(*[1] * 7, device=device), y=y)


def test_vector_elements(ops, run, device):
    y = torch.zeros(4, 4, device=device)
    column_slice, one_in = numbered(4, 7, device=device)[:, 2:6], numbered(17, device=device)[1:].view(4, 4)
    for x in (column_slice, one_in):
        run(ops.copy4, x=x, y=y)
        assert torch.equal(x, y)
    for x in (y.t(), numbered(4, 3, device=device), numbered(4, 8, device=device)[:, ::2], y[0, 0]):
        with pytest.raises(RuntimeError, match=r"`x` has shape .* size 4 and stride 1"):
            run(ops.copy4, x=x, y=y)
    with pytest.raises(IndexError, match=r"index 3 .* of `x`, whose size is 1"):
        run(ops.copy4, x=y[0], y=y)


def test_a_tensor_used_through_a_pointer_must_be_contiguous(ops, run, device):
    x, y = numbered(3, 4, device=device), torch.zeros(1, device=device)
    run(ops.by_pointer, x=x, y=y, at=7)
    assert (y.item(), x._version) == (7, 0)
    with pytest.raises(RuntimeError, match=r"`x` .* must be contiguous"):
        run(ops.by_pointer, x=x.t(), y=y, at=7)


def test_misaligned_data_is_rejected(ops, run):
    x = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    with pytest.raises(RuntimeError, match="`a` must be aligned to 4 bytes"):
        run(ops.add, a=x, b=x, c=torch.zeros(4))


def test_the_end_of_a_tensor_over_4_gib(ops, run, device):
    columns = 2**31 + 8
    x = torch.empty(3, columns, dtype=torch.uint8, device=device)  # on the CPU, only the touched page is real
    x[-1, -1] = 77
    y = torch.zeros(1, dtype=torch.uint8, device=device)
    run(ops.pick, x=x, y=y, row=2, column=columns - 1)
    assert y.item() == 77
    run(ops.pick, x=x[::2], y=y.zero_(), row=1, column=columns - 1)
    assert y.item() == 77

    measured = torch.zeros(1, dtype=torch.uint32, device=device)
    run(ops.size0, x=x.view(1, -1), y=measured)
    run(ops.stride0, x=x, y=measured)
    assert measured.item() == columns
    with pytest.raises(RuntimeError, match=r"sizes must be below 2\^32"):
        run(ops.size0, x=x.view(-1), y=measured)
    with pytest.raises(RuntimeError, match=r"strides must be below 2\^32"):
        run(ops.stride0, x=x[::2], y=measured)


def test_only_written_tensors_change_version(ops, run, device):
    a, c, counter = torch.ones(2, device=device), torch.ones(2, device=device), torch.zeros(1, device=device).int()
    run(ops.add, a=a, b=a, c=c[:])
    run(ops.count, counter=counter)
    assert (a._version, c._version, counter._version) == (0, 1, 1)


def test_a_tensor_with_no_version_is_written_or_rejected_as_torch_would(ops, run, device):
    a = torch.ones(2, device=device)
    with torch.inference_mode():
        c = torch.zeros(2, device=device)
        run(ops.add, a=a, b=a, c=c)
    assert c.tolist() == [2, 2]
    c.data = a.clone()  # no longer an inference tensor, but still without a counter
    with pytest.raises(RuntimeError, match="inference tensor"):
        run(ops.add, a=a, b=a, c=c)


def test_autograd_notices_an_overwritten_input(ops, run, device):
    x = torch.ones(2, device=device, requires_grad=True)
    loss = (x * x).sum()
    run(ops.add, a=x, b=x, c=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("part", [slice(None), slice(1, 2)])
def test_no_gradient_passes_through_what_a_kernel_overwrote(ops, run, device, part):
    x = torch.ones(2, device=device, requires_grad=True)
    y = 2 * x
    earlier = y.sum()
    for _ in range(2):
        run(ops.add, a=x, b=x, c=y[part])
    earlier.backward(retain_graph=True)
    assert x.grad.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="add wrote to `c` after autograd"):
        y.sum().backward()


def test_nor_through_one_of_several_views(ops, run, device):
    x = torch.ones(2, device=device, requires_grad=True)
    run(ops.add, a=x, b=x, c=(y := 2 * x).chunk(2)[1])
    with pytest.raises(RuntimeError, match="add wrote to `c` after autograd"):
        y.sum().backward()
    run(ops.add, a=x, b=x, c=x.chunk(2)[1])  # a leaf has no history to lose
    assert x.tolist() == [1, 2]


def test_nor_through_what_it_overwrote_by_a_pointer(ops, run, device):
    x = torch.ones(2, device=device, requires_grad=True)
    read, written = 2 * x, 2 * x
    run(ops.by_pointer, x=read, y=torch.zeros_like(x), at=0)
    run(ops.to_pointer, y=written)
    read.sum().backward()
    with pytest.raises(RuntimeError, match="to_pointer wrote to `y` after autograd"):
        written.sum().backward()


def test_a_kernel_may_update_a_leaf(ops, run, device):
    x = torch.ones(2, device=device, requires_grad=True)
    run(ops.add, a=x, b=x, c=x.view(-1))
    (x * x).sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_writing_to_a_lazy_clone_leaves_its_original(ops, run, device):
    a = torch.ones(1, device=device)
    run(ops.add, a=a, b=a, c=(clone := torch._lazy_clone(a)))
    assert (a.item(), clone.item()) == (1, 2)


def test_an_inference_tensor_is_written_only_in_inference_mode(ops, run, device):
    with torch.inference_mode():
        t = torch.ones(1, device=device)
        run(ops.add, a=t, b=t, c=t)
    for write in (lambda: run(ops.add, a=t, b=t, c=t), lambda: ops.scale_twice(t, 32)):
        with pytest.raises(RuntimeError, match=r"writes to `[cx]`. Inplace update to inference tensor outside"):
            write()
    assert (t.item(), ops.scaled(t, 2).item()) == (2, 4)


class Plain(torch.Tensor):
    pass


class Watching(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def test_parameters_and_plain_subclasses_work(ops, run, device):
    c = torch.zeros(1, device=device).as_subclass(Plain)
    with torch.device("meta"):  # a mode that sees every torch function
        run(ops.add, a=torch.nn.Parameter(torch.ones(1, device=device)), b=c, c=c)
    assert c.item() == 1


def fake():
    with FakeTensorMode():
        return torch.ones(2)


def freed():
    tensor = torch.empty(2**22)[-2:]  # its offset looks like an address
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "negative bit"),
        (lambda: torch._neg_view(torch.ones(2)), "negative bit"),
        (lambda: torch._efficientzerotensor(2), "no data"),
        (freed, "no data"),
        (fake, "FakeTensor"),
        (lambda: torch.ones(2).as_subclass(Watching), "__torch_function__"),
        (lambda: torch.ones(2).to_sparse(), "sparse_coo"),
        (lambda: torch.ones(2, device="meta"), "is on meta"),
    ],
)
def test_tensors_that_are_not_plain_memory_are_rejected(ops, run, make, message):
    t = torch.zeros(2)
    with pytest.raises(RuntimeError, match=f"add: `b` .*{message}"):
        run(ops.add, a=t, b=make(), c=t)


def test_a_tensor_inside_vmap_is_rejected(ops):
    with pytest.raises(RuntimeError, match="`x` has no data"):
        torch.vmap(lambda row: ops.scaled(row, 2))(torch.ones(2, 2))


@pytest.mark.cuda
def test_a_field_on_another_device_is_named(ops, run):
    y = torch.zeros(1, device="cuda")
    layers = [(torch.ones(1, device="cuda"), 1), (torch.ones(1), 1)]
    with pytest.raises(RuntimeError, match=r"`model.layers\[1\].weights` is on cpu .* cuda:0"):
        run(ops.evaluate, model=(0, layers, (0, 0, 0), ((0, 0), (0, 0)), 0), y=y)
    assert y.item() == 0
