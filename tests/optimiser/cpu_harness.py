"""Compiles a module for the CPU as a build does, and calls each form of a kernel directly, so none is skipped."""

import ctypes
import math
import mmap
import os
import shlex
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.harness import _view, code_for, run_tool

from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import MODULE_PASSES, read_program, run_passes
from kbuild.runtime import INCLUDE_DIR
from kbuild.toolchain.processors import (
    INSTRUCTION_SETS,
    VECTOR_FLAGS,
    machine_flags,
    own_machine,
    runnable_instruction_sets,
)

VECTORS = list(runnable_instruction_sets())
needs_vectors = pytest.mark.skipif(not VECTORS, reason="needs AVX2 or NEON")
ABSENT = bytes(len(_view(torch.zeros(1))))


def from_slang(path):
    return run_passes(read_program(path, Options(), Files(path.parent)), MODULE_PASSES).module


class Forms:
    """`scalar`, and one for each instruction set that this machine has."""

    def __init__(self, module, folder, *flags):
        self.code = code_for("cpu", module)
        self.symbols = {kernel.name: entry.symbol for kernel, entry in self.code.kernels.items()}
        source = folder / "kernels.cpp"
        source.write_text(self.code.text)
        common = ["-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-Werror"]
        common += [*flags, f"-I{INCLUDE_DIR}", "-fPIC", "-shared", source]
        self.libraries = {}
        for form in ("scalar", *VECTORS):
            own = ["-O1"] if form == "scalar" else [*VECTOR_FLAGS, *INSTRUCTION_SETS[form]]
            run_tool(
                *shlex.split(os.environ.get("CXX", "g++")),
                *machine_flags(own_machine()),
                *own,
                *common,
                "-o",
                folder / f"{form}.so",
            )
            self.libraries[form] = ctypes.CDLL(str(folder / f"{form}.so"))

    def launch(self, form, name, arguments, block, grid=(1, 1, 1), workers=1):
        """Arguments are tensors, or None for an absent gradient. False if the form declines the launch."""
        record = ctypes.create_string_buffer(b"".join(ABSENT if each is None else _view(each) for each in arguments))
        fault, count = ctypes.create_string_buffer(128), math.prod(grid)
        next_block = ctypes.c_int64(workers)
        queue = ctypes.create_string_buffer(struct.pack("P3q", ctypes.addressof(next_block), count, 1, workers))
        shared = form != "scalar" and 1 < workers <= count
        addresses = ctypes.addressof(fault), ctypes.addressof(queue) if shared else 0
        launch = struct.pack("P6I2P8x", ctypes.addressof(record), *grid, *block, *addresses)
        function = self.libraries[form][("" if form == "scalar" else f"{form}_") + self.symbols[name]]
        function.argtypes, function.restype = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64], ctypes.c_bool
        if not shared:
            return function(launch, 0, count) or form == "scalar"
        with ThreadPoolExecutor(workers) as pool:
            return all(pool.map(lambda worker: function(launch, worker, worker + 1), range(workers)))


def fenced(tensor, at_end):
    """A contiguous copy that touches a page which cannot be read or written."""
    size = tensor.numel() * tensor.element_size()
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for start in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + start), mmap.PAGESIZE, 0) == 0
    return pages[mmap.PAGESIZE + (inner - size) * at_end :][:size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
