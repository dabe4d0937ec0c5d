"""Sources that include torch's headers, under the stable ABI. libtorch, given the same source, is the reference."""

import gc
import importlib
import os
import pickle  # noqa: F401 - the cases use it
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np  # noqa: F401 - likewise
import pytest
import torch
from project.scratch import Scratch, environment
from torch._subclasses import FakeTensorMode  # noqa: F401 - likewise
from torch.utils._python_dispatch import TorchDispatchMode

SOURCES = Path(__file__).with_name("portable")
# `-include` keeps the headers from being precompiled, which for one source would only double the work.
REFERENCE = """
package = { name = "pinned", version = "1.0" }
[modules.pinned_cases]
abi = "torch"
sources = ["cases.cpp"]
cxx-flags = ["-O0", "-fopenmp", "-include", "stddef.h"]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Scratch(shutil.copytree(SOURCES, tmp_path_factory.mktemp("portable") / "project"))


@pytest.fixture(scope="module")
def site(project, arch):
    """A folder with both wheels unpacked in it, from which this process imports."""
    reference = Scratch(project.root.with_name("reference")).write({"kbuild.toml": REFERENCE})
    shutil.copy(SOURCES / "cases.cpp", reference.root)
    with reference.start("build", "--backend", "cpu") as building:
        project.build(*arch)
        assert building.wait() == 0, building.stderr.read()
    folder = project.root.with_name("site")
    for each in (project, reference):
        with zipfile.ZipFile(each.wheel) as wheel:
            wheel.extractall(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def portable(site):
    return importlib.import_module("portable_cases")


@pytest.fixture(scope="module")
def pinned(site):
    return importlib.import_module("pinned.pinned_cases")


@pytest.fixture(scope="module")
def on_cuda(site):
    return importlib.import_module("portable.on_cuda")


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("C++ never calls this")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


def dispatched(function, *arguments):
    with Recorder() as recorder:
        function(*arguments)
    return recorder.seen


def dispatched_until_failure(function, *arguments):
    return dispatched(outcome_of, function, *arguments)


def profiled(function, *arguments):
    with torch.autograd.profiler.profile() as profile:
        function(*arguments)
    return [event.name for event in profile.function_events]


def deterministically(function, *arguments):
    torch._C._set_deterministic_algorithms(True)  # the public function imports Inductor
    try:
        return function(*arguments)
    finally:
        torch._C._set_deterministic_algorithms(False)


def under(context, function, *arguments):
    with context:
        return function(*arguments)


def lifetimes(m):
    before = m.Counter.alive()
    named = m.Named("a")
    inner = named.inner
    del named
    counts = [m.Counter.alive() - before, inner.add()]  # the field keeps its owner alive
    del inner
    return [*counts, m.Counter.alive() - before]


def assigned(owner, name, value):
    setattr(owner, name, value)
    return getattr(owner, name)


TENSORS = (
    *("x", "x.t()", "x[:, ::2]", "x[1, 1]", "x.long()", "x.bool()", "x.bfloat16()", "x.cfloat()", "x.to(torch.uint16)"),
    *("x.to('meta')", "x.expand(4, 2, 3)", "torch.nn.Parameter(x)", "torch.nn.Parameter(x) * 2", "torch.ones(0, 3)"),
    *("torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)", "torch.ones(2, 1, 1, 1)", "x.to(torch.int8)"),
    *("torch.ones(2, 4, 5, 3).permute(0, 3, 1, 2)[:, :, ::2]", "x.to(torch.float8_e4m3fn)", "x.as_subclass(Subclass)"),
)
VALUES = (
    *("1", "-1", "True", "2.5", "2**31", "2**63", "2**64", "'é'", "b'b'", "None", "1j", "x", "x[0, 1].long()"),
    *("x[0, 1]", "np.int32(3)", "np.float32(1.5)", "np.True_", "[1, 2]", "(1, 'a')", "{1, 2}", "[[1], (2, 3)]"),
    *("torch.Size([2])", "{'a': [x]}", "torch.half", "torch.device('cuda:1')", "torch.channels_last", "range(2)"),
)
TAKERS = """int32 uint8 uint64 float32 boolean text c_text tensor dtype device format sizes optional lists array
    pair set mapping variant strict pick mode count_of""".split()  # noqa: SIM905
CASES = [
    *(f"m.describe({tensor})" for tensor in TENSORS),
    *(f"m.{name}({tensor})" for name in ("operations", "factories") for tensor in ("x", "x.double()", "x.t().t()")),
    *("m.operations(x.long())", "m.operations(x.as_subclass(Subclass))", "m.released(x)", "m.gradient(x)"),
    *("under(torch.device('meta'), m.factories, x)", "under(torch.inference_mode(), m.operations, x)"),
    *("dispatched(m.released, x)", "dispatched(ops.twice, x)", "m.in_threads(x.repeat(4, 1))"),
    *("dispatched(m.allocated, x)", "dispatched(m.allocated, x.long())", "dispatched_until_failure(m.fail, 9, x)"),
    *("profiled(m.allocated, x)", "deterministically(m.allocated, x.int())"),
    *("under(FakeTensorMode(), m.listed).shape", "under(Recorder(), m.listed)"),
    *(f"m.total(x.{dtype}())" for dtype in ("float", "half", "bfloat16", "int", "bool", "cfloat")),
    *(f"m.items(torch.tensor({value}))" for value in ("2.5", "2**60 + 1", "True", "[[3]]", "1j", "float('inf')")),
    *(f"m.size({tensor}, {dim})" for tensor in ("x", "x[0, 0]") for dim in (0, -1, 2, -3)),
    *(f"{caller}.fail({how}, x)" for caller in ("m", "ops") for how in range(28)),
    *("m.resized(x, lambda: x.resize_(3))", "m.caught(x)", "m.undefined()", "m.is_deterministic()"),
    *("m.is_tracked(x.requires_grad_())", "torch.is_grad_enabled()", "m.tensor(x) is x", "m.LIMIT", "m.__doc__"),
    "ops.everything(x, None, [3, -1], [], 0.5, True, 'é')",
    "ops.everything(x, x, [6], [x, x], 2, False, '', count=4, dtype=torch.int32, device='meta')",
    *("(ops.add_one(x), x, x._version)", "ops.twice(x.requires_grad_())", "ops.offset.by(2)", "ops.blank(x)"),
    *("ops.blank(x.to('meta'))", "ops.add_one(x.to('meta'))", "str(ops.twice.default._schema).partition('::')[2]"),
    *("m.named(1)", "m.named(b=2, a=3, d=True)", "m.named(1, 2, 3)", "m.named(1, 2, 3, True)", "m.named(1, a=1)"),
    *(
        "m.named()",
        "m.named(1, e=1)",
        "m.int32(value=1)",
        "m.inner.answer()",
        "m.objects({'a': 1}, [('b', 0)], sorted)",
    ),
    *("m.objects({'a': 'b'}, [], sorted)", "m.objects({}, [], lambda *_, **__: {}[1])", "m.total.__name__"),
    *("[repr(m.mode()), str(m.mode(m.Mode.Fast)), m.Mode.Exact.name, m.Mode.Exact.value, int(m.Mode(3))]",),
    *("[m.mode() == m.Mode.Exact, m.Mode.Fast == 0, m.Low == 1, m.Low | m.High, m.Low < m.High, hash(m.High)]",),
    *("list(m.Mode.__members__)", "m.Mode.Fast < m.Mode.Exact", "pickle.loads(pickle.dumps(m.High)) == m.Flag.High"),
    *("[repr(m.Counter(*each)) for each in [(), (2,), ('abc',)]]", "m.Counter(start=2).add(step=3)", "m.Counter(1.5)"),
    *(
        "(c := m.Counter()).itself() is c",
        "m.shared(c := m.Counter()) is c",
        "(m.copied(c := m.Counter()).count, c.count)",
    ),
    *("m.count_of(m.Named('a'))", "m.as_base().name", "m.Named('a').add()", "lifetimes(m)", "m.Counter().weights"),
    *("assigned(m.Counter(), 'weights', x)", "assigned(m.Counter(), 'other', 1)", "assigned(m.Counter(), 'count', 1)"),
    *("type('Own', (m.Counter,), {})(4).add()", "m.Counter.add(None)", "m.shared(None)"),
    *(f"[outcome_of(m.{name}, value) for value in [{', '.join(VALUES)}]]" for name in TAKERS),
]


def comparable(value):
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            facts = type(value), value.dtype, value.shape, value.stride(), value.device, value.requires_grad
            return (*facts, None if value.is_meta else value.tolist())
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items()}
    return (type(value), [*map(comparable, value)]) if isinstance(value, list | tuple) else (type(value), value)


def outcome_of(function, *arguments):
    """The result, or the type and the first line of the exception. pybind11's words vary with its version."""
    try:
        return comparable(function(*arguments))
    except Exception as problem:
        first_line = re.sub(r"(portable|pinned\.pinned|pinned)_cases\.?", "", str(problem).partition("\n")[0])
        is_own_wording = isinstance(problem, AttributeError) or first_line.startswith("Unable to cast")
        return type(problem), "" if is_own_wording else first_line.partition(" with arguments from")[0]


def outcome_with(module, case):
    names = {
        "m": module,
        "ops": getattr(torch.ops, module.__name__.rpartition(".")[2]),
        "x": torch.arange(6.0).view(2, 3).clone(),
    }
    return outcome_of(eval, case, globals() | names)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:60])
def test_it_behaves_as_libtorch_does(portable, pinned, case):
    expected = outcome_with(pinned, case)
    assert expected[0] not in (NameError, SyntaxError, AssertionError), expected
    assert outcome_with(portable, case) == expected


def test_a_failure_is_not_printed_too(portable, capfd):
    for how in (9, 16, 27):
        with pytest.raises(RuntimeError):
            portable.fail(how, torch.ones(2, 3))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("level", [0, 1])
def test_it_logs_as_libtorch_does(portable, pinned, capfd, level):
    found, expected = ((m.log(level), re.sub(r"\d+ [\d:.]+", "", capfd.readouterr().err)) for m in (portable, pinned))
    assert found == expected
    assert "warned" in found[1]


def test_a_loop_has_one_thread_without_openmp(on_cuda):
    assert on_cuda.parts_of_a_loop() == 1


def test_a_class_serves_in_a_module_that_did_not_bind_it(portable, on_cuda):
    made = on_cuda.successor(portable.Shared(1))
    assert (type(made), made.value) == (portable.Shared, 2)
    with pytest.raises(TypeError, match=r"arg0: portable_cases\.Shared"):
        on_cuda.successor(portable.Counter())


def test_calls_keep_no_tensor_alive(portable):
    x = torch.ones(2, 3)
    before = sys.getrefcount(x), x._use_count()
    for case in ("m.operations(x)", "m.fail(9, x)", "ops.everything(x, x, [6], [x], 1, True, '')", "ops.fail(10, x)"):
        outcome_of(eval, case, {"m": portable, "ops": torch.ops.portable_cases, "x": x})
    gc.collect()
    assert (sys.getrefcount(x), x._use_count()) == before


def test_a_refused_constructor_shows_its_instance_once(portable):
    shown = []

    class Own(portable.Counter):
        def __repr__(self):
            shown.append(self)
            return super().__repr__()

    with pytest.raises(TypeError, match="incompatible constructor arguments"):
        Own(1.5)
    assert len(shown) == 1


def test_an_operator_whose_schema_has_changed_is_called_by_name(site):
    script = """if True:
        import types, torch, portable_cases
        real = torch.ops.aten.clone.default
        def later(*, self, memory_format, added=2):
            return real(self, memory_format=memory_format) * added
        later._schema = torch._C.parse_schema("clone(Tensor self, *, int added=2, int? memory_format=None) -> Tensor")
        torch.ops.aten.clone = types.SimpleNamespace(default=later)
        assert portable_cases.gradient(torch.ones(1)).item() == 4
        """
    subprocess.run([sys.executable, "-c", script], env=environment(PYTHONPATH=site), check=True)


def test_the_wheel_needs_only_the_stable_abis_and_an_old_system(project, site):
    assert project.wheel.name == f"portable-1.0-cp310-abi3-manylinux_2_28_{os.uname().machine}.whl"
    assert "Requires-Dist: torch>=2.10\n" in (site / "portable-1.0.dist-info/METADATA").read_text()
    said = subprocess.check_output(["readelf", "-Wd", "--dyn-syms", *site.glob("portable/lib-*.so")], text=True)
    needed = set(re.findall(r"NEEDED.*\[lib(\w+)", said))
    assert needed - {"c", "m", "dl", "rt", "pthread", "stdc", "gcc_s", "gomp"} == {"torch_cpu"}
    assert not re.findall(r" _ZN?K?(?:2at|3c10|5torch)\w+", said)  # it neither takes nor offers libtorch's C++
    pytest.importorskip("abi3audit")
    subprocess.run([sys.executable, "-m", "abi3audit", "--strict", project.wheel], check=True)


def test_modules_have_their_usual_files_and_import_torch_themselves(site, tmp_path):
    script = """if True:
        import importlib.util, sys
        import portable_cases, portable.on_cuda
        assert portable_cases.__file__.endswith("/portable_cases.abi3.so")
        torch = sys.modules["torch"]
        torch.ops.load_library(importlib.util.find_spec("portable.deep.stable").origin)
        assert torch.ops.on_stable_abi.sevens(torch.ones(2)).tolist() == [7, 7]
        import portable.deep.stable
        """
    Scratch(tmp_path).write({"elsewhere/portable/__init__.py": ""})
    subprocess.run([sys.executable, "-c", script], env=environment(PYTHONPATH=site), check=True)
    # A checkout hides the installed package. An old torch is reported, whichever way the library is opened.
    script = f"""if True:
        import pytest, torch, portable_cases
        torch.__version__ = "2.9.1"
        with pytest.raises(OSError) as raised:
            torch.ops.load_library({str(site / "portable/on_cuda.abi3.so")!r})
        assert "2.10 or later" in str(raised.value.__cause__.__cause__)
        """
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "elsewhere", env=environment(PYTHONPATH=site), check=True
    )


def test_what_is_missing_is_an_error_at_the_line_that_uses_it(empty):
    uses = {
        "header": "#include <ATen/cudnn/Handle.h>",
        "member": "bool f(at::Tensor x) { return x.unsafeGetTensorImpl(); }",
        "scalar": 'TORCH_LIBRARY(a, m) { m.def("f", [](const at::Scalar&) {}); }',
        "binding": 'PYBIND11_MODULE(a, m) { m.def("f", [](std::wstring) {}); }',
    }
    empty.write({"kbuild.toml": 'package = { name = "a", version = "1" }\n[modules._C]\nsources = "*.cpp"'})
    empty.write({f"{name}.cpp": f"#include <torch/extension.h>\n{line}\n" for name, line in uses.items()})
    errors = empty.fail("build", "--backend", "cpu").split("error: ")[1:]
    assert sorted(re.search(r"--> (\w+)\.cpp:2:", each)[1] for each in errors) == sorted(uses)
    assert all('abi = "torch"' in each for each in errors)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_kernels_run_on_torchs_stream(on_cuda, dtype):
    x = torch.randint(4, (8, 20), device="cuda").to(dtype).t()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert on_cuda.stream() == torch.cuda.current_stream().cuda_stream != 0
        sums = on_cuda.column_sums(x)
    graph.replay()
    assert torch.equal(sums, x.sum(0))


@pytest.mark.cuda
def test_a_mode_sees_the_operator_that_the_source_calls(on_cuda):
    assert dispatched(on_cuda.zeros, torch.ones(1, device="cuda")) == ["aten.zeros.default"]


@pytest.mark.cuda
def test_cudas_state_is_shared_with_torch(on_cuda):
    assert on_cuda.processors() == torch.cuda.get_device_properties().multi_processor_count
    side, seen = on_cuda.on_side_stream(lambda: torch.cuda.current_stream().cuda_stream)
    assert side == seen != torch.cuda.current_stream().cuda_stream
    before = torch.cuda.memory_allocated()
    assert on_cuda.with_memory(1 << 20, torch.cuda.memory_allocated) == before + (1 << 20)
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(torch.OutOfMemoryError):
        on_cuda.with_memory(1 << 50, print)
    with pytest.raises(RuntimeError, match="CUDA error: invalid"):
        on_cuda.column_sums(torch.ones(1, 2000, device="cuda"))
    with pytest.raises(RuntimeError, match="non-CUDA"):
        on_cuda.column_sums(torch.ones(1, 1))
    assert on_cuda.column_sums(torch.ones(3, 1, device="cuda")).item() == 3
