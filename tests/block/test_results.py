"""Block text, interpreted, against the CPU back end."""

import math
from pathlib import Path

import pytest
import torch
from block.interpreter import Fault, kernels_in
from click.testing import CliRunner

import kbuild
from kbuild.cli import main

SOURCE = Path(__file__).with_name("kernels.slang")
SHAPES = {
    1: [(0,), (1,), (31,), (32,), (33,), (100,)],
    2: [(1, 1), (5, 13), (33, 2)],
    3: [(3, 5, 7), (2, 1, 17)],
    4: [(2, 3, 5, 7), (3, 1, 11, 2)],
}
F32 = torch.float32
MIXED = {"h": torch.half, "bytes": torch.uint8, "whole": torch.int32, "wide": torch.double, "big": torch.int64}

# Each kernel's rank, and its arguments by their names in Block: a dtype, a vector's length, or a scalar.
CASES = {
    "product": (1, {"a": F32, "b": F32, "result": F32}),
    "fill": (1, {"result": F32, "unused": F32}),
    "counted": (1, {"a": F32, "result": F32, "by": 2.5, "n": math.prod}),
    "nested": (2, {"a": F32, "b": F32, "value": F32, "slope": F32}),
    "swap": (1, {"a": F32, "b": F32}),
    "masked": (1, {"mask": torch.bool, "a": F32, "result": F32}),
    "returns": (1, {"a": F32, "result": F32}),
    "mixed": (3, {**MIXED, "flag": torch.bool}),
    "planes": (4, {"a": F32, "result": F32}),
    "flattened": (4, {"a": F32, "result": F32}),
    "primal": (1, {"a": F32, "result": F32}),
    "colours": (1, {"rgb": [3], "result": [2]}),
    "tables": (1, {"a": F32, "result": F32, "mode": 1}),
}


def emit(*options, status=0):
    result = CliRunner().invoke(main, ["emit", str(SOURCE), "--target", "block", *options], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def cpu():
    return kbuild.load(SOURCE, backends=["cpu"])


@pytest.fixture(scope="module")
def usual():
    return kernels_in(emit())


@pytest.fixture(scope="module")
def by_sevens():
    return kernels_in(emit("--block-size", "7"))


def argument(kind, shape):
    if isinstance(kind, list):
        return torch.randn(*shape, *kind)
    if not isinstance(kind, torch.dtype):
        return kind(shape) if callable(kind) else kind
    if kind is torch.bool:
        return torch.rand(shape) < 0.5
    return (torch.randn(shape) if kind.is_floating_point else torch.randint(-100, 100, shape)).to(kind)


def interpreted(kernel, arguments):
    copies = {name: value.clone() if torch.is_tensor(value) else value for name, value in arguments.items()}
    kernel.run({name: value.numpy() if torch.is_tensor(value) else value for name, value in copies.items()})
    return copies


def launch(name, bound, shape):
    """With threads to spare along every axis that the kernel uses."""
    if name in ("planes", "flattened"):
        shape = (shape[0] * shape[1], *shape[2:]) if name == "planes" else (math.prod(shape),)
    unused = (1,) * (3 - len(shape))
    bound.launchTotal((4,) * len(shape) + unused, (*(size + 1 for size in reversed(shape)), *unused))


@pytest.mark.parametrize("name", CASES)
def test_block_computes_what_the_cpu_does(name, cpu, usual, by_sevens):
    torch.manual_seed(0)
    rank, kinds = CASES[name]
    for shape in SHAPES[rank]:
        arguments = {parameter: argument(kind, shape) for parameter, kind in kinds.items()}
        results = [interpreted(kernels[name], arguments) for kernels in (usual, by_sevens)]
        launch(name, getattr(cpu, name)(**arguments), shape)
        torch.testing.assert_close(results, [arguments, arguments])


def test_members_of_structs_become_parameters(cpu, usual):
    names = ["param", "grad", "moments_of_0", "moments_of_1"]
    param, grad, mean, variance = tensors = torch.randn(4, 45).unbind()
    arguments = dict(zip(names, tensors, strict=True)) | {"hyper_rate": 0.1, "hyper_betas_0": 0.9, "hyper_betas_1": 0.8}
    results = interpreted(usual["adam"], arguments)
    launch("adam", cpu.adam(param=param, grad=grad, moments=([mean, variance],), hyper=(0.1, (0.9, 0.8))), (45,))
    torch.testing.assert_close(results, arguments)


def test_names_keep_clear_of_each_other(usual):
    x, y = torch.randn(2, 5)
    results = interpreted(usual["clashing"], {"N_": x, "a": torch.zeros(5), "a_flat_": y, "bs_N_": 2.0})
    torch.testing.assert_close(results["a"], x * y + 2)


def test_the_block_size_is_the_option_or_the_dispatch_or_32(usual, by_sevens):
    arguments = {name: torch.ones(100).numpy() for name in ("a", "b", "result")}
    assert usual["product"].run(arguments) == 2 * math.ceil(100 / 32)
    assert usual["dispatched"].run(arguments) == math.ceil(100 / 48)
    assert by_sevens["dispatched"].run(arguments) == math.ceil(100 / 7)
    assert (arguments["result"] == 2).all()


def test_only_what_is_loaded_gets_a_buffer(usual):
    expected = {"fill": [], "product": ["a", "b"], "returns": ["a"], "swap": ["a", "b"], "tables": ["a"]}
    expected["masked"] = ["mask", "a", "result"]  # what is not overwritten must be written back
    assert {name: [flat.removesuffix("_flat") for flat in usual[name].buffers] for name in expected} == expected
    assert usual["fill"].parameters == ["result"]


def test_derivative_kernels_are_left_out(usual):
    assert set(usual) == {*CASES, "adam", "clashing", "dispatched"}


def test_the_manuals_example_is_what_is_printed():
    manual = (Path(__file__).parents[2] / "docs/block.md").read_text(encoding="utf-8")
    assert f"```\n{emit('--kernel', 'product')}```" in manual


def test_sizes_can_be_given():
    text = emit("--kernel", "nested", "--dim", "5", "--dim", "13")
    assert "var N = 5\n    var H = 13\n    var NH = 65\n" in text
    with pytest.raises(Fault, match="not as declared"):
        interpreted(kernels_in(text)["nested"], {name: torch.ones(13, 5) for name in CASES["nested"][1]})
    assert "2, not 1" in emit("--kernel", "nested", "--dim", "5", status=1)


def test_wrong_options_are_explained():
    assert "did you mean `product`?" in emit("--kernel", "prodcut", status=1)
    emit("--block-size", "0", status=2)
    assert "need --target block" in emit("--block-size", "8", "--target", "cpu", status=2)


def test_the_interpreter_notices_missing_steps():
    text = emit("--kernel", "product")
    arguments = {"a": torch.randn(64), "b": torch.randn(64), "result": torch.zeros(64)}

    def result_without(line):
        assert line in text
        return interpreted(kernels_in(text.replace(line, ""))["product"], arguments)["result"]

    with pytest.raises(Fault, match="never filled"):
        result_without("dma_in(b_flat)")
    with pytest.raises(Fault, match="no buffer"):
        result_without("b_flat = {{bs_DPE}}")
    assert result_without("reshape(result_flat, result)").equal(arguments["result"])
    assert result_without("adjust_buffer(b_flat)").equal(arguments["a"] * arguments["b"][:32].repeat(2))
