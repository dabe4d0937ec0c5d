"""What Block cannot express is an error at the line that is to blame."""

import pytest

from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import emit_stage
from kbuild.diagnostics import UserError

KERNEL = """
groupshared float tile[32];
[CUDAKernel] void {name}(TensorView<float> a, TensorView<float> b, TensorView<float3> v, int n, int m, float* p)
{{
    uint3 id = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    uint i = id.x, j = id.y;
    {body}
}}
"""
GUARD = "if (i >= a.size(0)) return;\n"

# The last line of each is to blame, or else the one marked with a comment.
CASES = {
    "neighbour": (GUARD + "b[i] = a[i];\nb[i] += a[i + 1];", "`a` is not accessed at the thread's own index"),
    "gather": ("b[i] = a[int(a[i])];", "own index"),
    "broadcast": ("b[i] = a[0];", "own index"),
    "one block": ("b[cudaThreadIdx().x] = 1;", "own index"),
    "guessed block size": ("b[cudaBlockIdx().x * 256 + cudaThreadIdx().x] = 1;", "own index"),
    "mixed axes": ("b[cudaBlockIdx().y * cudaBlockDim().x + cudaThreadIdx().x] = 1;", "own index"),
    "narrowed index": ("b[uint8_t(i)] = 1;", "own index"),
    "transpose": ("float x = a[i, j];\nb[j, i] = x;", "`b` is subscripted here unlike `a`"),
    "other rank": ("float x = a[i, j];\nb[i] = x;", "unlike `a`"),
    "diagonal": ("b[i, i] = 1;", "an element of its own"),
    "shared element": ("b[i / a.size(0)] = a[i / a.size(0)];", "an element of its own"),
    "wrong radix": ("b[i / b.size(0), i % b.size(0)] = 1;", "an element of its own"),
    "two radices": ("b[i / n, i % m] = 1;", "an element of its own"),
    "five dimensions": ("b[i, j, id.z, i, j] = 1;", "5 dimensions, and the limit is 4"),
    "loop": ("for (int k = 0; k < n; k++) // here\nb[i] += 1;", "loop"),
    "loop on data": ("while (b[i] > 1) // here\nb[i] /= 2;", "loop"),
    "barrier": ("b[i] = 1;\nGroupMemoryBarrierWithGroupSync();", "barrier"),
    "shared": ("b[i] = tile[0];", "`groupshared`"),
    "wave": ("b[i] = WaveActiveSum(a[i]);", "wave operation"),
    "atomic": ("float old;\nb.InterlockedAdd(i, 1.0, old);", "atomic"),
    "print": ('b[i] = 1;\nprintf("hello");', "print"),
    "pointer": ("b[i] = *p;", "pointer"),
    "data pointer": ("b.data_ptr()[i] = 1;", "pointer"),
    "address": ("b[i] = uint64_t(p);", "address"),
    "stride": ("b[i] = b.stride(0);", "strides"),
    "other size": ("b[i] = a.size(0);", "not the size of a dimension"),
    "chosen tensor": ("let t = n > 0 ? a : b;\nt[i] = 1;", "chosen at run time"),
    "chosen component": ("v[i][n] = 1;", "chosen at run time"),
    "local array": ("float t[4] = {}; // here\nt[n] = a[i];\nb[i] = t[m];", "needs memory"),
    "index as a value": (GUARD + "b[i] = a[i] + i;", "depends on the thread's index"),
    "launch size": ("b[i] = cudaGridDim().x;", "launch's size"),
    "constant guard": ("if (i >= 5) return; // here\nb[i] = 1;", "not the bounds guard"),
    "half guard": ("if (i >= b.size(0) / 2) return; // here\nb[i] = 1;", "not the bounds guard"),
    "guard off by one": ("if (i > b.size(0)) return; // here\nb[i] = 1;", "not the bounds guard"),
    "guard on another dimension": ("if (j < b.size(0)) // here\nb[i, j] = 1;", "not the bounds guard"),
    "guard on another axis": ("if (j < n) // here\nb[i] = 1;", "not the bounds guard"),
    "two counts": ("if (i < n)\nif (i < m) // here\nb[i] = 1;", "not the bounds guard"),
    "every other": (GUARD + "if (i % 2 == 0) // here\nb[i] = a[i];", "not the bounds guard"),
    "inverted guard": ("if (i < b.size(0)) return; // here\nb[i] = 1;", "outside this bound still stores"),
    "padding": ("if (i < b.size(0))\nb[i] = i < a.size(0) ? a[i] : 0;", "outside this bound still stores"),
    "lower part": ("if (i < n) b[i] = 1; else b[i] = 2;", "outside this bound still stores"),
}


def faults_in(tmp_path, text):
    path = tmp_path / "kernels.slang"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(UserError) as caught:
        emit_stage(path, "block", Options(), Files())
    return caught.value.diagnostics


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_says_where_and_why(tmp_path, case):
    body, why = CASES[case]
    (fault,) = faults_in(tmp_path, KERNEL.format(name="odd", body=body))
    assert fault.message.startswith("Block cannot express `odd`: ")
    assert why in fault.message
    blamed = next((line for line in body.splitlines() if "// here" in line), body.splitlines()[-1])
    assert fault.span.source.line_text(fault.span.line).strip() == blamed


def test_every_refused_kernel_is_reported(tmp_path):
    bodies = {"first": "b[0] = 1;", "fine": "b[i] = 1;", "idle": ""}
    text = "".join(KERNEL.format(name=name, body=body) for name, body in bodies.items())
    first, idle = faults_in(tmp_path, text.replace("groupshared float tile[32];", ""))
    assert "`first`" in first.message
    assert "`idle`: it stores to no tensor" in idle.message
    assert "--kernel" in str(idle)


def test_a_file_needs_a_kernel(tmp_path):
    (fault,) = faults_in(tmp_path, "float one() { return 1; }")
    assert "no kernel" in fault.message
