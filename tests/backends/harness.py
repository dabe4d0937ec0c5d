"""Compiles and launches hand-built IR with the real compilers, and with nothing of kbuild but its device emitters."""

import ctypes
import shutil
import struct
import subprocess

import pytest
import torch

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Region, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.verifier import verify
from kbuild.compiler.lowering.program import Program
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import device_code
from kbuild.runtime import INCLUDE_DIR

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CPU_FLAGS = ["-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fPIC", "-Werror"]


def new_kernel(name, **tensors):
    """A builder, and the kernel's parameters: a tensor of each given element type."""
    parameters = [Value(types.tensor(element), parameter) for parameter, element in tensors.items()]
    return Builder(Function(name, Region(*parameters), kind=FunctionKind.KERNEL, exported=True)), *parameters


def element(builder, tensor, *indices):
    return builder.value(ops.TENSOR_ELEMENT, tensor, *(builder.cast(index, types.UINT) for index in indices))


def thread_rank(builder):
    x, y = (builder.value(ops.THREAD_INDEX, attribute=axis) for axis in (0, 1))
    return builder.add(builder.mul(y, builder.value(ops.BLOCK_SIZE, attribute=0)), x)


def module_of(*builders):
    for builder in builders:
        builder.close(builder.function.body, ops.RETURN)
    module = Module(reachable(builder.function for builder in builders))
    verify(module)
    return module


def code_for(device, module, **options):
    return device_code(Program(module, Options(**{"bounds_checks": False} | options)), device, "test")


def run_tool(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and not done.stderr, done.stderr[:4000]
    return done.stdout


def nvcc(text, folder, *flags, arch="sm_75"):
    """Compile CUDA text, which must give no warning."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc on PATH")
    source, fatbin = folder / "kernels.cu", folder / "kernels.fatbin"
    source.write_text(text)
    run_tool("nvcc", "-fatbin", "-std=c++17", f"-arch={arch}", f"-I{INCLUDE_DIR}", *flags, source, "-o", fatbin)
    return fatbin.read_bytes()


def _view(tensor):
    absent = types.MAX_RANK - tensor.ndim
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return struct.pack(
        "13q2i", tensor.data_ptr(), *tensor.shape, *[1] * absent, *strides, *[0] * absent, tensor.ndim, 0
    )


class Compiled:
    def __init__(self, module, device, folder, cpu_level="-O1"):
        self.device = device
        code = code_for(device, module)
        self.symbols = {kernel.name: entry.symbol for kernel, entry in code.kernels.items()}
        if device == "cpu":
            source, library = folder / "kernels.cpp", folder / "kernels.so"
            source.write_text(code.text)
            # Linked as C, to show that nothing of libstdc++ is needed.
            link = ["-shared", "-Wl,--no-undefined", "-lm"]
            run_tool("gcc", "-std=c++17", cpu_level, *CPU_FLAGS, f"-I{INCLUDE_DIR}", source, *link, "-o", library)
            self.library = ctypes.CDLL(str(library))
        else:
            torch.zeros(1, device="cuda")  # makes torch's context current
            self.library, self.module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            fatbin = nvcc(code.text, folder, arch="sm_{}{}".format(*torch.cuda.get_device_capability()))
            assert self.library.cuModuleLoadData(ctypes.byref(self.module), fatbin) == 0

    def launch(self, name, *tensors, block=(1, 1, 1), blocks=1):
        """Give what the tensors hold afterwards."""
        tensors = [tensor.to(self.device, copy=True) for tensor in tensors]
        launch = self._launch_cpu if self.device == "cpu" else self._launch_cuda
        launch(self.symbols[name], [_view(tensor) for tensor in tensors], block, blocks)
        return [tensor.cpu() for tensor in tensors]

    def _launch_cpu(self, symbol, views, block, blocks):
        arguments, fault = ctypes.create_string_buffer(b"".join(views)), ctypes.create_string_buffer(128)
        launch = struct.pack("P6I2P8x", ctypes.addressof(arguments), blocks, 1, 1, *block, ctypes.addressof(fault), 0)
        self.library[symbol](launch, ctypes.c_int64(0), ctypes.c_int64(blocks))

    def _launch_cuda(self, symbol, views, block, blocks):
        function, parameters = ctypes.c_void_p(), (ctypes.c_char_p * len(views))(*views)
        assert self.library.cuModuleGetFunction(ctypes.byref(function), self.module, symbol.encode()) == 0
        torch.cuda.synchronize()
        assert self.library.cuLaunchKernel(function, blocks, 1, 1, *block, 0, None, parameters, None) == 0
        torch.cuda.synchronize()
