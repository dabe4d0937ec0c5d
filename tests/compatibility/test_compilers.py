"""Builds with the oldest and the newest nvcc, and with clang."""

import json

import pytest
from compatibility.tools import own_tests
from project.scratch import CHECKOUT, PACKAGE, Scratch

# Between them, they use every variant that the optimiser makes, and all of the runtime's headers.
KERNELS = [
    *sorted((CHECKOUT / "benchmarks/workloads").glob("*.slang")),
    *(CHECKOUT / "tests" / name for name in ("optimiser/cuda_kernels.slang", "backends/kernels/cooperation.slang")),
    *(CHECKOUT / "tests" / name for name in ("calls/kernels.slang", "autodiff/kernels/views.slang")),
]


def passes_its_tests(template, folder, variables):
    project = Scratch(folder / "demo")
    project.run("init", ".", "--template", template)
    built = json.loads(project.run("build", "--json", **variables).stdout)
    assert (built["diagnostics"], "-manylinux_2_17_" in built["wheel"]) == ([], True)
    project.run("test", **variables)


@pytest.mark.parametrize("template", ["slang", "cuda"])
def test_a_template_with_nvcc(toolkit, template, tmp_path):
    passes_its_tests(template, tmp_path, toolkit)


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["optimised", "checked"])
def test_nvcc_compiles_what_kbuild_writes(toolkit, options, tmp_path):
    modules = [f"[modules.module_{index}]\nsources = [{json.dumps(str(path))}]\n" for index, path in enumerate(KERNELS)]
    project = Scratch(tmp_path).write({"kbuild.toml": PACKAGE + "".join(modules)})
    project.build("--backend", "cuda", "--arch", "7.5", "--arch", "9.0", *options, **toolkit)


def test_nvcc_describes_bare_kernels(toolkit):
    own_tests("tests/native/test_bare_kernels.py", **toolkit)


@pytest.mark.parametrize("template", ["slang", "cuda"])
def test_a_template_with_clang(clang, template, tmp_path):
    passes_its_tests(template, tmp_path, clang)


def test_cpu_kernels_with_clang(clang):
    vectorised = sorted(CHECKOUT.glob("tests/optimiser/test_cpu_*.py"))
    own_tests(*vectorised, "tests/backends/test_cooperation.py", "tests/native/test_bare_kernels.py", **clang)
