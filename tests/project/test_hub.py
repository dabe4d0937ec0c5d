"""`kbuild build --format kernels`, loaded by Hugging Face's own library."""

import json
import platform
from pathlib import Path

import pytest
import torch
from kernels import Metadata, get_local_kernel
from project.scratch import CPU_ONLY, OPS, Scratch, kernel, value_of

from kbuild.package.hub.relative_imports import with_relative_imports

ARCH = "{}.{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "9.0"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "kernels"))


def build(project, *arguments):
    result = json.loads(project.run("build", "--format", "kernels", "--json", *arguments).stdout)
    return Path(result["kernels"]), result


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    project = Scratch(tmp_path_factory.mktemp("hub") / "Hub_Demo")
    project.run("init", ".", "--name", "Hub_Demo")
    return build(project, "--arch", ARCH)


def test_the_template_loads_and_differentiates(template, device):
    module = get_local_kernel(template[0], backend=device if device == "cpu" else None)
    x = torch.linspace(-4, 4, 100, device=device, requires_grad=True)
    y, expected = module.gelu(x), torch.nn.functional.gelu(x, approximate="tanh")
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, expected)))
    assert module.ops.gelu is module.gelu


def test_this_torch_finds_a_variant_with_the_right_metadata(template):
    folder, result = template
    cuda = {"12": ["cu120", "cu130"], "13": ["cu130"]}[result["cuda_version"][:2]]
    names = [f"torch-stable-abi210-{backend}-{platform.machine()}-linux" for backend in (*cuda, "cpu")]
    assert result["variants"] == names
    metadata = Metadata.read_from_file(folder / "build" / names[0] / "metadata.json")
    assert (str(metadata.name), metadata.version, metadata.backend.archs) == ("hub-demo", 0, [ARCH])
    assert get_local_kernel(folder).gelu(torch.zeros(1)).item() == 0


def test_a_package_that_imports_itself_loads_in_two_versions(project):
    own = {
        "my_kernels/__init__.py": "from my_kernels.inner.calls import fill\n",
        "my_kernels/inner/calls.py": "import os, my_kernels.ops\nfill = my_kernels.ops.fill\n",
        "dist/kernels/README.md": "a card",
        "kbuild.toml": CPU_ONLY.replace("[build]", 'dependencies = ["scipy", "torch"]\n[build]') + OPS,
    }
    folder, result = build(project.write(own))
    assert ["nor checks for scipy," in each["message"] for each in result["diagnostics"]] == [True]
    first = get_local_kernel(folder, backend="cpu")
    assert "up to date: dist/kernels for cpu" in project.run("build", "--format", "kernels").stdout
    build(project.write({"kernels/fill.slang": kernel(value="2.0")}))
    assert [value_of(each.fill) for each in (first, get_local_kernel(folder, backend="cpu"))] == [1, 2]
    assert project.wheels == []

    project.run("clean")
    assert [path.name for path in folder.iterdir()] == ["README.md"]
    build(project)
    project.write({"kbuild.toml": CPU_ONLY + OPS + 'abi = "torch"\n'})
    assert "`ops` uses the torch ABI" in project.fail("build", "--format", "kernels")
    assert list(folder.glob("build/*")) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from demo import a as b", "from .. import a as b"),
        ("é = 1; from demo.x import (\n    a,\n)  # why\nlast", "é = 1; from ..x import a  # why\n\n\nlast"),
        ("import demo.x as y", 'y = __import__(__name__.partition(".")[0] + ".x", fromlist=["__name__"])'),
        *((text, text) for text in ("import demos", "from .demo import a", "'from demo import a'", "from demo (")),
    ],
)
def test_only_a_packages_own_imports_change(before, after):
    assert with_relative_imports(before.encode(), "demo", depth=1).decode() == after
