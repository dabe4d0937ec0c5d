"""Rebuilds and faults of modules with CUDA and C++ sources."""

import ctypes
import re
import zipfile

import pytest
import torch
from project.scratch import PACKAGE, Scratch

from kbuild.runtime.glue.driver import architectures

MODULE = PACKAGE + '[modules.ops]\nsources = ["**/*.cu", "**/*.cpp"]\n'
FILL = "__global__ void fill(float* y, int n) { y[0] = 1; }\n"


def entry_point(name, *lines, module="ops"):
    return "\n".join([f"[modules.{module}.entry-points.{name}]", "threads = 1", *lines, ""])


def compiled(ran):
    return sorted(found[1] for name in ran if (found := re.match(r"\w+: compile (.+\.(?:cu|cpp))", name)))


def test_the_builders_glibc_stays_out_of_the_tag(empty):
    source = """
        #include <cmath>
        #include <filesystem>
        #include <memory>
        #include <random>
        void fill(float* y) {
            auto count = std::make_shared<int>(std::stoi("2") + std::filesystem::exists("/"));
            y[0] = *count + std::random_device()() * 0;
            // With -ffast-math, this loop calls glibc's library of vector functions.
            for (int i = 1, end = y[0] * 3; i < end; i++) y[i] = std::exp(y[i]);
        }
        """
    module = '[modules.ops]\nsources = "a.cpp"\ncxx-flags = "-ffast-math"\n'
    empty.write({"kbuild.toml": PACKAGE + module + entry_point("f", 'cpu = "fill"')})
    empty.write({"a.cpp": source}).build("--backend", "cpu")
    assert int(re.search(r"manylinux_2_(\d+)", empty.wheel.name)[1]) <= 28
    empty.import_wheel().f(y := torch.zeros(9))
    assert y.tolist() == pytest.approx([3] + [1] * 8)


def test_a_build_with_no_cuda_leaves_out_a_module_that_is_all_cuda(empty):
    modules = '[modules.gpu]\nsources = "a.cu"\n'
    empty.write({"kbuild.toml": PACKAGE + modules, "a.cu": "// PYBIND11_MODULE"}).build("--backend", "cpu")
    with pytest.raises(ImportError):
        empty.import_wheel(module="gpu")


def test_exactly_the_dependants_rebuild_in_a_mixed_module(tmp_path, arch):
    """Sources of one name stay apart, and odd characters in paths do no harm."""
    project = Scratch(tmp_path / "a $b 漢字, c").write(
        {
            "kbuild.toml": PACKAGE
            + '[modules.ops]\nsources = ["op.*", "s b/*.cu"]\ninclude-dirs = ["in c"]\n'
            + entry_point("first", 'cpu = "on_cpu"')
            + entry_point("second"),
            "op.slang": "[CudaDeviceExport] float value() { return 1; }",
            "op.cu": '#include "op.slang.h"\n__global__ void first(float* y) { y[0] = kbuild::op::value(); }',
            "s b/op.cu": '#include "a.h"\n#include <assert.h>\n__global__ void second(float* y) { assert(y[0] = C); }',
            "op.cpp": '#include "c.h"\nvoid on_cpu(float* y) { y[0] = C; }',
            "in c/a.h": '#include "b.h"',
            "in c/b.h": '#include "c.h"',
            "in c/c.h": "#define C 1",
        }
    )
    options = {"LC_ALL": "C"}
    project.build(*arch, **options)
    assert project.build(*arch, **options) == {}
    with zipfile.ZipFile(project.wheel) as wheel:
        assert not any(str(tmp_path).encode() in wheel.read(name) for name in wheel.namelist())

    ran = project.write({"op.slang": "[CudaDeviceExport] float value() { return 2; }"}).build(*arch, **options)
    assert compiled(ran) == ["op.cu"]
    ran = project.write({"in c/c.h": "#define C 3"}).build(*arch, **options)
    assert ran["ops: compile s b/op.cu for CUDA"] == "in c/c.h changed"
    assert compiled(ran) == ["op.cpp", "s b/op.cu"]
    ran = project.write({"c.h": "#define C 4"}).build(*arch, **options)  # it hides the other, from op.cpp alone
    assert "ops: compile s b/op.cu for CUDA" not in ran
    ops, y = project.import_wheel(), torch.zeros(1)
    ops.first(y)
    assert y.item() == 4
    if torch.cuda.is_available():
        ops.first(y := y.cuda())
        assert y.item() == 2


def test_one_source_in_two_modules_for_two_architectures(empty):
    module = '[modules.{0}]\nsources = ["op.cu"]\ndefines = {{ T = "{1}" }}\n'
    manifest = "".join(
        module.format(*pair) + entry_point("fill", module=pair[0]) for pair in [("a", "int"), ("b", "float")]
    )
    source = "__global__ void fill(T* y) {\nint spare;\n y[0] = one; }"
    empty.write({"kbuild.toml": PACKAGE + manifest, "op.cu": source, "one.h": "constexpr int one = JUST_ONE;"})
    # The source needs both of these flags, and the header must come before it, once.
    appended = f"-include {empty.root / 'one.h'} -DJUST_ONE=1"
    said = empty.run("build", "--arch", "9.0a", "--arch", "12.0+PTX", "-j", "8", NVCC_APPEND_FLAGS=appended).stderr
    assert said.count('variable "spare" was declared but never referenced') == 1
    assert "op.cu:2:1" in said
    assert "--threads 2" in (empty.root / ".kbuild/build.ninja").read_text()
    for fatbin in empty.root.glob(".kbuild/modules/*/op_*.fatbin"):
        data = ctypes.create_string_buffer(fatbin.read_bytes())
        assert architectures(ctypes.addressof(data)) == ["9.0a", "12.0+PTX"]
    for name, dtype in (("a", "int32"), ("b", "float32")):
        with pytest.raises(RuntimeError, match=rf"must have dtype torch\.{dtype}"):
            empty.import_wheel(module=name).fill(torch.zeros(1, dtype=torch.uint8))


def test_relocatable_device_code_and_cub(empty, arch):
    module = '[modules.ops]\nsources = ["*.cu"]\nrelocatable-device-code = true\n'
    manifest = PACKAGE + module + entry_point("total", "block = 32")
    source = """
        #include <cub/warp/warp_reduce.cuh>
        __device__ float weight();
        static __global__ void total(float* y) {
            __shared__ cub::WarpReduce<float>::TempStorage storage;
            float sum = cub::WarpReduce<float>(storage).Sum(weight());
            if (threadIdx.x == 0) y[0] = sum;
        }
        """
    empty.write({"kbuild.toml": manifest, "a.cu": source, "b.cu": "__device__ float weight() { return 2; }"}).build(
        *arch
    )
    (module,) = empty.root.glob(".kbuild/modules/*")
    (symbol,) = re.findall(r'_fatbin, "(\w+)"', (module / "binding.cpp").read_text())
    assert f".text.{symbol}\0".encode() in (module / "device.fatbin").read_bytes()
    if torch.cuda.is_available():
        empty.import_wheel().total(y := torch.zeros(1, device="cuda"))
        assert y.item() == 64


def test_the_first_real_error_is_at_the_users_line(empty, arch):
    sources = {
        "typo.cu": "#warning this is no error: really\n__global__ void f(float* y) {\n    y[0] = fator;\n}",
        "deep.cu": "#include <array>\nstruct S;\n\nstd::array<S, 2> held;",
        "deep.cpp": "#include <vector>\n\nstd::vector<int&> held;",
        "torch.cpp": "\n#include <torch/csrc/jit/api/module.h>",
    }
    said = empty.write({"kbuild.toml": MODULE, **sources}).fail("build", *arch)
    for place in ("typo.cu:3:5", "deep.cu:4:1", "deep.cpp:3:1", "torch.cpp:2:1"):
        assert f"--> {place}" in said
    assert 'identifier "fator" is undefined' in said
    assert 'give the module abi = "torch"' in said
    assert all((empty.root / log).stat().st_size for log in re.findall(r"the full log is in (\S+)", said))
    assert empty.wheels == []


KERNELS = """
    union Either { int a; float b; };
    __global__ void takes_union(Either value) {}
    __global__ void takes_table(float** rows) {}
    __device__ void helper(float* y) {}
    __global__ void overloaded(int) {}
    __global__ void overloaded(float) {}
    __global__ void twin(float* y) {}
    __global__ void map(const float* x, float* y, int n) {}
    __global__ void stray(const float* grad_y, float* grad_x, int m) {}
    __global__ void retyped(const float* grad_y, float* grad_x, long n) {}
    __global__ void frozen(const float* grad_y, const float* grad_x) {}
    __global__ void one_sided(const float* grad_y) {}
    """
FUNCTIONS = """
    void fewer(const float* x, float* y) {}
    void wider(const double* x, float* y, int n) {}
    """
MAP = 'kernel = "map"\noutputs = { y = "x.shape" }\n'
FAULTS = {
    'kernel = "absent"': 'in a.cu: identifier "absent" is undefined',
    'kernel = "fill; int x"': "it is not a C++ name",
    'kernel = "helper"': "it is no `__global__` function defined here",
    'kernel = "overloaded"': "no kernel `overloaded`",
    'kernel = "twin"': "2 kernels named `twin`, at a.cu:8 and b.cu:1",
    'kernel = "takes_union"': "its parameter `value` is or holds a union",
    'kernel = "takes_table"': "its parameter `rows` is or holds a pointer to a pointer",
    'dtypes = ["float32"]\nkernel = "map<int>"': "is the same for every dtype",
    MAP + 'bind = { m = "1" }': "has no parameter `m`",
    MAP + 'shared-memory = "4 * m"': "`m` is neither a parameter",
    MAP + 'cpu = "nowhere"': "no function `nowhere`",
    MAP + 'cpu = "fewer"': "has 2 parameters, not 3",
    MAP + 'cpu = "wider"': "`x` is a pointer to const float64, and the kernel's is a pointer to const float32",
    MAP + 'backward = "stray"': "nothing gives a value to `m`",
    MAP + 'backward = "retyped"': "`n` is int64 in `retyped`, but int32 in the forward kernel",
    MAP + 'backward = "frozen"': "`grad_x` of `frozen` must not be const",
    MAP + 'backward = "one_sided"': "must have the gradient of an output, and that of an input",
}


def test_faults_of_entry_points_are_located_in_the_manifest(empty, arch):
    manifest = MODULE + "".join(entry_point(f"case{index}", lines) for index, lines in enumerate(FAULTS))
    files = {"kbuild.toml": manifest, "a.cu": KERNELS, "b.cu": "__global__ void twin(float* y) {}", "c.cpp": FUNCTIONS}
    assert empty.write(files).run("check")  # which has no compiler to ask
    errors = empty.fail("build", *arch, COLUMNS=300).split("\nerror: ")[-len(FAULTS) :]
    for (lines, expected), said in zip(FAULTS.items(), errors, strict=True):
        assert expected in said
        assert "--> kbuild.toml:" in said
        assert lines.splitlines()[-1] in said


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('nvcc-flags = ["-gencode=arch=compute_80,code=sm_80"]', "cuda-archs"),
        ('nvcc-flags = ["-rdc=true"]', "relocatable-device-code"),
        ('cxx-flags = ["-Ithird_party"]', "include-dirs"),
        ("top-level = true", "only a hand-written extension"),
        (entry_point("fill", 'backward = { kernel = "b", outputs = {} }'), "unknown key `outputs`"),
    ],
)
def test_faults_of_the_manifest(empty, line, expected):
    said = empty.write({"kbuild.toml": MODULE + line, "a.cu": FILL, "b.cpp": ""}).fail("check")
    assert expected in said
    assert "--> kbuild.toml:" in said


def test_a_bare_kernel_cannot_share_a_variable_with_host_code(empty, arch):
    source = """
        namespace ns { static __constant__ float gains[2]; }
        __device__ float unset, unused;
        __device__ float gain() { return ns::gains[1] + unset; }
        __global__ void fill(float* y) { y[0] = gain(); }
        void set(float* to) {
            cudaMemcpyToSymbol(unused, to, 4);  // not cudaMemcpyToSymbol(unset, to, 4)
            cudaMemcpyToSymbol(ns::gains, to, 8);
        }
        """
    manifest = PACKAGE + '[modules.ops]\nabi = "torch"\nsources = "a.cu"\n' + entry_point("fill")
    said = empty.write({"kbuild.toml": manifest, "a.cu": source}).fail("build", *arch)
    assert "host code uses `gains`, but bare kernel `fill` has a copy of its own" in said
    assert "a.cu:8:28" in said


def test_a_build_for_the_cpu_alone_needs_the_cpu_implementation(empty):
    empty.write({"kbuild.toml": MODULE + entry_point("fill"), "a.cu": FILL, "b.cpp": ""})
    assert "name a C++ function in `cpu`" in empty.fail("build", "--backend", "cpu")


def test_the_cuda_template_passes_its_tests_without_nvcc(empty):
    empty.run("init", "demo", "--template", "cuda")
    said = empty.run("test", "demo", "--backend", "cpu", "--", "-k", "shape2", CUDA_HOME="/absent").stdout
    assert "1 passed" in said
