import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from project.scratch import CPU_ONLY, OPS, PACKAGE, value_of

from kbuild.diagnostics import UserError
from kbuild.engine import jobs
from kbuild.engine.probes import probe_afresh
from kbuild.engine.steps import Observer
from kbuild.toolchain import cuda
from kbuild.toolchain.archs import Arch, archs_for_gpus, choose_archs, gencode_flags, parse_archs
from kbuild.toolchain.cxx import python_headers
from kbuild.toolchain.torch_install import torch_cuda_version


def failing_compiler(tools, action):
    return tools.script("c++", f'case "$*" in *.cpu.cpp*) {action};; esac\nexec g++ "$@"')


def mock_toolkit(tools, name, version="13.0.1", newest_gcc=99):
    limits = f"#if __GNUC__ > {newest_gcc}\n#if (__clang_major__ >= 15) || (__clang_major__ < 3)"
    tools.write({f"{name}/bin/nvcc.profile": "", f"{name}/include/crt/host_config.h": limits})
    return tools.script(f"{name}/bin/nvcc", f"echo \"release 13.0, V{version} 'sm_80' 'sm_90'\"").parents[1]


@pytest.fixture
def bare_path(tools, monkeypatch):
    """A machine with a C++ compiler, and no nvcc but what a test gives it."""
    (tools.root / "bin").mkdir()
    (tools.root / "bin/g++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv("PATH", str(tools.root / "bin"))
    for name in (
        "CUDA_HOME",
        "CUDA_PATH",
        "CONDA_PREFIX",
        "CXX",
        "CUDAHOSTCXX",
        "NVCC_CCBIN",
        "KBUILD_CUDA_VERSION",
        "MAMBA_EXE",
        "CONDA_EXE",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not list(Path(path).glob("nvidia/cu*/bin/nvcc"))])
    monkeypatch.setattr(sys, "prefix", str(tools.root))
    monkeypatch.setattr(cuda, "USUAL_HOME", tools.root / "system")
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: None)
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(tools.root / "cache"))


def find(version=None):
    return cuda.find_or_install_nvcc(probe_afresh, "--backend cpu", version, Observer())


def test_toolkits_are_preferred_in_order_and_with_a_reason(tools, monkeypatch, bare_path):
    with pytest.raises(UserError, match="--backend cpu"):
        find()
    mock_toolkit(tools, "system", "13.1")
    assert (find().version, find().reason) == ("13.1", "it is in the usual place")
    monkeypatch.setenv("CONDA_PREFIX", str(mock_toolkit(tools, "conda", "13.2")))
    assert (find().version, find().reason) == ("13.2", "it is in the active conda environment")
    monkeypatch.syspath_prepend(mock_toolkit(tools, "site/nvidia/cu13", "13.3").parents[1])
    assert (find().version, find().reason) == ("13.3", "pip installed it here")
    monkeypatch.setenv("PATH", f"{mock_toolkit(tools, 'path', '13.4')}/bin", prepend=os.pathsep)
    assert (find().version, find().reason) == ("13.4", "it is on PATH")
    monkeypatch.setenv("CUDA_HOME", str(mock_toolkit(tools, "home", "13.5")))
    assert (find().version, find().reason) == ("13.5", "CUDA_HOME names it")


def test_torchs_major_version_is_preferred_unless_another_is_named(tools, monkeypatch, bare_path):
    assert torch_cuda_version() == torch.version.cuda
    for name, version in {"system": "13.0.1", "system-12.8": "12.8.9", "system-12.10": "12.10.1"}.items():
        mock_toolkit(tools, name, version)
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: "12.6")
    assert (find().version, find().reason) == (
        "12.10.1",
        "it is in the usual place, and torch is built for CUDA 12 too",
    )
    assert [find(version).version for version in ("13", "12.8")] == ["13.0.1", "12.8.9"]
    with pytest.raises(UserError, match=r"(?s)CUDA 12.1 was asked for.*has CUDA 12.10.1.*micromamba"):
        find("12.1")
    monkeypatch.setenv("CUDA_HOME", str(tools.root / "system"))
    assert find().version == "13.0.1"
    monkeypatch.setenv("KBUILD_CUDA_VERSION", "12.8")
    assert [find().version, find("13").version] == ["12.8.9", "13.0.1"]


def test_a_toolkit_before_12_is_passed_over_or_named(tools, monkeypatch, bare_path):
    monkeypatch.setenv("PATH", f"{mock_toolkit(tools, 'old', '11.8.89')}/bin", prepend=os.pathsep)
    too_old = r"old/bin/nvcc is nvcc 11.8.89, and kbuild needs 12.0 or later"
    with pytest.raises(UserError, match=too_old):
        find()
    mock_toolkit(tools, "system", "12.0.76")
    assert find().version == "12.0.76"
    monkeypatch.setenv("CUDA_HOME", str(tools.root / "old"))
    with pytest.raises(UserError, match=too_old):
        find()


def test_a_missing_version_is_installed_once_and_a_failure_leaves_nothing(tools, bare_path):
    toolkit = mock_toolkit(tools, "remote", "12.9.86")
    copy = f'/bin/cp -r {toolkit} "$4"'
    tools.script("bin/micromamba", f"{copy}; echo no network >&2; exit 1")
    with pytest.raises(UserError, match=r"cannot install CUDA 12: .* no network"):
        find("12")
    with pytest.raises(UserError, match="none was found"):
        find()
    tools.script("bin/micromamba", f'{copy}; echo "$*" >>{tools.root}/calls')
    assert [find("12").version, find("12.9").reason] == ["12.9.86", "kbuild installed it"]
    (call,) = (tools.root / "calls").read_text().splitlines()
    assert call.endswith("--override-channels --channel conda-forge cuda-nvcc=12")


def test_the_newest_of_the_installed_toolkits_is_preferred(tools, bare_path):
    for asked, version in (("12", "12.9.86"), ("12.4", "12.4.131")):
        toolkit = mock_toolkit(tools, f"remote{asked}", version)
        tools.script("bin/micromamba", f'/bin/cp -r {toolkit} "$4"')
        assert find(asked).version == version
    assert find("12").version == "12.9.86"


def test_ubuntus_toolkit_gets_a_compiler_that_it_takes(tools, monkeypatch, bare_path):
    """Its headers lie with the system's, and the default gcc of 24.04 is too new for it."""
    toolkit = mock_toolkit(tools, "system", "12.0.140", newest_gcc=7)
    monkeypatch.setattr(cuda, "DISTRIBUTION_HEADERS", (toolkit / "include").rename(tools.root / "include"))
    tools.script("system/bin/g++", "echo '#define __GNUC__ 7'; echo '#define __GNUC_MINOR__ 5'")
    assert (find().host.version, find().host.reason) == ("gcc 7.5", "it came with nvcc")


def test_a_clang_that_is_too_new_is_replaced_or_rejected(tools, monkeypatch, bare_path):
    mock_toolkit(tools, "system")
    macros = "; ".join(f"echo '#define __{name}__ 15'" for name in ("GNUC", "clang", "clang_major", "clang_minor"))
    monkeypatch.setenv("CXX", str(tools.script("clang++", macros)))
    assert find().host.program == str(tools.root / "bin/g++")
    monkeypatch.setenv("CUDAHOSTCXX", os.environ["CXX"])
    with pytest.raises(UserError, match="takes clang up to 14"):
        find()


def test_a_gcc_that_is_too_new_is_replaced_or_rejected(tools, bare_path):
    mock_toolkit(tools, "system", newest_gcc=7)
    with pytest.raises(UserError, match=r"takes gcc 7 to 7, but .*g\+\+ is gcc"):
        find()
    tools.script("bin/g++-7", "echo '#define __GNUC__ 7'; echo '#define __GNUC_MINOR__ 5'")
    assert find().host.version == "gcc 7.5"


def test_a_wrapper_script_is_seen_through(tools, monkeypatch, nvcc):
    monkeypatch.setenv("CUDA_HOME", str(tools.script("bin/nvcc", f"exec '{nvcc.program}' \"$@\"").parents[1]))
    assert (find().program, find().toolkit) == (str(tools.root / "bin/nvcc"), nvcc.toolkit)


def test_missing_python_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(UserError, match=r"python3\.\d+-dev"):
        python_headers()


def test_cuda_without_nvcc_fails_and_names_the_way_out(project, tools):
    project.write({"kbuild.toml": PACKAGE + OPS})
    assert "--backend cpu" in project.fail("build", CUDA_HOME=tools.root)
    assert project.wheels == []
    assert "--backend cpu" in project.run("doctor", status=1, CUDA_HOME=tools.root).stdout
    project.build("--backend", "cpu", CUDA_HOME=tools.root)


def test_architectures(nvcc, monkeypatch):
    nvcc = nvcc._replace(architectures=("100", "120", "61", "75", "80", "86", "90", "90a"))

    def chosen(archs):
        return " ".join(map(str, choose_archs(archs, nvcc)))

    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert chosen([]) == "7.5 8.0 9.0 10.0 12.0+PTX"
    assert chosen(parse_archs("12.0+PTX;9.0a Ampere 8.6")) == "8.0 8.6+PTX 9.0a 12.0+PTX"
    assert chosen(archs_for_gpus([Arch(8, 6), Arch(13, 0)], nvcc)) == "8.6 12.0+PTX"
    with pytest.raises(UserError, match="too old"):
        chosen(parse_archs("6.1"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    assert chosen([]) == "8.0 9.0"
    assert gencode_flags(parse_archs("9.0a+PTX")) == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90a,code=compute_90a",
    ]


def test_an_unknown_architecture_fails_before_anything_compiles(project):
    project.write({"kbuild.toml": PACKAGE + '[build]\ncuda-archs = ["8.0", "4.2"]\n' + OPS})
    said = project.fail("build")
    assert said.startswith("error: nvcc")
    assert "kbuild.toml:5:23" in said
    assert "9.0a" in said
    assert "did you mean `9.0`" in project.run("build", "--arch", "sm_90", status=2).stderr
    result = json.loads(project.run("build", "--json", "--arch", "9.0a", "--arch", "8.0+PTX").stdout)
    assert result["cuda_archs"] == ["8.0+PTX", "9.0a"]
    driver = {"12": 525, "13": 580}[result["cuda_version"][:2]]
    assert result["oldest_driver"] == driver
    assert f"(8.0+PTX, 9.0a; driver {driver} or later)" in project.run("build", "--arch", "9.0a 8.0+PTX").stdout


def test_a_cuda_version_is_checked_where_it_is_written(project, tools):
    assert "write one as 12 or 12.8" in project.run("build", "--cuda-version", "cu12", status=2).stderr
    said = project.write({"kbuild.toml": CPU_ONLY + 'cuda-version = "11.8"\n' + OPS}).fail("check")
    assert ("kbuild.toml:6:17" in said, "needs CUDA 12.0 or later" in said) == (True, True)


def test_doctor_compares_the_driver_with_the_toolkit(empty, tools):
    tools.script("bin/nvidia-smi", "echo 'NVIDIA H100, 9.0, 570.86.15'")
    variables = {"PATH": f"{tools.root}/bin:{os.environ['PATH']}", "CUDA_HOME": mock_toolkit(tools, "new", "13.0.1")}
    said = empty.run("doctor", **variables).stdout
    assert 'needs driver 580 or later; with cuda-version = "12" in [build], driver 525 or later' in said
    assert "driver 570 is too old for code from nvcc 13.0.1" in said
    assert "too old" not in empty.run("doctor", **variables | {"CUDA_HOME": mock_toolkit(tools, "old", "12.8")}).stdout


def test_jobs_are_capped_by_memory(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert jobs.available_memory() > 0
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(jobs, "available_memory", lambda: 8 << 30)
    assert [jobs.job_count(size << 30) for size in (1, 3, 100)] == [8, 2, 1]


def test_compiler_failures_are_explained(project, tools):
    assert "lack of memory" in project.fail("build", CXX=failing_compiler(tools, "kill -9 $$"))
    noise = r"printf 'warning: noise\nx: error: the first \377\nx: error: the second\n'; exit 1"
    said = project.fail("build", CXX=failing_compiler(tools, noise))
    assert "the first" in said
    assert "the second" not in said
    log = said.partition("the full log is in ")[2].strip()
    assert b"\xff\nx: error: the second" in (project.root / log).read_bytes()


def test_the_launcher_runs_every_compiler(project, tools, nvcc):
    launcher = tools.script("launch", f'echo "$*" >>\'{tools.root}/calls\'\nexec "$@"')
    manifest = PACKAGE + f'[build]\ncuda-archs = ["8.0"]\nlauncher = "{launcher}"\n' + OPS
    project.write({"kbuild.toml": manifest}).build()
    calls = (tools.root / "calls").read_text()
    assert "-fatbin" in calls
    assert ".cpu.cpp" in calls
    assert "`absent` is not on PATH" in project.write({"kbuild.toml": CPU_ONLY + 'launcher = "absent"\n' + OPS}).fail(
        "build"
    )


def test_the_torch_abi_pins_and_follows_its_torch(project, tools):
    project.write({"kbuild.toml": CPU_ONLY + OPS + 'abi = "torch"\n'}).build()
    python, version = f"cp3{sys.version_info.minor}", torch.__version__.partition("+")[0]
    assert project.wheel.name.startswith(f"my_kernels-1.0+torch{version}-{python}-{python}-linux_")
    assert value_of(project.import_wheel().fill) == 1
    assert project.build() == {}

    # Another torch, which has no headers: that the build fails shows that it went back to them.
    tools.write({"torch/__init__.py": "raise SystemExit", "torch/version.py": "__version__ = '9.0'"})
    (tools.root / "torch/lib").symlink_to(Path(torch.__file__).parent / "lib")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tools.root), prepend=os.pathsep)
        assert "torch runtime: compile torch.cpp" in project.fail("build")
