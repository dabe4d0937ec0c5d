"""What tiles cannot do is an error with its line."""

import pytest
from tiles.test_matrices import SOURCE

from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import check_source
from kbuild.diagnostics import UserError

PRELUDE = SOURCE[: SOURCE.index("[Diff")].replace("\n", " ")
CASES = {
    "CoopVec<half, 257> v;": "a length from 1 to 256",
    "coopVecMatMul<half, 300>(CoopVec<half, 4>(0), t);": "1 to 256 elements, not 300",
    "coopVecMatMul(CoopVec<half, 4>(0), t);": "write `coopVecMatMul<T, M>(x, weights)`",
    "coopVecMatMulAdd<half, 4>(CoopVec<half, 4>(0), t);": "(x, weights, bias)",
    "coopVecMatMul<int, 4>(CoopVec<int, 4>(0), t);": "expected a `CoopVec` of half",
    "coopVecMatMul<half, 4>(CoopVec<half, 4>(0), 1);": "expected a tensor view",
    "CoopVec<half, 4>(0) + CoopVec<half, 5>(0);": "`+` does not apply",
    "WaveActiveSum(CoopVec<half, 4>.load(t));": "on a whole `CoopVec`",
    "CoopMat<half, MemoryScope.Subgroup, 12, 16, CoopMatMatrixUse.MatrixA> m;": "cannot be 12 x 16",
    "CoopMat<half, MemoryScope.Workgroup, 16, 16, CoopMatMatrixUse.MatrixA> m;": "belongs to a warp",
    "A<half, 16, 16>.Load(t, 0);": "a row and a column",
    "half own[256]; A<half, 16, 16>.Load(own, 0, 16);": "a `groupshared` array",
    "A<half, 16, 16> m = C<half, 16, 16>(0);": "convert it",
    "A<half, 16, 32>(A<half, 32, 16>(1));": "cannot convert",
    "C<float, 16, 16>(0).ReduceRow(max);": "write `ReduceRow<8>`",
    "coopMatMulAdd<float, false>(A<half, 8, 16>(0), B<half, 16, 16>(0), C<float, 8, 16>(0));": "multiples of 16",
    "coopMatMulAdd<int, false>(A<int, 16, 16>(0), B<int, 16, 16>(0), C<int, 16, 16>(0));": "8-bit integers",
    "coopMatMulAdd<float, false>(A<half, 16, 32>(0), B<half, 16, 16>(0), C<float, 16, 16>(0));": "expected `CoopMat",
}


def first_error(folder, text, options):
    (folder / "k.slang").write_text(f"{PRELUDE}\n{text}")
    with pytest.raises(UserError) as caught:
        check_source(folder / "k.slang", options, Files())
    return caught.value.diagnostics[0]


@pytest.mark.parametrize("statement", CASES)
def test_misuse(statement, tmp_path):
    found = first_error(tmp_path, f"[CUDAKernel] void k(TensorView<half> t) {{\n{statement} }}", Options())
    assert CASES[statement] in f"{found.message} {found.help}"
    assert found.span.line == 3


def test_a_plain_function_has_no_warp(tmp_path):
    text = "void f(TensorView<half> t) { A<half, 16, 16>(1).Store(t, 0, 0); }"
    found = first_error(tmp_path, text, Options(entry_kernels=("f",), plain_functions=("f",)))
    assert "is not possible in a plain function" in found.message


def test_a_derivative_cannot_go_into_a_plain_view(tmp_path):
    text = """[CUDAKernel] [Differentiable] void k(DiffTensorView x, TensorView<float> y)
    { C<float, 16, 16>.Load(x, 0, 0).Store(y, 0, 0); }"""
    found = first_error(tmp_path, text, Options(entry_kernels=("k",)))
    assert (found.message, found.span.line) == ("a derivative is lost here, in a plain `TensorView`", 3)
