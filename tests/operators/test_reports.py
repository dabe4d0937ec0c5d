"""What `kbuild bench` and `--explain` tell an author."""

import json

import pytest
from project.scratch import CPU_ONLY, Scratch

SOURCE = """\
uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }
[CUDAKernel] [Differentiable] void norms(DiffTensorView x, float by, DiffTensorView y) {
    uint i = thread();
    if (i >= x.size(0)) return;
    float sum = 0;
    for (uint j = 0; j < x.size(1); j++) sum += x[i, j] * x[i, j];
    y[i] = sum * by;
}
struct Lookup { TensorView<int> places; float2 scale; };
[CUDAKernel] void gather(TensorView<float> x, Lookup lookup, TensorView<float> y) {
    if (thread() < y.size(0)) y[thread()] = x[lookup.places[thread()]] * lookup.scale.x;
}
[CUDAKernel] void ahead(TensorView<float> x, TensorView<float> y) {
    if (thread() < x.size(0)) y[thread()] = x[thread() + 1];
}
"""
ENTRY_POINTS = """
[modules.ops]
sources = "k.slang"
defines = { TILE = 8, RATE = 0.5, FAST = true, KIND = "half" }
[modules.ops.entry-points]
norms = { outputs = { y = ["x.shape[0]"] }, threads = "x.shape[0]" }
short = { kernel = "norms", outputs = { y = [3] }, threads = "x.shape[0]" }
made = { kernel = "norms", outputs = { y = ["x.shape[0]"] }, threads = "x.shape[0]", example = "examples:made" }
ahead = { outputs = { y = "x.shape" }, threads = "x.shape[0]" }
unknown = { kernel = "gather", outputs = { y = "lookup.places.shape" }, threads = "y.shape[0]" }
[modules.ops.entry-points.gather]
outputs = { y = "lookup.places.shape" }
threads = "y.shape[0]"
example = { x = [100], lookup = { places = { shape = [5000], high = 100 }, scale = [1, 2] } }
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {"kbuild.toml": CPU_ONLY + ENTRY_POINTS, "k.slang": SOURCE}
    files["examples.py"] = "import torch\ndef made(): return torch.ones(7, 5), 2.0\n"
    project = Scratch(tmp_path_factory.mktemp("reports") / "project").write(files)
    project.build()
    return project


def test_bench_times_what_has_an_example_or_a_safe_guess(project):
    said = project.run("bench", "--json")
    results = json.loads(said.stdout)
    found = {(each["entry_point"], each["direction"]): (each["guessed"], each["bytes"]) for each in results["timings"]}
    assert found == {
        ("ops.norms", "forward"): (True, 4 * (4096**2 + 4096)),
        ("ops.norms", "backward"): (True, 4 * (2 * 4096**2 + 4096)),
        ("ops.made", "forward"): (False, 4 * (35 + 7)),
        ("ops.made", "backward"): (False, 4 * (70 + 7)),
        ("ops.gather", "forward"): (False, 4 * (100 + 2 * 5000)),
    }
    for each in results["timings"]:
        rate = each["bytes"] / each["microseconds"] / 1e3
        assert each["share_of_copy_rate"] == pytest.approx(rate / results["copy_gigabytes_per_second"]["cpu"])
    assert results["skipped"] == ["ops.short", "ops.ahead", "ops.unknown"]
    assert "`y` would be too small" in said.stderr
    assert "k.slang:14:" in said.stderr and "k.slang:11:" in said.stderr


def test_bench_wants_the_range_of_integers(project):
    project.write({"kbuild.toml": CPU_ONLY + ENTRY_POINTS.replace(", high = 100", "")})
    said = project.fail("bench", "--only", "gather")
    assert "`places` holds integers, which may be subscripts" in said and "kbuild.toml:" in said


def test_explain_gives_remarks_by_line_even_when_nothing_is_built(project):
    project.build()
    assert "k.slang:6: for (uint j" in project.run("build", "--explain").stderr
    assert project.run("build").stderr == ""
    project.write({"k.slang": "// A comment.\n" + SOURCE})
    said = project.run("build", "--explain").stderr
    assert said.count("compile") == said.count("compile the line numbers") == 1
    assert "k.slang:8: y[i] = sum * by;\n    norms.backward: `y.grad` is read where it is, with no copy\n" in said


def test_a_module_has_its_defines(project):
    project.build()
    assert project.import_wheel().defines == {"TILE": 8, "RATE": 0.5, "FAST": 1, "KIND": "half"}
