"""Where a test's kernels run: the CPU, a GPU, or the emulated GPU. Each builds a wheel as a user would."""

import ctypes
import itertools
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from backends.harness import run_tool
from emulator.nvcc import KERNEL
from project.scratch import Scratch

from kbuild.runtime import INCLUDE_DIR

HERE = Path(__file__).parent
MANIFEST = """
package = {{ name = "{name}", version = "1" }}
build = {{ optimise = {optimise}, bounds-checks = {bounds_checks} }}
[modules.ops]
sources = "kernels.slang"
[modules.ops.entry-points]
{entry_points}
"""

_numbers = itertools.count()
_CAPSULE_NAME = b"dlpack_exchange_api"


class Launch(NamedTuple):
    kernel: str  # as in `square`, `square_bwd` or `square_backward`
    variant: str  # `plain` for the kernel as it was written

    @staticmethod
    def of(symbol):
        variant, _, rest = symbol.partition("kb_")
        return Launch(rest.partition("_cuda_")[2] or rest, variant.rstrip("_") or "plain")


FOLD = Launch("fold_replicas", "plain")  # the runtime's own kernel, which may follow a variant


class Hardware:
    def __init__(self, device, folder):
        self.device = device
        self.folder = folder
        self.modules = {}

    def build(self, source, entry_points="", optimise=True, architecture=None, bounds_checks=True):
        """The module for this Slang text. `entry_points` is the inside of the manifest's table.

        Only the emulator heeds `architecture`.
        """
        key = source, entry_points, optimise, architecture, bounds_checks
        if key not in self.modules:
            name = f"kernels_{next(_numbers)}"
            flags = {"optimise": str(optimise).lower(), "bounds_checks": str(bounds_checks).lower()}
            manifest = MANIFEST.format(name=name, entry_points=entry_points, **flags)
            project = Scratch(self.folder / name).write({"kbuild.toml": manifest, "kernels.slang": source})
            self.modules[key] = self._build(project, name, architecture)
        return self.modules[key]

    def _build(self, project, name, architecture):
        if self.device == "cpu":
            project.build("--backend", "cpu")
        else:
            project.build("--backend", "cuda", "--arch", "{}.{}".format(*torch.cuda.get_device_capability()))
        return project.import_wheel(name)

    @contextmanager
    def watching(self, seed=0):
        """Only the emulator can tell what ran."""
        yield None


class Emulator(Hardware):
    """Its modules take CPU tensors, and run their CUDA code on them."""

    def __init__(self, folder):
        super().__init__("cpu", folder)
        self.compiled = {}
        library = folder / "libemulator.so"
        flags = ["-std=c++17", "-O2", "-fPIC", "-shared", "-Wall", "-Wl,-Bsymbolic", "-fno-semantic-interposition"]
        # A fortified longjmp refuses to change stacks, and so would a shadow stack.
        flags += ["-U_FORTIFY_SOURCE", "-fcf-protection=none", f"-I{INCLUDE_DIR}", f"-I{INCLUDE_DIR.parent / 'src'}"]
        run_tool("g++", *flags, HERE / "driver.cpp", "-o", library)
        self.driver = ctypes.CDLL(str(library))
        self.driver.emulator_take_launches.restype = ctypes.c_char_p
        self.toolkit = Scratch(folder / "toolkit").write({"bin/nvcc.profile": ""})
        command = shlex.join(map(str, [sys.executable, "-I", "-S", HERE / "nvcc.py", library]))
        self.toolkit.script("bin/nvcc", f'exec {command} "$@"')

    def _build(self, project, name, architecture):
        project.build("--backend", "cuda", "--arch", architecture or "9.0", CUDA_HOME=self.toolkit.root)
        # An extension keeps what it finds in torch when it is imported, and its wheel has its own copy of the glue.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", self._exchange_table())
            patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
            patch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", _garbage, raising=False)
            module = project.import_wheel(name)
        glue = sys.modules[f"{module.__package__}._kbuild"]
        glue.driver._driver = lambda: self.driver
        glue.driver.torch = SimpleNamespace(cuda=_SmallGpu)
        text = "".join(path.read_text() for path in project.root.rglob("*.cu"))
        self.compiled[module] = {Launch.of(symbol) for _, symbol in KERNEL.findall(text)}
        return module

    def _exchange_table(self):
        pointer, name, capsule = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
        unwrap = ctypes.PYFUNCTYPE(pointer, capsule, name)(("PyCapsule_GetPointer", ctypes.pythonapi))
        wrap = ctypes.PYFUNCTYPE(capsule, pointer, name, pointer)(("PyCapsule_New", ctypes.pythonapi))
        emulated = ctypes.PYFUNCTYPE(pointer, pointer)(("emulator_exchange_table", self.driver))
        return wrap(emulated(unwrap(torch.Tensor.__dlpack_c_exchange_api__, _CAPSULE_NAME)), _CAPSULE_NAME, None)

    @contextmanager
    def watching(self, seed=0):
        """Gives a list, which holds the launches once the `with` ends. `seed` decides the order of the threads."""
        launches = []
        self.driver.emulator_take_launches()
        self.driver.emulator_seed(seed)
        try:
            yield launches
        finally:
            self.driver.emulator_seed(0)
        launches += map(Launch.of, self.driver.emulator_take_launches().decode().split())

    def possible_launches(self, module):
        """One for each kernel and variant that was compiled."""
        return self.compiled[module]


class _SmallGpu:
    """So few blocks fit on it that a persistent one runs many iterations."""

    def get_device_properties(device):
        return SimpleNamespace(multi_processor_count=3)

    def get_device_capability(device):
        return 9, 0

    def get_device_name(device):
        return "the emulator"


def _garbage(shape, strides, dtype):
    """A new tensor, in which whatever stays unwritten shows."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor.untyped_storage().fill_(1 if dtype is torch.bool else 0xFF)
    return tensor
