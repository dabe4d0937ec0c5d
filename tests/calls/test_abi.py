"""The runtime against the outside contracts that it spells out for itself."""

import ctypes
import re
import shutil
import subprocess

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kbuild import runtime
from kbuild.engine.probes import probe_afresh
from kbuild.runtime import glue
from kbuild.toolchain.torch_install import find_torch

SAME_LAYOUT = """
#include <ATen/dlpack.h>
#include <kbuild/common/host.h>
#include "dlpack.h"
using namespace kb::dlpack;
using kb::host::DType;
#define SAME(ours, our_field, theirs, their_field) \\
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field)); \\
    static_assert(sizeof(ours{}.our_field) == sizeof(theirs{}.their_field));
static_assert(major_version == DLPACK_MAJOR_VERSION && cpu == kDLCPU && cuda == kDLCUDA);
static_assert(sizeof(Tensor) == sizeof(DLTensor));
SAME(Tensor, data, DLTensor, data)
SAME(Tensor, device_type, DLTensor, device.device_type)
SAME(Tensor, device_id, DLTensor, device.device_id)
SAME(Tensor, ndim, DLTensor, ndim)
SAME(Tensor, code, DLTensor, dtype.code)
SAME(Tensor, bits, DLTensor, dtype.bits)
SAME(Tensor, shape, DLTensor, shape)
SAME(Tensor, strides, DLTensor, strides)
SAME(Tensor, byte_offset, DLTensor, byte_offset)
SAME(ExchangeApi, major, DLPackExchangeAPI, header.version.major)
SAME(ExchangeApi, prev_api, DLPackExchangeAPI, header.prev_api)
SAME(ExchangeApi, dltensor_from_py_object_no_sync, DLPackExchangeAPI, dltensor_from_py_object_no_sync)
SAME(ExchangeApi, current_work_stream, DLPackExchangeAPI, current_work_stream)
"""


def test_dlpack_declarations_match_the_real_header():
    folders = [runtime.INCLUDE_DIR, runtime.sources("stable")[0].parent, *find_torch(probe_afresh).include_dirs]
    command = ["g++", "-std=c++17", "-fsyntax-only", *(f"-I{folder}" for folder in folders), "-xc++", "-"]
    done = subprocess.run(command, input=SAME_LAYOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def stable_library(load_text):
    return load_text(
        "[CUDAKernel] [AutoPyBindCUDA] void put(TensorView<float> x, TensorView<float> y) { y[0] = x[0]; }",
        backends=["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"],
    ).__file__


def test_a_stable_extension_needs_only_an_old_libc(stable_library):
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", stable_library], text=True)
    assert not re.search(r"\b_Z|GLIBCXX|CXXABI|\bcu[A-Z]", symbols)
    assert all(int(minor) <= 28 for minor in re.findall(r"GLIBC_2\.(\d+)", symbols))


def test_what_dlpack_hides_is_seen_without_libtorchs_shortcuts(stable_library, tmp_path, monkeypatch, run):
    monkeypatch.setattr(glue.torch_internals, "native_functions", lambda: [0] * 5)
    monkeypatch.setattr(glue.torch_internals, "added_keys", lambda: (0, 0, "", 0))
    module, y = glue.open_module("copy", shutil.copy(stable_library, tmp_path)), torch.zeros(1)
    run(module.put, x=torch.ones(1), y=y)
    assert y.item() == 1
    with pytest.raises(RuntimeError, match="negative bit"):
        run(module.put, x=torch._neg_view(y), y=y)
    run(module.put, x=y, y=(computed := torch.ones(1, requires_grad=True) * 2))
    with pytest.raises(RuntimeError, match="put wrote to `y`"):
        computed.backward()
    with torch.inference_mode():
        run(module.put, x=y, y=(inferred := torch.zeros(1)))
    with pytest.raises(RuntimeError, match="inference tensor"):
        run(module.put, x=y, y=inferred)
    with pytest.raises(RuntimeError, match="entry point"):
        make_fx(lambda x: run(module.put, x=x, y=y))(y)
    freed = torch.ones(4)[2:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no data"):
        run(module.put, x=freed, y=y)


def test_the_torch_abi_rejects_another_torch():
    with pytest.raises(ImportError, match=f"built for torch 2.1.0, but this is torch {re.escape(torch.__version__)}"):
        glue.fill_module({"__name__": "package.ops", "__file__": "ops.py"}, "_ops.so", [], {"exactly": "2.1.0"}, {})


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_fatbins_architectures_are_read(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    targets = ["arch=compute_80,code=[sm_80,compute_80]", "arch=compute_90a,code=sm_90a"]
    subprocess.run(["nvcc", "-fatbin", *(f"-gencode={each}" for each in targets), "k.cu"], cwd=tmp_path, check=True)
    fatbin = ctypes.create_string_buffer((tmp_path / "k.fatbin").read_bytes())
    assert glue.driver.architectures(ctypes.addressof(fatbin)) == ["8.0+PTX", "9.0a"]
