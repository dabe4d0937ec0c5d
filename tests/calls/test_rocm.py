"""ROCm's torch, which calls AMD's GPUs `cuda`. This torch is made to say what that one does."""

import shutil

import pytest
import torch
from project.scratch import CHECKOUT, PACKAGE, Scratch
from torch._subclasses import FakeTensorMode

from kbuild.runtime import glue


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.43482-0f2d60242")
    monkeypatch.setattr(torch.version, "cuda", None)
    for name, answer in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


def test_cpu_tensors_work_and_are_the_default(ops, rocm, tmp_path):
    module = glue.open_module("copy", shutil.copy(ops.__file__, tmp_path))
    assert module.scaled(torch.ones(3), 2).tolist() == [2, 2, 2]
    assert module.ones(3).device.type == "cpu"
    assert glue.bridge.default_device(has_cuda_code=True) == glue.bridge.CPU


def test_load_builds_for_the_cpu(rocm, load_text, run):
    module = load_text("[CUDAKernel] [AutoPyBindCUDA] void put(TensorView<float> y) { y[0] = 7; }")
    run(module.put, y=(y := torch.zeros(1)))
    assert y.item() == 7


def test_a_tensor_on_an_amd_gpu_is_called_that(monkeypatch):
    with FakeTensorMode():
        tensor = torch.empty(1, device="cuda")
    monkeypatch.setattr(torch.version, "hip", "6.4.43482")
    with pytest.raises(RuntimeError, match=r"put: `y` is on an AMD GPU, which ROCm's torch calls cuda:0.*\.cpu\(\)"):
        glue.errors.bad_tensor("put", "y", tensor, 0x2002, True)


def test_doctor_says_what_runs(tmp_path):
    version = "__version__ = '2.10.0+rocm6.4'\ncuda: Optional[str] = None\nhip: Optional[str] = '6.4.43482-0f2d60242'\n"
    libraries = {f"site/torch/lib/lib{name}.so": "" for name in ("c10", "torch", "torch_cpu", "torch_python")}
    manifest = PACKAGE + '[build]\nbackends = ["cpu"]\n[modules.ops]\nsources = ["ops.slang"]\n'
    folder = Scratch(tmp_path).write({"kbuild.toml": manifest, "ops.slang": ""})
    folder.write({"site/torch/__init__.py": "", "site/torch/version.py": version, **libraries})
    path = f"{tmp_path / 'site'}:{CHECKOUT}"
    assert "built for ROCm" in folder.run("doctor", PYTHONPATH=path).stdout
