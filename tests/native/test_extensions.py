"""Extensions under the torch ABI, whose headers are compiled once, into the cache.

They use the lightest of those headers. test_portable.py builds a source with the heavy ones.
"""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from project.scratch import Scratch, environment

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

PRECOMPILE = "precompile torch's headers"

USES = """
import pickle, sys
from legacy import _C  # before torch
import torch

assert (_C.written_in_c(), _C.greeting(), _C.Counter().count) == (3, "a, b", 5)
assert pickle.loads(pickle.dumps(_C.Counter)) is _C.Counter
assert torch.ops.legacy_by_hand.successor(1) == 2
assert {"ones", "Counter"} <= set(_C.__all__)
assert str(torch.ops.legacy.ones.default._schema) == "legacy::ones(SymInt n) -> Tensor"
if torch.cuda.is_available():
    x = _C.ones(10)
    assert _C.sum_of_doubles(x.data_ptr(), 10) == 20

import outside, outside_core
assert outside.answer is outside_core.answer and outside.answer() == 42
from outside import only_operators
assert torch.ops.outside.answer() == 43
"""

OUTSIDE = {
    "kbuild.toml": """
        [package]
        name = "outside"
        version = "1.0"

        [modules.outside_core]
        abi = "torch"
        top-level = true
        sources = ["core.cpp"]

        [modules.only_operators]
        abi = "torch"
        sources = ["operators.cpp"]
        """,
    "outside/__init__.py": "from outside_core import answer",
    "common.h": "#pragma once\n#include <torch/csrc/stable/library.h>\n",
    "core.cpp": """
        #include <Python.h>
        static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(42); }
        static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "outside_core", nullptr, -1, methods};
        extern "C" PyObject* PyInit_outside_core() { return PyModule_Create(&definition); }
        """,
    "operators.cpp": """
        #include "common.h"
        STABLE_TORCH_LIBRARY(outside, library) { library.def("answer() -> int"); }
        STABLE_TORCH_LIBRARY_IMPL(outside, CompositeExplicitAutograd, library) {
            library.impl("answer", [](StableIValue* stack, uint64_t, uint64_t) { stack[0] = 43; });
        }
        """,
}


def test_extensions_build_unchanged_and_share_precompiled_headers(tmp_path, arch):
    options = {"MAX_JOBS": 2}  # with more sources than jobs, they wait for the headers
    legacy = Scratch(shutil.copytree(Path(__file__).with_name("extension"), tmp_path / "legacy"))
    legacy.write(dict.fromkeys(["csrc/second.cpp", "csrc/third.cpp"], OUTSIDE["common.h"].removeprefix("#pragma once")))
    assert PRECOMPILE in legacy.build(*arch, **options)
    assert legacy.build(*arch, **options) == {}
    outside = Scratch(tmp_path / "outside").write(OUTSIDE)
    ran = outside.build(*arch, **options)
    assert PRECOMPILE not in ran
    assert not any("runtime: compile" in name for name in ran)
    (listing,) = outside.root.glob(".kbuild/modules/*/operators_*.o.d")
    assert "headeronly" not in listing.read_text()  # so gcc did take the precompiled form

    for project in (legacy, outside):
        with zipfile.ZipFile(project.wheel) as wheel:
            wheel.extractall(tmp_path / "site")
    subprocess.run([sys.executable, "-c", USES], cwd=tmp_path / "site", env=environment(), check=True)

    # gcc would take the precompiled form without looking for the headers.
    outside.write({"kbuild.toml": OUTSIDE["kbuild.toml"] + 'include-dirs = ["in"]', "in/other.h": ""}).build(*arch)
    outside.write({"in/torch/csrc/stable/library.h": "#error is hidden\n#include <stop>"})
    assert "is hidden" in outside.fail("build", *arch)
