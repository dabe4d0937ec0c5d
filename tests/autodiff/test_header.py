"""`kbuild emit --target header`, as hand-written CUDA uses it."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from autodiff.harness import KERNELS

from kbuild import UserError
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_header
from kbuild.engine.probes import probe_afresh
from kbuild.toolchain.cuda import find_nvcc

SHAPES = (KERNELS / "shapes.slang").read_text()
OTHER = '[CudaDeviceExport] float max(float v) { __intrinsic_asm "max($0, 4.0f)"; }'
OTHER += '[CudaDeviceExport] void say(float v) { printf("%f", v); }'


def header(folder, text, stem="shapes"):
    (folder / f"{stem}.slang").write_text(text)
    return compile_header(folder / f"{stem}.slang", Options(), Files(folder)).text


@pytest.fixture(scope="module")
def nvcc(tmp_path_factory):
    """Runs in a folder that has the headers, with none of kbuild's on the include path."""
    folder = tmp_path_factory.mktemp("headers")
    command = [sys.executable, "-m", "kbuild", "emit", str(KERNELS / "shapes.slang"), "--target", "header"]
    for name in ("shapes.cuh", "copy_of_shapes.cuh"):
        (folder / name).write_bytes(subprocess.check_output(command))
    (folder / "other.cuh").write_text(header(folder, OTHER, "other"))
    toolkit = Path(find_nvcc(probe_afresh, "").toolkit)

    def run(*arguments):
        flags = ["-std=c++20", "-arch=sm_80", "-I.", f"-L{toolkit / 'lib'}", "-Xcompiler=-fPIC", "-Werror=all-warnings"]
        done = subprocess.run([toolkit / "bin/nvcc", *flags, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return folder

    return run


@pytest.fixture(scope="module")
def library(nvcc):
    """Two files that both include the headers. The second also has torch's types, and kbuild's own runtime."""
    from kbuild.runtime import INCLUDE_DIR

    beside = [f"-I{INCLUDE_DIR}", "-isystem", Path(torch.__file__).parent / "include"]
    beside += ["-include=c10/util/Half.h", "-include=kbuild/common/half.h", "-D__CUDA_NO_HALF_CONVERSIONS__"]
    for name, flags in (("first", []), ("second", beside)):
        nvcc(
            "-dc", KERNELS / "uses_shapes.cu", f"-DKERNEL={name}_kernel", f"-DLAUNCH={name}", *flags, "-o", f"{name}.o"
        )
    return nvcc("-shared", "first.o", "second.o", "-o", "both.so") / "both.so"


def test_headers_compile_and_link_together(library):
    assert b"second_kernel" in library.read_bytes()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["first", "second"])
def test_exported_functions_and_derivatives_run(library, name):
    tensors = [torch.arange(4.0).cuda(), torch.zeros(4).cuda(), torch.zeros(19).cuda()]
    torch.cuda.synchronize()
    getattr(ctypes.CDLL(str(library)), name)(*(ctypes.c_void_p(each.data_ptr()) for each in tensors))
    assert tensors[2].tolist() == pytest.approx([1, 10, 496, 3, 2, -5, -4, 3, 3, 1, 40, 40, 36, 9, 6, 1.5, 6, 4, 8192])


def test_signatures_stay_as_the_source_grows(tmp_path):
    def signatures(text):
        return {line for line in header(tmp_path, text).splitlines() if line.startswith("static KB_FUNCTION")}

    before = signatures(SHAPES)
    assert "static KB_FUNCTION void gap(float a, float& d_a, float b, float d_result) {" in before
    assert before < signatures("[CudaDeviceExport] [Differentiable] double gap(double a) { return a * a; }\n" + SHAPES)


def test_a_derivative_that_cannot_be_made_is_deleted_with_its_reason(tmp_path):
    lines = header(tmp_path, SHAPES).splitlines()
    (at,) = [index for index, line in enumerate(lines) if line.endswith("= delete;")]
    assert "swapped(" in lines[at]
    assert "has no forward derivative" in lines[at - 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("static int calls;\n[CudaDeviceExport] int next() { return calls++; }", "`static` variable"),
        ("struct Odd { float a; float4 b; }\n[CudaDeviceExport] float f(Odd* p) { return p->a; }", "pad differently"),
        ("enum E { A }; [CudaDeviceExport] void f(E e) {}\n[CudaDeviceExport] void f(int e) {}", "two functions"),
        (
            "float g(float v) { return v; }\n[CudaDeviceExport] [Differentiable] float f(float v) { return g(v); }",
            "lost",
        ),
    ],
)
def test_what_cannot_be_exported(tmp_path, text, message):
    with pytest.raises(UserError, match=f"shapes.slang:2:.*{message}"):
        header(tmp_path, text)
