import base64
import csv
import email
import hashlib
import math
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from project.scratch import CHECKOUT, CPU_ONLY, OPS, Scratch, clean_venv, environment, kernel, value_of

from kbuild import runtime

ARCH = ".".join(map(str, torch.cuda.get_device_capability())) if torch.cuda.is_available() else "8.0"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    parent = Scratch(tmp_path_factory.mktemp("wheel"))
    parent.run("init", "demo")
    demo = Scratch(parent.root / "demo")
    demo.build("--arch", ARCH)
    return demo


@pytest.fixture(scope="module")
def clean_python(demo):
    python = clean_venv(demo.root.parent / "venv")
    subprocess.run([python, "-I", "-m", "pip", "install", "-q", "--no-index", "--no-deps", demo.wheel], check=True)
    return python


def test_the_wheel_runs_without_kbuild_or_a_compiler(clean_python, device):
    script = f"""if True:
        import importlib.util, shutil
        assert importlib.util.find_spec("kbuild") is None
        assert not any(map(shutil.which, ("nvcc", "g++", "ninja")))
        from demo import ops
        import torch
        x = torch.randn(1000, device="{device}")
        torch.testing.assert_close(ops.gelu(x), torch.nn.functional.gelu(x, approximate="tanh"))
    """
    variables = environment(PATH=clean_python.parent, PYTHONPATH=None)
    subprocess.run([clean_python, "-c", script], cwd=clean_python.parent, env=variables, check=True)


def test_the_wheel_is_small_and_its_record_is_right(demo):
    assert demo.wheel.stat().st_size < 200_000
    assert parse_wheel_filename(demo.wheel.name)[3] <= set(sys_tags())
    with zipfile.ZipFile(demo.wheel) as wheel:
        *rows, own = csv.reader(wheel.read("demo-0.1.0.dist-info/RECORD").decode().splitlines())
        assert [row[0] for row in (*rows, own)] == wheel.namelist()
        for name, digest, size in rows:
            data = wheel.read(name)
            assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(data).digest()
            assert int(size) == len(data)


def test_the_library_needs_only_glibc_and_python(demo):
    (library,) = demo.root.glob(".kbuild/modules/*/library.so")
    said = subprocess.check_output(["objdump", "-pT", library], text=True)
    assert set(re.findall(r"NEEDED\s+(\w+)", said)) <= {"libc", "libm", "libdl", "ld"}
    unversioned = [line.split()[-1] for line in said.splitlines() if re.match(r"0+ {6}D. \*UND\*(?!.*GLIBC)", line)]
    assert unversioned
    assert [name for name in unversioned if not name.startswith(("Py", "_Py"))] == []
    newest = max(17, *map(int, re.findall(r"GLIBC_2\.(\d+)", said)))
    assert newest <= int(re.search(r"-cp310-abi3-manylinux_2_(\d+)_", demo.wheel.name)[1]) <= 28


def test_the_auditors_agree_with_the_tags(project):
    """Each of these functions has a version from after glibc 2.28."""
    pytest.importorskip("auditwheel")
    pytest.importorskip("abi3audit")
    value = "float(exp(x) + exp2(x) + log(x) + log2(x) + pow(x, x + 1.5) + fmod(x, 1.5)) + exp10(y[0]) + exp(y[0])"
    project.write({"kernels/fill.slang": kernel(value=value.replace("(x", "(double(y[0] + 2)").replace(" x ", " 2 "))})
    project.build()
    expected = math.exp(2) + 4 + math.log(2) + 1 + 2**3.5 + 0.5 + 1 + 1
    assert value_of(project.import_wheel().fill) == pytest.approx(expected)
    tag = project.wheel.stem.rpartition("-")[2]
    assert int(tag.split("_")[2]) <= 28
    said = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", project.wheel], text=True)
    assert f'consistent with the following platform tag: "{tag}"' in " ".join(said.split())
    subprocess.run([sys.executable, "-m", "abi3audit", "--strict", project.wheel], check=True)


def test_the_users_own_libraries_count_for_the_tags(project):
    project.write({"my_kernels/own.cpp": "void* f() { return new int; }"})
    subprocess.run(["g++", "-shared", "-fPIC", "own.cpp", "-o", "own.so"], cwd=project.root / "my_kernels", check=True)
    project.build()
    assert "-abi3-linux_" in project.wheel.name
    assert "serves one version" in project.write({"my_kernels/a.cpython-311-x86_64-linux-gnu.so": ""}).fail("build")


def test_the_users_package_and_metadata_go_in(project):
    manifest = """
        [package]
        name = "My.Kernels"
        version = "1.0-RC1"
        description = "Déjà vu"
        readme = "README.md"
        license = "MIT"
        license-files = ["LICEN*"]
        dependencies = ["numpy>=1"]
        scripts = { hello = "My_Kernels:main" }
    """
    package = dict.fromkeys(("__init__.py", "sub/données.txt", ".env", "__pycache__/a.pyc", ".git/config"), "")
    project.write({"kbuild.toml": manifest + OPS, "README.md": "One", "LICENSE": "terms"})
    project.write({f"src/My_Kernels/{name}": text for name, text in package.items()}).build("--backend", "cpu")
    assert list(project.write({"README.md": "Two"}).build("--backend", "cpu")) == [
        "write the metadata",
        "package the wheel",
    ]
    assert list(project.write({"src/My_Kernels/new.py": ""}).build("--backend", "cpu")) == ["package the wheel"]
    with zipfile.ZipFile(project.wheel) as wheel:
        names = {name.partition("/")[2] for name in wheel.namelist()}
        metadata = email.message_from_string(wheel.read("my_kernels-1.0rc1.dist-info/METADATA").decode())
    assert names == {
        *("__init__.py", "new.py", "sub/données.txt", "ops.py", "ops.pyi", "py.typed", "lib-ops.abi3.so"),
        *(f"_kbuild/{path.name}" for path in runtime.GLUE.glob("*.py")),
        *("METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE"),
    }
    assert (metadata["Summary"], metadata.get_payload()) == ("Déjà vu", "Two")
    assert metadata.get_all("Requires-Dist") == ["numpy>=1", "torch>=2.10"]
    assert metadata["Requires-Python"] == ">=3.10"


@pytest.mark.parametrize("name", ["ops.py", "ops/__init__.py", "_kbuild.py"])
def test_a_clash_with_a_generated_file_is_an_error(project, name):
    assert f"my_kernels/{name}" in project.write({f"my_kernels/{name}": ""}).fail("build")


def test_a_link_out_of_the_project_is_not_shipped(project, tools):
    project.write({"my_kernels/__init__.py": ""})
    (project.root / "my_kernels/data").symlink_to(tools.write({"private": ""}).root)
    assert "my_kernels/data is a link" in project.fail("build")


def test_variants_are_chosen_at_run_time(project):
    tables = 'defines = { A = 2 }\n[modules.ops.variants]\nA = [1, 2]\nB = ["10.0", 20]\n'
    project.write({"kbuild.toml": CPU_ONLY + OPS + tables, "kernels/fill.slang": kernel(value="A + B")}).build()
    ops = project.import_wheel()
    modules = [ops, ops.variant(A=1), ops.variant(B=20), ops.variant(A=1, B=20)]
    assert [value_of(module.fill) for module in modules] == [12, 11, 22, 21]


def test_a_module_in_a_subpackage_with_listed_variants(project):
    tables = "defines = { B = 20 }\nvariants = [{ A = 1, B = 10 }, { B = 20, A = 2 }]\n"
    manifest = CPU_ONLY + OPS.replace("ops", '"inner.most.ops"') + tables
    project.write({"kbuild.toml": manifest, "kernels/fill.slang": kernel(value="A + B")})
    project.write({"my_kernels/inner.py": ""})
    assert "`inner.most.ops` clashes with my_kernels/inner.py" in project.fail("check")
    (project.root / "my_kernels/inner.py").unlink()
    project.write({"my_kernels/inner/__init__.py": "from .most import ops\n"}).build()
    ops = project.import_wheel(module="inner").ops
    assert [value_of(module.fill) for module in (ops, ops.variant(A=1, B=10))] == [22, 11]
    with pytest.raises(ValueError, match="has no variant"):
        ops.variant(A=1)


def test_a_checked_wheel_raises_and_is_marked(project):
    project.write({"kernels/fill.slang": kernel(value="y[5]")}).build("--checked")
    assert project.wheel.name.startswith("my_kernels-1.0+checked-")
    with pytest.raises(IndexError, match=r"^kernels/fill\.slang:5"):
        value_of(project.import_wheel().fill)
    with zipfile.ZipFile(project.wheel) as wheel:
        assert not any(bytes(project.root) in wheel.read(name) for name in wheel.namelist())
    project.build()
    assert project.wheel.name.startswith("my_kernels-1.0-")


def test_the_sample_passes_its_tests(tmp_path):
    ignored = shutil.ignore_patterns(".kbuild", "dist", "pictures")
    shutil.copytree(CHECKOUT / "sample_project", tmp_path / "sample_project", ignore=ignored)
    project = Scratch(tmp_path / "sample_project")
    assert " passed" in project.run("test", "--arch", ARCH, KBUILD_CPU_VECTORS=None).stdout  # with every set of vectors


def test_kbuilds_own_wheel_holds_its_templates_and_runtime(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    elsewhere = Scratch(tmp_path / "elsewhere")
    installed_first = f"{tmp_path}/site:{environment()['PYTHONPATH']}"
    elsewhere.run("init", ".", PYTHONPATH=installed_first)
    elsewhere.build("--backend", "cpu", PYTHONPATH=installed_first)
    assert str(CHECKOUT / "kbuild") not in (elsewhere.root / ".kbuild/build.ninja").read_text()
