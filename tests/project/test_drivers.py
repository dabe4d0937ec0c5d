"""What a driver that is too old is told. The drivers here are stand-ins that refuse to load anything."""

import ctypes
import zipfile

import pytest
import torch
from project.scratch import OPS, PACKAGE, Scratch, kernel

import kbuild
from kbuild import loading
from kbuild.runtime.glue import driver
from kbuild.toolchain.archs import Arch
from kbuild.toolchain.cuda_versions import major_of, oldest_driver

FATBIN_MAGIC = bytes.fromhex("50ed55ba")
NO_BINARY_FOR_GPU, UNSUPPORTED_PTX_VERSION = 209, 222


class RefusingDriver:
    def __init__(self, cuda_major, status):
        self.version, self.status = cuda_major * 1000 + 80, status

    def cuDriverGetVersion(self, result):
        result._obj.value = self.version

    def __getattr__(self, name):
        return lambda *arguments: self.status if "Load" in name else 0


@pytest.fixture
def install_driver(monkeypatch, tools):
    def install(cuda_major, status=NO_BINARY_FOR_GPU):
        monkeypatch.setattr(driver, "_driver", lambda: RefusingDriver(cuda_major, status))
        monkeypatch.setattr(driver, "_primary_context", lambda device: None)
        monkeypatch.setattr(driver, "_DRIVER_RELEASE", tools.write({"version": "470.86\n"}).root / "version")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a new GPU")

    return install


@pytest.fixture(scope="module")
def why_not_loaded(tmp_path_factory):
    """Has the glue load the fatbin of a wheel's library."""
    project = Scratch(tmp_path_factory.mktemp("drivers"))
    project.write({"kbuild.toml": PACKAGE + OPS, "kernels/fill.slang": kernel()})
    project.build("--backend", "cuda", "--arch", "8.0+PTX")
    with zipfile.ZipFile(project.wheel) as wheel:
        library = ctypes.create_string_buffer(wheel.read("my_kernels/lib-ops.abi3.so"))

    def load():
        with pytest.raises(RuntimeError) as raised:
            driver.load_kernel(
                "fill", ctypes.addressof(library) + library.raw.index(FATBIN_MAGIC), "fill", 0, 0, 0, 0, 0
            )
        return str(raised.value)

    return load


def test_an_old_driver_is_blamed_and_not_the_architecture(why_not_loaded, install_driver, nvcc):
    older = major_of(nvcc.version) - 1
    install_driver(older)
    said = why_not_loaded()
    assert f"CUDA {nvcc.version.rpartition('.')[0]}, whose code needs driver {oldest_driver(nvcc.version)}" in said
    assert f"driver, 470.86, is for CUDA {older}.8" in said
    assert (f'cuda-version = "{older}"' in said, "architecture" in said) == (True, False)


def test_a_driver_of_the_same_major_version_lacks_only_machine_code(why_not_loaded, install_driver, nvcc):
    install_driver(major_of(nvcc.version))
    assert why_not_loaded().endswith('of architecture 12.0: add "12.0" to cuda-archs')
    install_driver(major_of(nvcc.version), UNSUPPORTED_PTX_VERSION)
    assert "its PTX needs a driver for CUDA" in why_not_loaded()


def test_load_says_so_before_it_builds(install_driver, nvcc, tools, monkeypatch, capsys):
    install_driver(major_of(nvcc.version) - 1)
    monkeypatch.setattr(loading, "visible_gpus", lambda: [Arch(9, 0)])
    with pytest.raises(kbuild.UserError, match=r"whose code needs driver \d+ or later.*KBUILD_CUDA_VERSION="):
        kbuild.load(tools.write({"fill.slang": kernel()}).root / "fill.slang", verbose=True)
    assert capsys.readouterr().err == ""
