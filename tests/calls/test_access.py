"""The access analysis, on IR both before and after it is simplified."""

import pytest

from kbuild.compiler.analysis.access import AccessAnalysis
from kbuild.compiler.analysis.usage import Use
from kbuild.compiler.check.program import check_program
from kbuild.compiler.files import Files
from kbuild.compiler.lowering.program import Program
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import SIMPLIFICATIONS, run_passes

PREAMBLE = """
typealias T = TensorView<float>;
struct Pair { T first; T second; [mutating] void swap() { T kept = first; first = second; second = kept; } };
T choose(bool which, T a, T b) { if (which) return a; return b; }
void put(T t) { t[0] = 1; }
void assign(out T target, T source) { target = source; }
void bump(inout float value) { value += 1; }
void in_text(T t) { __intrinsic_asm "use($0)"; }
"""


@pytest.fixture(params=["as written", "simplified"])
def analyse(request, tmp_path):
    def access(body, parameters="T a, T b, T c, int n", after=""):
        (path := tmp_path / "k.slang").write_text(
            f"{PREAMBLE} [CUDAKernel] [AutoPyBindCUDA] void k({parameters}) {{ {body} }} {after}"
        )
        module, _ = check_program(path, Options(), Files(tmp_path))
        if request.param == "simplified":
            module = run_passes(Program(module, Options()), SIMPLIFICATIONS).module
        return AccessAnalysis(module).of(next(function for function in module.functions if function.name == "k"))

    return access


def names(tensors):
    return " ".join(tensor.name for tensor in tensors)


@pytest.mark.parametrize(
    ("body", "loaded", "stored"),
    [
        ("c[0] = a[0] + b.size(0);", "a", "c"),
        ("put(a); c[0] = b[0];", "b", "a c"),
        ("put(n > 0 ? a : b);", "", "a b"),
        ("put(choose(n > 0, b, c));", "", "b c"),
        ("Pair p = {a, b}; p.first[0] = p.second[0];", "b", "a"),
        ("T t; assign(t, b); put(t);", "", "b"),
        ("T all[3] = {a, b, c}; put(all[2]);", "", "c"),
        ("T two[2] = {a, b}; put(two[n]);", "", "a b"),
        ("T t = a, u = b; for (int i = 0; i < n; i++) { put(t); t = u; u = c; }", "", "a b c"),
        ("Pair p = {a, b}; while (n-- > 0) p.swap(); put(p.first);", "", "a b"),
        ("bump(a[0]);", "a", "a"),
        ("float* p = a.data_ptr() + n; b[0] = *p;", "a", "b"),
        ("uint64_t at = uint64_t(a.data_ptr()) + 4; *(float*)at = 1;", "", "a"),
        ("if (a.data_ptr() != nullptr) put(b);", "", "b"),
        ("in_text(b);", "b", "b"),
    ],
)
def test_loaded_and_stored(analyse, body, loaded, stored):
    access = analyse(body)
    assert (names(access.loaded), names(access.stored)) == (loaded, stored)


def test_paths_into_parameters(analyse):
    access = analyse("pairs[1].second[0] = pairs[n].first[0]; d[0] = 1;", "Pair pairs[2], DiffTensorView d, int n")
    assert names(access.loaded) == "pairs[0].first pairs[1].first"
    assert names(access.stored) == "pairs[1].second d"
    assert access.tensors[-1].name == "d.grad"


def test_kinds_of_use_and_views(analyse):
    body = "float old; a.InterlockedAdd(0, b[n, n, n], old); c.data_ptr()[n] = b.size(1) + b[0];"
    a, b, c = (tensor.usage for tensor in analyse(body).tensors)
    assert (a.use, b.use) == (Use.ATOMIC | Use.UNTESTED, Use.LOAD | Use.SIZE | Use.UNTESTED)
    assert c.use == Use.STORE | Use.ESCAPE
    assert (b.subscript_counts, b.dimensions, b.flat_dimension) == ([1, 3], ("N", "H", "W"), "NHW")


def test_target_text_may_do_anything_but_is_not_taken_to_follow_strides(analyse):
    usage = analyse("in_text(a);").tensors[0].usage
    assert Use.ESCAPE in usage.use
    assert Use.STRIDE not in usage.use


def test_the_block_size_is_known_where_all_dispatches_agree(analyse):
    def block_size(*blocks):
        dispatches = "".join(f"__dispatch_kernel(k, uint3(n, 1, 1), uint3({block}, 2, 1))();" for block in blocks)
        return analyse("", "", f"[TorchEntryPoint] void f(uint n) {{ {dispatches} }}").block_size

    assert block_size(8, 8) == (8, 2, 1)
    assert block_size(8, 4) is block_size("n") is block_size() is None


def test_each_function_is_analysed_once(analyse):
    # Following every call would take 2^40 steps.
    chain = "".join(f"void f{i}(T a, T b) {{ f{i + 1}(a, b); f{i + 1}(b, a); }}" for i in range(40))
    assert names(analyse("f0(a, c);", after=chain + "void f40(T a, T b) { put(a); }").stored) == "a c"
