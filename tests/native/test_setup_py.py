"""What real setup.py files say: groups of sources, conditions, features, versions, packages and outside headers."""

import subprocess
import sys
import zipfile

import pytest
import tomli
from project.scratch import PACKAGE, clean_venv, environment, offline

from kbuild.diagnostics import UserError
from kbuild.manifest.project import read_project
from kbuild.package.setup_py.metadata import package_tables
from kbuild.plan.conditions import Choices
from kbuild.plan.source_scan import scan_sources
from kbuild.runtime.glue.hand_written import require_torch

# A module with none of torch's headers builds in a moment.
MODULE = """
    #include <Python.h>
    #define PASTE(a, b) a##b
    #define INIT(name) PASTE(PyInit_, name)
    PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() {
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "module"};
        PyObject* module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "value", VALUE);
        return module;
    }
    """


def unpacked(project):
    with zipfile.ZipFile(project.wheel) as wheel:
        wheel.extractall(site := project.root.with_name(f"site{len(list(project.root.parent.iterdir()))}"))
    return site


def test_groups_conditions_and_features_choose_what_is_built(empty):
    manifest = """
        [features]
        extra = false
        [modules._C]
        sources = ["*.cpp"]
        include-packages = { "headers>=2" = "headers/include" }
        libraries = ["cuda"]
        groups = [
            { when = { backend = "cuda" }, defines = { ON_GPU = 100 } },
            { when = { backend = "!cuda" }, defines = { ON_GPU = 0 } },
            { sources = "part.cpp", cxx-flags = "-DOWN=20" },
            { sources = "hopper.cu", when = { arch = ">=9.0" }, cuda-archs = "9.0a" },
            { sources = "ampere.cu", when = { arch = "8" } },
        ]
        [modules.extra]
        when = { feature = "extra" }
        sources = "module.cpp"
        defines = { VALUE = 7 }
        """
    empty.write(
        {
            "kbuild.toml": PACKAGE + manifest,
            "module.cpp": "#ifdef OWN\n#error\n#endif\n#ifndef VALUE\nint part();\n#define VALUE part()\n#endif"
            + MODULE,
            "part.cpp": "#include <outside.h>\nint part() { return ON_GPU + OWN + OUTSIDE; }",
            "hopper.cu": """
                #include <cuda.h>
                #if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
                #error
                #endif
                extern "C" int start_driver() { return cuInit(0); }
                """,
            "ampere.cu": "#error",
            "site/headers/include/outside.h": "#define OUTSIDE 3",
            "site/headers-2.1.dist-info/METADATA": "Name: headers\nVersion: 2.1\n",
        }
    )
    assert 'run `pip install "headers>=2"`' in empty.fail("build", "--arch", "9.0")
    options = {"PYTHONPATH": f"{environment()['PYTHONPATH']}:{empty.root / 'site'}"}
    ran = empty.build("--arch", "9.0", **options)
    assert "_C: compile hopper.cu" in ran and "extra: link" not in ran and "-abi3-manylinux_2_28_" in empty.wheel.name
    needed = subprocess.check_output(["readelf", "-d", unpacked(empty) / "my_kernels/lib-_C.abi3.so"], text=True)
    assert "[libcuda.so.1]" in needed

    empty.write({"kbuild.toml": PACKAGE + manifest.replace('libraries = ["cuda"]', "")})
    empty.build("--backend", "cpu", "--feature", "extra", **options)
    assert (empty.import_wheel(module="_C").value, empty.import_wheel(module="extra").value) == (23, 7)
    assert "did you mean `extra`" in empty.fail("build", "--no-feature", "extras")


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ('arch = "9.0"', True),
        ('arch = "8.0"', False),
        ('arch = "<9"', True),
        ('arch = "!>=10.0"', True),
        ('arch = [">=9.0", "!8"]', False),
        ('cuda-version = ">=12.10"', False),
        ('cuda-version = "12", feature = ["a", "!b"], backend = "cuda"', True),
        ('backend = "cpu"', False),
    ],
)
def test_a_condition(empty, when, holds):
    manifest = f'[features]\na = true\nb = true\n[modules.ops]\nsources = "a.cu"\nwhen = {{ {when} }}'
    project = read_project(empty.write({"kbuild.toml": PACKAGE + manifest, "a.cu": ""}).root)
    assert bool(project.selected(Choices(["cuda"], ["a"], [(8, 6), (9, 0)], [(12, 8)])).modules) == holds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('when = { feature = "fast" }', "there is no feature `fast`"),
        ('when = { arch = "sm_90" }', "`arch` cannot be compared with `sm_90`"),
        ('groups = [{ sources = "k.slang" }]', "a group has only CUDA and C++ sources"),
        ('groups = [{ abi = "torch" }]', "unknown key `abi`"),
        ('include-packages = { "a b" = "c" }', "`a b` is not a requirement"),
        ('[python]\npackages = ["absent"]', "there is no folder or Python file `absent`"),
        ('[python]\npackages = { torch = "." }', "cannot be installed as `torch`"),
        ('[python]\npackages = { up = ".." }', "lies outside the project"),
        ('[version]\nfile = "k.slang"', "`k.slang` has no version"),
        ("[version]\ngit = true", "git gives no version"),
    ],
)
def test_a_fault_in_these_keys_has_its_line(empty, text, message):
    manifest = f'{PACKAGE}[modules.ops]\nsources = "a.cu"\n{text}'
    with pytest.raises(UserError) as raised:
        read_project(empty.write({"kbuild.toml": manifest, "a.cu": "", "k.slang": "two words"}).root)
    assert any(message in each.message and each.span for each in raised.value.diagnostics)


def test_a_version_comes_from_git(empty):
    def version_after(*commands):
        for command in commands:
            git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *command.split()]
            subprocess.run(git, cwd=empty.root, check=True, capture_output=True)
        return read_project(empty.root).package.child("version").value

    empty.write({"pyproject.toml": '[project]\nname = "a"\ndynamic = ["version"]', "a.cu": ""})
    empty.write({"kbuild.toml": '[version]\ngit = true\n[modules.ops]\nsources = "a.cu"'})
    assert version_after("init", "commit --allow-empty -m first", "tag v1.2") == "1.2"
    assert version_after("commit --allow-empty -m second").startswith("1.2.post1+g")
    empty.write({"PKG-INFO": "Metadata-Version: 2.2\nVersion: 1.1\n"})  # as in an sdist
    assert version_after() == "1.1"


def test_a_pinned_module_checks_torchs_cuda(monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.14.1")
    monkeypatch.setattr("torch.version.cuda", "13.2")
    require_torch("a", exactly="2.14.1+cu130", cuda="13.0")
    for cuda, found in (("12.8", "CUDA 12.8"), (None, "no CUDA")):
        monkeypatch.setattr("torch.version.cuda", cuda)
        with pytest.raises(ImportError, match=rf"with CUDA 13\.0, but this torch has {found}"):
            require_torch("a", exactly="2.14.1+cu130", cuda="13.0")


SETUP = """
    import os, torch
    from setuptools import setup
    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    on_gpu = torch.cuda.is_available() and not os.getenv("ONLY_CPU")
    here = os.path.dirname(os.path.abspath(__file__))
    flags = {"cxx": ["-O2", "-std=c++14", "-I", here + "/include"],
             "nvcc": ["-gencode", "arch=compute_60,code=sm_60", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]}
    modules = [
        (CUDAExtension if on_gpu else CppExtension)(
            "inner.ops._C", ["module.cpp"] + ["gpu.cu", "gpu.cpp"] * on_gpu, include_dirs=["absent"],
            define_macros=[("VALUE", 1 + on_gpu), ("BOTH", None)], extra_compile_args=flags),
        CppExtension("outer", [here + "/module.cpp"], define_macros=[("VALUE", "3")]),
    ]
    setup(name="a-name", version=open("lib/first/version.txt").read().strip(), description='A "quoted"\\\\ one',
          packages=["inner", "inner.ops", "second"], package_dir={"": "lib", "inner": "lib/first"}, py_modules=["lone"],
          install_requires=["numpy"], entry_points={"console_scripts": ["run = lone:main"]}, scripts=["x"],
          ext_modules=modules, cmdclass={"build_ext": BuildExtension})
    """
USES = """
import inner.ops._C, lone, outer, second
assert (inner.ops._C.value, outer.value, inner.name, second.name, lone.name) == (1, 3, "first", "second", "lone")
"""


def test_a_manifest_from_setup_py_builds_and_installs(empty, tmp_path):
    empty.write({"setup.py": SETUP, "module.cpp": MODULE, "gpu.cu": "", "gpu.cpp": "#error", "include/a.h": ""})
    empty.write({"lib/first/version.txt": "2.5\n", "lib/first/__init__.py": "name = 'first'"})
    empty.write({"lib/second/__init__.py": "name = 'second'", "lib/lone.py": "name = 'lone'"})
    said = empty.run("init", "--from-setup-py").stdout
    for note in ("-std=c++14 is dropped", "architecture 6.0", "absent is not in", "`scripts`", "reads ONLY_CPU"):
        assert note in said
    manifest = tomli.loads((empty.root / "kbuild.toml").read_text())
    assert manifest["package"]["description"] == 'A "quoted"\\ one'
    assert (manifest["version"], manifest["build"]) == ({"file": "lib/first/version.txt"}, {"cuda-archs": ["9.0+PTX"]})
    assert manifest["modules"]["ops._C"] == {
        "sources": ["gpu.cu", "module.cpp"],
        "include-dirs": ["include"],
        "cxx-flags": ["-O2"],
        "defines": {"BOTH": True},
        "groups": [
            {"when": {"backend": "cuda"}, "sources": ["gpu.cpp"]},
            {"when": {"backend": "cuda"}, "defines": {"VALUE": "2"}},
            {"when": {"backend": "!cuda"}, "defines": {"VALUE": "1"}},
        ],
    }
    assert "never overwrites" in empty.fail("init", "--from-setup-py")

    empty.build("--backend", "cpu")
    assert empty.wheel.name.startswith("a_name-2.5-cp310-abi3-manylinux")
    subprocess.run([sys.executable, "-c", USES], cwd=unpacked(empty), check=True)

    python = clean_venv(tmp_path / "venv")
    develop = [python, "-m", "kbuild", "develop", "--no-deps", "--backend", "cpu", empty.root]
    subprocess.run(develop, env=offline(PYTHONPATH=environment()["PYTHONPATH"]), check=True)
    empty.write({"lib/second/__init__.py": "name = 'edited'"})
    subprocess.run([python, "-c", USES.replace('"second"', '"edited"')], cwd=tmp_path, env=offline(), check=True)


def test_setup_py_gives_what_pyproject_leaves_dynamic(empty):
    project = '[project]\nname = "a"\ndescription = "static"\ndynamic = ["version", "dependencies"]'
    empty.write({"pyproject.toml": project, "setup.py": ""})
    arguments = {"version": "1.5", "install_requires": ["numpy"], "description": "unused"}
    tables = package_tables(empty.root, arguments, ["a._C"], notes := [])
    assert tables["package"] == {"name": "a", "description": "static", "version": "1.5", "dependencies": ["numpy"]}
    assert "leaves dependencies, version to setup.py" in notes[0]


def test_only_a_source_that_may_want_them_gets_the_slow_headers(empty):
    sources = {
        "plain.cu": "#include <torch/types.h>\n#include <fstream>",
        "sorts.cu": '#include "outer.h"',
        "times.cpp": "auto began = std::chrono::steady_clock::now();",
    }
    empty.write({**sources, "outer.h": '#include "inner.h"', "inner.h": '#include "outer.h"\n#include <thrust/sort.h>'})
    uses = scan_sources([empty.root / name for name in sources], [])
    assert (uses.complex_numbers, uses.large_headers) == ({empty.root / "sorts.cu"}, {empty.root / "times.cpp"})
    assert uses.heavy == {empty.root / "sorts.cu"}


def test_a_python_package_under_another_name_is_not_silently_left_out(empty):
    manifest = PACKAGE + '[modules._C]\nsources = "module.cpp"\n'
    empty.write({"kbuild.toml": manifest, "module.cpp": MODULE, "other/__init__.py": "", "tests/__init__.py": ""})
    said = empty.run("check").stderr
    assert "other/ is not in the wheel" in said and "tests/" not in said
    assert "other" not in empty.write({"kbuild.toml": manifest + "[python]\npackages = []"}).run("check").stderr
