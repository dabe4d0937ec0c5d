"""One small kernel, as kbuild, slangtorch and apache-tvm-ffi each want it.

python peers.py TOOL FOLDER FACTOR [--derivative]    builds it in FOLDER, and prints the seconds after the imports
"""

import importlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

SLANG = """\
[AutoPyBindCUDA]
[CUDAKernel]
void add(TensorView<float> a, TensorView<float> b, TensorView<float> result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i < a.size(0))
        result[i] = a[i] + FACTOR * b[i];
}
"""

DIFFERENTIABLE = SLANG.replace("TensorView", "DiffTensorView").replace("[CUDAKernel]", "[CUDAKernel] [Differentiable]")
FUNCTION = "[Differentiable] float add(float a, float b) { return a + FACTOR * b; }\n"

MANIFEST = """\
[package]
name = "small"
version = "0.1.0"

[modules.ops]
sources = ["{}"]

[modules.ops.entry-points.add]
"""
LAUNCH = 'outputs = { result = "a.shape" }\nthreads = "a.shape[0]"\n'

CUDA = """\
__global__ void add_kernel(const float* a, const float* b, float* result, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) result[i] = a[i] + float(FACTOR) * b[i];
}

void add(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView result) {
    int n = a.size(0);
    auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(a.device().device_type, a.device().device_id));
    add_kernel<<<(n + 255) / 256, 256, 0, stream>>>(
        static_cast<float*>(a.data_ptr()), static_cast<float*>(b.data_ptr()),
        static_cast<float*>(result.data_ptr()), n);
}
"""

CPP = """\
void add(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView result) {
    auto x = static_cast<float*>(a.data_ptr()), y = static_cast<float*>(b.data_ptr());
    for (int i = 0; i < a.size(0); i++) static_cast<float*>(result.data_ptr())[i] = x[i] + y[i];
}
"""

MODULES = {"slangtorch": "slangtorch.slangtorch", "apache-tvm-ffi": "tvm_ffi.cpp"}


def installed() -> list[str]:
    return [tool for tool, module in MODULES.items() if importlib.util.find_spec(module.partition(".")[0])]


def write_project(folder: Path, factor: float = 1.0, derivative: bool = False) -> Path:
    """Returns the kernel's file. With a `derivative`, kbuild's project has a plain function in the kernel's place."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest = MANIFEST.format("function.slang") if derivative else MANIFEST.format("add.slang") + LAUNCH
    (folder / "kbuild.toml").write_text(manifest)
    for name, text in (("add", DIFFERENTIABLE if derivative else SLANG), ("function", FUNCTION)):
        (folder / f"{name}.slang").write_text(text.replace("FACTOR", str(factor)))
    return folder / "add.slang"


def import_peer(tool: str) -> ModuleType:
    """Sets up what it needs in order to build, with no compiler cache."""
    from kbuild.engine.probes import probe_afresh
    from kbuild.toolchain.cuda import find_nvcc
    from kbuild.toolchain.torch_install import find_torch

    torch = find_torch(probe_afresh)
    os.environ["CUDA_HOME"] = find_nvcc(probe_afresh, "--backend cpu").toolkit
    os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    importlib.import_module("torch.utils.cpp_extension")
    module = importlib.import_module(MODULES[tool])
    if tool == "slangtorch":
        # It needs cuSPARSE's headers, which torch brings, and insists on a C++ standard too old for newer torch.
        headers = [f"-I{folder}" for folder in torch.folder.parent.glob("nvidia/cu[0-9]*/include")]
        compile_as_told = module.jit_compile

        def compile_for_this_torch(*arguments: Any, **options: Any) -> Any:
            for key in ("extra_cflags", "extra_cuda_cflags"):
                options[key] = [flag.replace("c++17", f"c++{torch.standard}") for flag in options[key]]
            options["extra_cflags"] += headers
            return compile_as_told(*arguments, **options)

        module.jit_compile = compile_for_this_torch
    return module


def build(peer: ModuleType, folder: Path, factor: float = 1.0, device: str = "cuda", derivative: bool = False) -> Any:
    source = write_project(folder, factor, derivative)
    if peer.__name__ == MODULES["slangtorch"]:
        return peer.loadModule(str(source))
    text = {"cuda_sources": CUDA.replace("FACTOR", str(factor))} if device == "cuda" else {"cpp_sources": CPP}
    return peer.load_inline("small", **text, functions=["add"], build_directory=str(folder / "build"))


if __name__ == "__main__":
    imported = import_peer(sys.argv[1])
    began = time.perf_counter()
    build(imported, Path(sys.argv[2]), float(sys.argv[3]), derivative="--derivative" in sys.argv)
    print(time.perf_counter() - began)
