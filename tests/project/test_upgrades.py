"""What the first release made keeps working. first_release/ has projects from its `kbuild init`: never edit them."""

import inspect
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from project.scratch import CHECKOUT, Scratch, environment

from kbuild import loading
from kbuild.package import editable

FIRST_RELEASE = "c3f5f3d"
ARCH = "{}.{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "9.0"

TOGETHER = """if True:
    import importlib, sys, torch
    device, *names = sys.argv[1:]
    first, second = (importlib.import_module(f"{name}.ops").gelu for name in names)
    def check(model):
        x = torch.linspace(-4, 4, 100, device=device, requires_grad=True)
        y, expected = model(x), x
        for _ in range(2):
            expected = torch.nn.functional.gelu(expected, approximate="tanh")
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))
    check(lambda x: second(first(x)))
    check(torch.compile(lambda x: first(second(x)), fullgraph=True, backend="aot_eager"))
"""


def copy_of(template, folder):
    return Scratch(shutil.copytree(Path(__file__).with_name("first_release") / template, folder))


@pytest.mark.parametrize("template", ["slang", "cuda"])
def test_a_project_of_the_first_release_builds_and_passes_its_tests(template, tmp_path):
    done = copy_of(template, tmp_path / "project").run("test", "--arch", ARCH)
    assert ("3 passed" in done.stdout, "warning:" in done.stderr) == (True, False)


@pytest.fixture(scope="module")
def both_wheels(tmp_path_factory):
    """A folder with the package `first_slang` from the first release, and `current` from this one."""
    folder = tmp_path_factory.mktemp("releases")
    archive = ["git", "archive", "--output", folder / "first.zip", FIRST_RELEASE, "kbuild"]
    if subprocess.run(archive, cwd=CHECKOUT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(folder / "first.zip", folder / "first")
    old, new = copy_of("slang", folder / "old"), Scratch(folder / "new")
    new.run("init", ".", "--name", "current")
    options = ["--arch", ARCH] if torch.cuda.is_available() else ["--backend", "cpu"]
    old.build(*options, PYTHONPATH=folder / "first", KBUILD_CPU_VECTORS=None)  # it does not know NEON
    new.build(*options)
    for project in (old, new):
        with zipfile.ZipFile(project.wheel) as wheel:
            wheel.extractall(folder / "site")
    glue = "_kbuild/driver.py"
    assert (folder / "site/first_slang" / glue).read_bytes() != (folder / "site/current" / glue).read_bytes()
    return folder / "site"


@pytest.mark.parametrize("order", [("first_slang", "current"), ("current", "first_slang")], ids=" then ".join)
def test_wheels_of_the_first_release_and_of_this_one_share_a_process(both_wheels, order, device):
    command = [sys.executable, "-c", TOGETHER, device, *order]
    subprocess.run(command, cwd=both_wheels, env=environment(PYTHONPATH=None), check=True)


def test_the_names_that_saved_pickles_and_installed_hooks_use_still_exist():
    assert pickle.loads(b"ckbuild.build.loading\nload_pickled\n.") is loading.load_pickled
    assert list(inspect.signature(editable.rebuild).parameters) == ["package", "root", "folder", "options"]
