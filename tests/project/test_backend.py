"""pip, uv and `build`, offline: isolated builds find only kbuild and what it depends on, so never torch."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from functools import partial

import pytest
import torch
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from project.scratch import CHECKOUT, CPU_ONLY, OPS, PACKAGE, Scratch, clean_venv, environment, kernel, offline, pip
from uv import find_uv_bin

from kbuild import backend
from kbuild.toolchain import cuda

BUILD_SYSTEM = '[build-system]\nrequires = ["kbuild"]\nbuild-backend = "kbuild.backend"\n'
SHOW = """if True:
    import my_kernels
    from my_kernels import ops
    import torch
    y = torch.zeros(1)
    ops.fill(y=y).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
    print(my_kernels.WORD, y.item())
"""
KEY = "-----BEGIN {0}-----\nMIIEvQIBADAN\n-----END {0}-----\n".format("PRIVATE KEY")


def repack(name, folder):
    """An installed distribution as a wheel again, and likewise all that it needs."""
    installed = importlib.metadata.distribution(name)
    (info,) = {file.parts[0] for file in installed.files if file.parts[0].endswith(".dist-info")}
    stem = info.removesuffix(".dist-info")
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name not in ("RECORD", "INSTALLER", "WHEEL"):
                wheel.write(file.locate(), file)
            elif file.name == "ninja":
                wheel.write(file.locate(), f"{stem}.data/scripts/ninja")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{each},,\n" for each in [*wheel.namelist(), f"{info}/RECORD"]))
    repack_needs(installed, folder)


def repack_needs(distribution, folder):
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            repack(needed.name, folder)


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheelhouse")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=CHECKOUT, check=True)
    (own,) = importlib.metadata.distributions(path=[str(next(folder.glob("*.whl")))])
    repack_needs(own, folder)
    return folder


def uv(wheelhouse, *arguments, cwd=None):
    """What it printed. Without a Python of its own, uv would take one from PATH."""
    settings = {"UV_FIND_LINKS": wheelhouse, "UV_CACHE_DIR": wheelhouse.parent / "uv", "UV_OFFLINE": 1}
    variables = offline(**settings, UV_PYTHON=sys.executable, XDG_CONFIG_HOME=wheelhouse, VIRTUAL_ENV=None)
    done = subprocess.run([find_uv_bin(), *arguments], cwd=cwd, env=variables, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture
def package(project):
    return project.write({"pyproject.toml": BUILD_SYSTEM, "src/my_kernels/__init__.py": "WORD = 'one'\n"})


def listed(sdist):
    with tarfile.open(sdist) as archive:
        return sorted(name.partition("/")[2] for name in archive.getnames())


def test_pip_builds_in_isolation(package, wheelhouse, tmp_path):
    python = clean_venv(tmp_path / "venv")
    pip(python, "install", "--no-deps", "--no-index", "--find-links", wheelhouse, package.root)
    assert not (package.root / "dist").exists()
    assert not any("for the" in name for name in package.build()), "the two builds share their objects"
    (installed,) = (tmp_path / "venv").glob("lib/*/site-packages/my_kernels/lib-ops.abi3.so")
    with zipfile.ZipFile(package.wheel) as wheel:
        assert installed.read_bytes() == wheel.read("my_kernels/lib-ops.abi3.so")


def test_an_sdist_builds_the_same_wheel_and_holds_no_secrets(package, wheelhouse, tmp_path):
    wanted = {
        "kbuild.toml": CPU_ONLY + OPS + 'include-dirs = ["shared", "empty"]\n',
        "kernels/fill.slang": kernel(value="base()", before="import lib;"),
        "shared/lib.slang": "float base() { return 3; }",
        **dict.fromkeys(["README.md", "Makefile", "tests/test_it.py", "native/fast.cuh"], ""),
    }
    unwanted = {
        ".gitignore": "*.log\nlocal/\n",
        "tests/.gitignore": "big.bin\n",
        "tests/innocent.txt": KEY,
        **dict.fromkeys([".env", "tests/.env", "tests/prod.env", "tests/id_rsa", "tests/credentials.json"], ""),
        **dict.fromkeys(["tests/run.log", "tests/big.bin", "local/a.h", "notes.txt", "env/pyvenv.cfg", "env/a.h"], ""),
    }
    package.write(wanted | unwanted)
    (package.root / "empty").mkdir()
    (package.root / "tests/link").symlink_to(package.root / ".env")
    variables = offline(UV_FIND_LINKS=wheelhouse, UV_CACHE_DIR=wheelhouse.parent / "uv", UV_OFFLINE=1, UV_NO_CONFIG=1)
    command = [sys.executable, "-m", "build", "--installer", "uv", "--outdir", tmp_path / "out", package.root]
    subprocess.run(command, env=variables, check=True)
    sdist = tmp_path / "out/my_kernels-1.0.tar.gz"
    added = ["empty", "shared", "PKG-INFO", "pyproject.toml", "src/my_kernels/__init__.py"]
    assert listed(sdist) == sorted([*wanted, *added])
    with tarfile.open(sdist) as archive:
        assert Metadata.from_email(archive.extractfile("my_kernels-1.0/PKG-INFO").read()).metadata_version >= "2.2"
    package.build()
    assert (tmp_path / "out" / package.wheel.name).read_bytes() == package.wheel.read_bytes()


def test_an_sdist_follows_the_repository_and_rejects_what_would_not_build(package, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(package.root)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    Scratch(tmp_path).write({".git/info/exclude": "local.py\n"})
    package.write({"src/my_kernels/local.py": ""})
    sdist = tmp_path / backend.build_sdist(str(tmp_path))
    assert "src/my_kernels/local.py" not in listed(sdist)
    assert "local.py is left out of the sdist: git ignores it" in capsys.readouterr().err
    before = sdist.read_bytes()
    (package.root / "kbuild.toml").touch()
    assert (tmp_path / backend.build_sdist(str(tmp_path))).read_bytes() == before

    Scratch(tmp_path).write({"outside.h": "", ".gitignore": "made.h\n", "project/kernels/made.h": ""})
    for header, reason in {"../../outside.h": "outside the project", "made.h": "git ignores it"}.items():
        package.write({"kernels/fill.slang": kernel(before=f'#include "{header}"')})
        with pytest.raises(SystemExit):
            backend.build_sdist(str(tmp_path))
        assert reason in capsys.readouterr().err


def test_requirements_and_settings(package, tmp_path, monkeypatch, capsys, wheelhouse):
    monkeypatch.chdir(package.root)
    monkeypatch.setattr(cuda, "candidates", list)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert backend.get_requires_for_build_wheel() == []
    for version, toolkit in {"": ["13.0"], "13.2": ["13.2"], "12": []}.items():
        required = backend.get_requires_for_build_wheel({"backend": ["cuda", "cpu"], "cuda-version": version.split()})
        assert required == [f"cuda-toolkit[nvcc,cccl]=={each}.*" for each in toolkit]
    with pytest.raises(SystemExit):
        backend.build_wheel(str(tmp_path), {"backends": "cpu"})
    assert "did you mean `backend`" in capsys.readouterr().err

    package.write({"kbuild.toml": CPU_ONLY + OPS + 'abi = "torch"\n'})
    assert backend.get_requires_for_build_wheel() == ["torch"]
    version = torch.__version__.partition("+")[0]
    folder = tmp_path / backend.prepare_metadata_for_build_wheel(str(tmp_path))
    assert folder.name == f"my_kernels-1.0+torch{version}.dist-info"
    metadata = importlib.metadata.Distribution.at(folder)
    assert (metadata.version, metadata.requires) == (f"1.0+torch{version}", [f"torch=={version}"])
    assert backend.build_sdist(str(tmp_path)) == "my_kernels-1.0.tar.gz"
    shutil.unpack_archive(tmp_path / "my_kernels-1.0.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path / "my_kernels-1.0")
    assert backend.prepare_metadata_for_build_wheel(str(tmp_path)) == "my_kernels-1.0.dist-info"


def test_a_wheel_leaves_out_secrets_that_git_ignores(package):
    package.write({"src/my_kernels/prod.env": "A=1", "src/my_kernels/tokens.json": "[]", ".gitignore": "*.env"}).build()
    with zipfile.ZipFile(package.wheel) as wheel:
        assert {"my_kernels/prod.env", "my_kernels/tokens.json"} & set(wheel.namelist()) == {"my_kernels/tokens.json"}


def test_a_private_key_never_gets_into_a_wheel(package):
    assert "src/my_kernels/a.txt holds a private key" in package.write({"src/my_kernels/a.txt": KEY}).fail("build")


def imported(python, with_kbuild=False):
    """Imports the package in a new process. Gives its word and its kernel's value, or else the error."""
    variables = environment() if with_kbuild else offline()
    done = subprocess.run([python, "-c", SHOW], cwd=python.parent, env=variables, capture_output=True, text=True)
    return done.stdout.strip() or done.stderr


def test_an_editable_install_never_runs_stale_code(package, wheelhouse, tmp_path):
    python = clean_venv(tmp_path / "venv")
    package.write({"kernels/fill.slang": kernel(value="V", before='#include "v.h"'), "kernels/v.h": "#define V 1"})
    pip(python, "install", "--no-deps", "--no-index", "--find-links", wheelhouse, "--editable", package.root)
    package.write({"src/my_kernels/__init__.py": "WORD = 'three'\n"})
    assert imported(python) == "three 1.0"

    package.write({"kernels/new.slang": ""})
    assert "out of date, since other files now match kernels/*.slang" in imported(python)
    package.write({"kernels/v.h": "#define V nope"})
    assert "out of date, since kernels/v.h changed: run `pip install -e" in imported(python)
    assert "ImportError: my_kernels is out of date, and did not build" in imported(python, with_kbuild=True)
    package.write({"kernels/v.h": "#define V 2"})
    assert imported(python, with_kbuild=True) == "three 2.0"
    package.run("clean")
    assert "its build is gone" in imported(python)


@pytest.fixture
def in_uv(package, wheelhouse, tmp_path):
    """Runs uv in a project whose pyproject.toml says no more than it must. Its `torch` leads to the real one."""
    (packages,) = clean_venv(tmp_path / "outside").parents[1].glob("lib/*/site-packages")
    with zipfile.ZipFile(wheelhouse / "torch-2.10-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch.pth", str(packages))
        wheel.writestr("torch-2.10.dist-info/METADATA", "Metadata-Version: 2.2\nName: torch\nVersion: 2.10\n")
        wheel.writestr("torch-2.10.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("torch-2.10.dist-info/RECORD", "")
    table = f'[project]\nname = "my-kernels"\nversion = "1.0"\nrequires-python = "=={platform.python_version()}"\n'
    package.write({"kbuild.toml": CPU_ONLY.removeprefix(PACKAGE) + OPS, "pyproject.toml": BUILD_SYSTEM + table})
    yield partial(uv, wheelhouse, cwd=package.root)
    (wheelhouse / "torch-2.10-py3-none-any.whl").unlink()


def append(path, text):
    path.write_text(path.read_text() + text)


def test_uv_runs_an_editable_project_without_kbuild_in_its_environment(package, in_uv):
    assert "run `uv add torch`" in in_uv("run", "python", "-c", SHOW)
    assert "+ torch==2.10" in in_uv("add", "torch")
    package.write({"kernels/fill.slang": kernel(value="nope")})
    assert "cannot find `nope`" in in_uv("run", "python", "-c", SHOW)
    package.write({"kernels/fill.slang": kernel(value="2.0")}).run("clean")
    assert "one 2.0" in in_uv("run", "python", "-c", SHOW)


def test_uv_never_keeps_a_stale_wheel(package, in_uv):
    pyproject = package.root / "pyproject.toml"
    append(pyproject, 'dynamic = ["dependencies"]\n')
    before = pyproject.read_bytes(), pyproject.stat().st_mtime_ns
    assert "+ torch==2.10" in in_uv("sync", "--no-editable")
    package.write({"kernels/fill.slang": kernel(value="2.0")})
    assert "one 2.0" in in_uv("run", "--no-editable", "python", "-I", "-c", SHOW)
    assert (pyproject.read_bytes(), pyproject.stat().st_mtime_ns) == before

    append(pyproject, '[tool.uv]\ncache-keys = ["*.toml", { file = "kernels/*" }, { file = "src/**/*.py" }]\n')
    assert "Built my-kernels" in in_uv("sync", "--no-editable")
    assert "Built" not in in_uv("sync", "--no-editable"), "these keys cover every input"


def test_under_uv_the_torch_abi_follows_the_lock_file(package, tmp_path, monkeypatch):
    forks = {"2.10.0": "python_version < '3'", "2.11.0+cu128": "python_version >= '3'"}
    entry = '[[package]]\nname = "torch"\nversion = "{}"\nresolution-markers = ["{}"]\n'
    package.write({"kbuild.toml": CPU_ONLY + OPS + 'abi = "torch"\n'})
    package.write({"uv.lock": "".join(entry.format(*fork) for fork in forks.items())})
    monkeypatch.chdir(package.root)
    monkeypatch.setenv("UV", find_uv_bin())
    assert backend.get_requires_for_build_editable() == ["torch", "torch==2.11.0"]
    assert backend.prepare_metadata_for_build_editable(str(tmp_path)) == "my_kernels-1.0.dist-info"


def test_develop_needs_no_pyproject(project, tmp_path):
    project.write({"kbuild.toml": CPU_ONLY + OPS.replace("ops", '"inner.ops"'), "my_kernels/inner/own.py": ""})
    python = clean_venv(tmp_path / "venv")
    command = [python, "-m", "kbuild", "develop", "--no-deps", project.root]
    subprocess.run(command, env=offline(PYTHONPATH=CHECKOUT, PIP_NO_INDEX=1), check=True)
    (origin,) = (tmp_path / "venv").glob("lib/*/site-packages/my_kernels-1.0.dist-info/direct_url.json")
    assert json.loads(origin.read_text()) == {"url": project.root.as_uri(), "dir_info": {"editable": True}}
    script = "import importlib.util as i, my_kernels.inner.own; print(i.find_spec('my_kernels.inner.ops').origin)"
    assert subprocess.check_output([python, "-I", "-c", script], text=True).startswith(f"{project.root}/.kbuild/")


def test_kbuild_from_git_starts_projects_that_name_its_commit(wheelhouse, tmp_path):
    site = tmp_path / "site"
    shutil.unpack_archive(next(wheelhouse.glob("kbuild-*.whl")), site, "zip")
    elsewhere, path = Scratch(tmp_path / "elsewhere"), f"{site}:{environment()['PYTHONPATH']}"
    elsewhere.run("init", "indexed", PYTHONPATH=path)
    assert 'requires = ["kbuild~=' in (elsewhere.root / "indexed/pyproject.toml").read_text()
    origin = {"url": "https://git.example/kbuild", "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    (next(site.glob("*.dist-info")) / "direct_url.json").write_text(json.dumps(origin))
    assert elsewhere.run("init", "cloned", "--ci", "gitlab", PYTHONPATH=path).stderr == ""
    for name in ("pyproject.toml", ".gitlab-ci.yml"):
        assert ' @ git+https://git.example/kbuild@abc123"' in (elsewhere.root / "cloned" / name).read_text()
