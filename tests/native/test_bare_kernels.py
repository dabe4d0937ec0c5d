"""What runs on the CPU here is each kernel's C++ stand-in, called with the parameters that CUDA would get."""

import json
import subprocess

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from kbuild.testing import check


@pytest.fixture(scope="module")
def ops(built):
    return built.import_wheel("bare")


def test_a_kernel_is_an_operator(ops):
    check(ops.scale, torch.mul, torch.randn(30, 40), 2.5, gradients=False)
    check(ops.scale, torch.mul, torch.randn(0, 3), 2.5, gradients=False, opcheck=False)


def test_const_says_what_is_written(ops, device):
    assert "(Tensor x, Tensor(m1!) y, float by, Tensor[]? floats=None) -> ()" in str(ops.scale_into.op._schema)
    x, y = torch.ones(5, device=device), torch.zeros(5, device=device)
    ops.scale_into(x, y, 3)
    assert (y.tolist(), x._version, y._version) == ([3] * 5, 0, 1)


def test_the_raw_kernel_is_there_too(ops, device):
    x, y = torch.ones(5, device=device), torch.zeros(5, device=device)
    ops.kernels.scale(x=x, y=y, by=2, n=4).launchRaw(blockSize=(32, 1, 1), gridSize=(1, 1, 1))
    assert y.tolist() == [2, 2, 2, 2, 0]
    with pytest.raises(OverflowError, match="`n` is 2147483648, which does not fit int"):
        ops.kernels.scale(x=x, y=y, by=2, n=2**31)
    with pytest.raises(ValueError, match=r"`x\.grad` must be given"):
        ops.kernels.row_sums.bwd(x=x, y=(y, y), rows=5, columns=1, count=5).launchRaw((32, 1, 1), (1, 1, 1))


def test_tensors_that_a_pointer_would_misread_are_rejected(ops, device):
    x = torch.randn(4, 6, device=device)
    for view in (x.t(), x[:, :3], x[:1].expand(4, 6), x.flatten()[::2]):
        with pytest.raises(RuntimeError, match=r"`x` has shape .* must be contiguous"):
            ops.scale(view, 2)
    assert_close(ops.scale(x[1:3], 2), x[1:3] * 2)
    with pytest.raises(RuntimeError, match=r"`x` must have dtype torch\.float32, but has torch\.float64"):
        ops.scale(x.double(), 2)


def test_a_pointer_to_vectors_needs_their_alignment(ops, device):
    x = torch.arange(13.0, device=device)
    assert ops.sum_quads(x[4:12]).tolist() == [22, 38]
    with pytest.raises(RuntimeError, match="`quads` must be aligned to 16 bytes"):
        ops.sum_quads(x[1:])


def test_the_dtypes_of_pointers_to_structs(ops):
    assert ops.ignore.__doc__ == (
        "ignore(halves: TensorView<half>, points: TensorView<double>, mixed: TensorView<uint8_t>, "
        "anything: TensorView<uint8_t>, _4: int) -> None"
    )


def test_template_instances(ops, device):
    assert ops.lift4(torch.zeros(3, device=device)).tolist() == [4] * 3
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int16):
        x = torch.arange(300, device=device).remainder(50).to(dtype)
        assert_close(ops.lift(x), x + 2)
    with pytest.raises(RuntimeError, match=r"must have dtype torch\.float64 or"):
        ops.lift(torch.zeros(3, device=device))


def test_structs_vectors_and_defines_reach_the_kernel(ops, device):
    table = torch.tensor([6, 7], device=device)
    settings = ops.Settings(small=-1, colour=(2, 3, 4, 5), flag=True, table=table, weights=[[8, 9], [10, 11]], mode=200)
    expected = [-1, 2, 3, 4, 5, 1, 6, 7, 8, 9, 10, 11, 200, 12, 13, 14, 255, 1, 2, 4]
    assert ops.unpack(settings, (12, 13, 14), 255).tolist() == expected
    assert ops.unpack.op(*ops.unpack.arguments(settings, (12, 13, 14), 255)).tolist() == expected
    with pytest.raises(OverflowError, match=r"`settings\.small` is 40000"):
        ops.unpack(settings._replace(small=40000), (0, 0, 0), 0)
    with pytest.raises(RuntimeError, match=r"`settings\.table` must have dtype torch\.int64"):
        ops.unpack(settings._replace(table=table.int()), (0, 0, 0), 0)


def test_without_a_cpu_implementation(ops):
    assert ops.gpu_only(torch.empty(3, 4, device="meta"), 2).shape == (3, 4)
    with pytest.raises(RuntimeError, match="cannot run on cpu: `scale` is a CUDA kernel, and the manifest names no"):
        ops.gpu_only(torch.zeros(3), 2)


def test_an_exception_of_a_cpu_implementation_is_raised(ops):
    with pytest.raises(RuntimeError, match="scale: cannot scale 3 numbers by NaN"):
        ops.scale(torch.zeros(3), float("nan"))


def product(a, b, bias, by):
    return by * a * b + bias, a.exp()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_backward_kernel_gives_autograd(ops, device, dtype):
    a, b, bias = torch.randn(3, 4, 5, device=device, dtype=dtype)
    for wanted in ([a], [b], [a, b]):
        for used in ([0], [1], [0, 1]):  # the gradients of the others are absent
            gradients = []
            for function in (ops.product, ops.product.op, product):
                given = [each.clone().requires_grad_(any(each is one for one in wanted)) for each in (a, b)]
                outputs = function(*given, bias, 1.5)
                (sum(outputs[index].t()[1:].sum() for index in used) + 0 * sum(given).sum()).backward()
                gradients.append([each.grad for each in given])
            assert_close(gradients[:2], [gradients[2]] * 2)


def test_gradients_under_transforms(ops, device):
    x = torch.randn(3, 4, 5, device=device)
    check(ops.row_sums, lambda x: x.sum(1), x[0], devices=[device])  # its backward kernel has a grid of its own
    assert_close(
        torch.func.vmap(torch.func.grad(lambda x: ops.row_sums(x).square().sum()))(x), 2 * x.sum(2, True).expand_as(x)
    )


def test_no_derivative_is_dropped(ops):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="`x` requires grad, but its gradient would be lost: name a `backward`"):
        ops.scale(x, 2)
    with pytest.raises(RuntimeError, match="give its backward kernel a `grad_bias`"):
        ops.product(x, x, x, 2)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no forward derivative"):
        ops.row_sums(forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2)))


def test_slang_sits_in_the_same_module(ops, device):
    assert ops.halve(torch.ones(3, device=device)).tolist() == [0.5] * 3


@pytest.mark.cuda
def test_a_kernel_calls_what_slang_exports(ops):
    check(ops.cubes, lambda x: x**3, torch.randn(1000))


@pytest.mark.cuda
def test_kernels_made_by_macros(ops):
    assert (ops.fill_seven(300).tolist(), ops.fill_hidden(2).tolist()) == ([7] * 300, [9, 9])


@pytest.mark.cuda
def test_dynamic_shared_memory(ops):
    for size in (10, 15_000, 100):  # 60 kB is past the default limit, and within every GPU's
        x = torch.randn(size, device="cuda")
        assert_close(ops.reverse(x), x.flip(0))
    with pytest.raises(RuntimeError, match="asks for 4000000 bytes of dynamic shared memory, and the limit is"):
        ops.reverse(torch.zeros(10**6, device="cuda"))


@pytest.mark.cuda
def test_a_cuda_graph_captures_a_call(ops):
    x, graph = torch.ones(100, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.gpu_only(x, 3)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [6] * 100


def test_each_kernel_is_in_the_fatbin_under_the_name_that_is_loaded(built):
    (module,) = built.root.glob(".kbuild/modules/*")
    fatbins = b"".join(path.read_bytes() for path in module.glob("*.fatbin"))
    rows = [line for line in (module / "binding.cpp").read_text().splitlines() if "_fatbin, " in line]
    symbols = {row.split('"')[1] for row in rows}
    assert len(symbols) == 20
    assert [symbol for symbol in symbols if f".text.{symbol}\0".encode() not in fatbins] == []


def test_the_wheel_needs_only_glibc(built):
    assert "-abi3-manylinux_" in built.wheel.name
    (library,) = built.root.glob(".kbuild/modules/*/library.so")
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library], text=True)
    assert [line for line in undefined.splitlines() if " U _Z" in line or "cuda" in line] == []


def test_editors_get_commands_that_work(built):
    entries = json.loads((built.root / ".kbuild/compile_commands.json").read_text())
    assert sorted(entry["file"].rpartition("/")[2] for entry in entries) == ["forms.cu", "gradients.cu", "on_cpu.cpp"]
    for entry in entries:
        subprocess.run([*entry["arguments"], "-M", "-o", "listed.d"], cwd=entry["directory"], check=True)
