"""`__target_switch`, `__intrinsic_asm` and `__requirePrelude`."""

import re

import pytest
import torch
from backends.harness import nvcc

import kbuild

ONE = {"blockSize": (1, 1, 1), "gridSize": (1, 1, 1)}
CALLER = "\n[AutoPyBindCUDA][CUDAKernel] void k(TensorView<float> y) { y[0] = f(y[0]); }"


@pytest.fixture(scope="module")
def module(kernels):
    return kbuild.load(kernels / "escapes.slang")


def test_each_target_takes_its_own_arm(module, device):
    y = torch.zeros(1, dtype=torch.int32, device=device)
    module.portable(y=y).launchRaw(**ONE)
    assert y.item() == {"cuda": 32, "cpu": 1}[device]


@pytest.mark.cuda
def test_cuda_text(module):
    x, y = torch.arange(6.0, device="cuda").view(2, 3), torch.zeros(10, device="cuda")
    module.cudaOnly(x=x, y=y).launchRaw(**ONE)
    assert y.tolist() == [7, 2, 6, 11, 4, 5, 24, 5, 15, 18]


def test_a_kernel_with_cuda_text_says_why_the_cpu_cannot_run_it(module):
    with pytest.raises(RuntimeError, match=r"cudaOnly.*escapes.slang:\d+: this `__target_switch` has no `cpp`"):
        module.cudaOnly(x=torch.zeros(2, 3), y=torch.zeros(10)).launchRaw(**ONE)


def test_cuda_text_compiles_with_each_prelude_once(emit, kernels, tmp_path):
    text = emit(kernels / "escapes.slang")
    assert text.count("escapes.cuh") == 1
    assert "repeated<7, int>" in text
    assert "cuda_bf16" not in text
    assert nvcc(text, tmp_path, f"-I{kernels}")


def test_cpu_text(load_text):
    source = 'float f(float x) { __target_switch { case cpp: __intrinsic_asm "cbrtf($0)"; } }' + CALLER
    y = torch.tensor([8.0])
    load_text(source).k(y=y).launchRaw(**ONE)
    assert y.item() == 2


def test_nvcc_names_the_users_line(emit, tmp_path):
    text = emit('float f(float x)\n{\n    __intrinsic_asm "no_such_function($0)";\n}' + CALLER)
    with pytest.raises(AssertionError, match=r'source.slang\(3\): error: identifier "no_such_function"'):
        nvcc(text, tmp_path)


@pytest.mark.parametrize(("placeholder", "problem"), [("$1", "refers to nothing"), ("$Q", "is not supported")])
def test_bad_placeholders_are_located(emit, placeholder, problem):
    with pytest.raises(kbuild.UserError, match=rf"source.slang:2:\d+: error: `{re.escape(placeholder)}` {problem}"):
        emit(f'float f(float x) {{\n__intrinsic_asm "{placeholder}"; }}' + CALLER)


def test_text_in_a_host_function_is_cpp(load_text):
    module = load_text("""
        float grown(float x) { __intrinsic_asm "expm1($0)"; }
        int width() { __target_switch { case cuda: return 32; case cpp: __intrinsic_asm "int(sizeof(short)) / 2"; } }
        [TorchEntryPoint] float total(float x) { return grown(x) + width(); }
    """)
    assert module.total(1.0) == pytest.approx(torch.e)
