"""One wheel on the oldest and the newest Python and torch; and kbuild itself there, and under uv."""

import shutil
import sys

import pytest
from compatibility.tools import own_tests, run
from project.scratch import CHECKOUT, Scratch
from uv import find_uv_bin


@pytest.fixture(scope="session")
def projects(tmp_path_factory):
    """Each built once, by the Python that runs these tests."""
    folder = Scratch(tmp_path_factory.mktemp("projects"))
    for template in ("slang", "cuda"):
        folder.run("init", f"from_{template}", "--template", template)
    shutil.copytree(CHECKOUT / "sample_project", folder.root / "sample", ignore=shutil.ignore_patterns(".*", "dist"))
    built = list(map(Scratch, sorted(folder.root.iterdir())))
    for project in built:
        project.build()
    return built


def test_one_wheel_passes_its_tests(projects, python):
    run(find_uv_bin(), "pip", "install", "--python", python, *(project.wheel for project in projects))
    for project in projects:
        run(python, "-I", "-m", "pytest", "-q", "tests", cwd=project.root)


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    project = Scratch(shutil.copytree(CHECKOUT / "tests/native/portable", tmp_path_factory.mktemp("extension") / "it"))
    project.build("--arch", "8.0+PTX")
    return project


def test_one_wheel_of_an_extension_runs(extension, python):
    run(find_uv_bin(), "pip", "install", "--python", python, extension.wheel)
    script = """if True:
        import portable_cases, portable.on_cuda, portable.deep.stable, torch
        x = torch.arange(6.0).view(2, 3)
        assert torch.equal(portable_cases.operations(x)[0], x + x)
        assert torch.equal(torch.ops.portable_cases.twice(x), x * 2)
        assert torch.ops.on_stable_abi.sevens(x).sum() == 42
        try:
            portable_cases.fail(27, x)
        except RuntimeError as problem:
            assert str(problem).endswith("device string: nowhere"), problem
        """
    assert "Exception in aoti_torch" not in run(python, "-I", "-c", script)


def test_calls_and_operators(python):
    own_tests("tests/calls", "tests/operators", "-k", "not sanitisers", python=python)


def test_the_torch_abi(python, tmp_path):
    """Its CUDA sources need a toolkit of torch's major version, which the build installs if it must."""
    major = run(python, "-c", "import torch; print('CUDA', torch.version.cuda)").split("CUDA ")[-1].partition(".")[0]
    run(python, "-m", "kbuild", "init", tmp_path, "--name", "extension", "--template", "torch-extension")
    run(python, "-m", "kbuild", "test", tmp_path, "--arch", "8.0+PTX", "--cuda-version", major)


def test_a_new_project_under_uv(tmp_path):
    project = Scratch(tmp_path / "demo")
    project.run("init", ".")

    def uv(*arguments):
        return run(find_uv_bin(), *arguments, cwd=project.root, UV_PYTHON=sys.executable)

    assert "+ torch==" in uv("sync")
    assert "3 passed" in uv("run", "kbuild", "test")
    uv("run", "kbuild", "clean")
    assert "3 passed" in uv("run", "pytest")
    assert "demo-0.1.0-cp310-abi3-manylinux" in uv("build")
    shutil.rmtree(project.root / ".venv")
