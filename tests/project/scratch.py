"""A project in a temporary folder, driven through the command line."""

import importlib.util
import json
import os
import site
import subprocess
import sys
import tempfile
import textwrap
import venv
import zipfile
from pathlib import Path

import torch

CHECKOUT = Path(__file__).resolve().parents[2]
KBUILD = [sys.executable, "-m", "kbuild"]
TOOLCHAIN_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "KBUILD_CUDA_VERSION", "MAX_JOBS", "FORCE_COLOR", "MAKEFLAGS")
TWINE_VARIABLES = [name for name in os.environ if name.startswith("TWINE_")]

PACKAGE = '[package]\nname = "my-kernels"\nversion = "1.0"\n'
CPU_ONLY = PACKAGE + '[build]\nbackends = ["cpu"]\n'
OPS = '[modules.ops]\nsources = ["kernels/*.slang"]\n'


def kernel(name="fill", value="1.0", before=""):
    return f"{before}\n[AutoPyBindCUDA][CUDAKernel]\nvoid {name}(TensorView<float> y)\n{{\n    y[0] = {value};\n}}\n"


def value_of(raw_kernel, device="cpu"):
    y = torch.zeros(1, device=device)
    raw_kernel(y=y).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
    return y.item()


def environment(**changes):
    """A change to None removes the variable."""
    inherited = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    merged = os.environ | dict.fromkeys(TOOLCHAIN_VARIABLES) | {"PYTHONPATH": ":".join([str(CHECKOUT), *inherited])}
    return {name: str(value) for name, value in (merged | changes).items() if value is not None}


def offline(**changes):
    """For installers: no index, no configuration, and no kbuild but what they install."""
    settings = dict.fromkeys(name for name in os.environ if name.startswith(("PIP_", "UV_")))
    return environment(**settings | {"PYTHONPATH": None, "PIP_CONFIG_FILE": os.devnull} | changes)


def pip(python, *arguments, **variables):
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir", *arguments]
    subprocess.run(command, env=offline(**variables), check=True)


def clean_venv(folder):
    """Gives its Python. It has links to this environment's packages other than kbuild."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    homes = [Path(torch.__file__).parents[1], *map(Path, site.getsitepackages())]
    for path in (path for home in homes for path in home.glob("*")):
        if "kbuild" not in path.name and path.suffix != ".pth" and not (packages / path.name).is_symlink():
            (packages / path.name).symlink_to(path)
    return folder / "bin/python"


class Scratch:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return self

    def script(self, name, body):
        self.write({name: f"#!/bin/sh\n{textwrap.dedent(body)}\n"})
        (self.root / name).chmod(0o755)
        return self.root / name

    def start(self, *arguments, cwd=".", **variables):
        return subprocess.Popen(
            [*KBUILD, *map(str, arguments)],
            cwd=self.root / cwd,
            env=environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=600)
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def fail(self, *arguments, **options):
        return self.run(*arguments, status=1, **options).stderr

    def build(self, *arguments, **options):
        """The steps that ran, with the reason for each."""
        result = json.loads(self.run("build", "--json", *arguments, **options).stdout)
        assert self.wheels == [Path(result["wheel"])]
        return {name: result["reasons"][name] for name in result["ran"]}

    @property
    def wheels(self):
        return sorted(self.root.glob("dist/*.whl"))

    @property
    def wheel(self):
        (only,) = self.wheels
        return only

    def import_wheel(self, package="my_kernels", module="ops"):
        """Under a name of its own, so that one process can import many builds."""
        home = Path(tempfile.mkdtemp(dir=self.root.parent, prefix="site_"))
        with zipfile.ZipFile(self.wheel) as wheel:
            wheel.extractall(home)
        spec = importlib.util.spec_from_file_location(home.name, home / package / "__init__.py")
        sys.modules[home.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[home.name])
        return importlib.import_module(f"{home.name}.{module}")
