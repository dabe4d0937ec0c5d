"""A row that a plain function would use only in part is an error, unless the function or the manifest means that."""

import re

import pytest
import torch

from kbuild.compiler.binding.module import bind_module
from kbuild.compiler.files import Files
from kbuild.compiler.interface import describe
from kbuild.compiler.lowering.bounds import find_row_extents
from kbuild.compiler.pipeline import ELABORATIONS, SIMPLIFICATIONS, read_program, run_passes
from kbuild.manifest.entry_points import from_tables
from kbuild.plan.extension import Config, Extension

SOURCE = """
typealias View = TensorView<float>;
struct Pair {{ View views[2]; }}
float first(View view, int count) {{ float s = 0; for (int j = 0; j < count; j++) s += view[j]; return s; }}
float f(View a, View b, View y, Pair pair, uniform int n) {{ float s = 0; {} return s; }}
"""
LOOP = "for (uint j = 0; j < a.size(0); j++) "
DOT = LOOP + "s += a[j] * b[j];"
COPY = "for (uint j = 0; j < y.size(0); j++) y[j] = b[j];"


@pytest.mark.parametrize(
    ("body", "table", "checked"),
    [
        (DOT, {}, ["b0 a0"]),
        ("s = first(b, a.size(0));", {}, ["b0 a0"]),
        ("for (int64_t j = 0; j < a.size(0); j += 2) s += b[j];", {}, ["b0 a0"]),
        ("for (int j = a.size(0) - 1; j >= 0; j--) s = 2 * s + b[j];", {}, ["b0 a0"]),
        ("for (uint j = a.size(0); j-- > 0;) s = 2 * s + b[j];", {}, ["b0 a0"]),
        ("for (uint j = a.size(0); j > 0; j--) s = 2 * s + b[j];", {}, []),
        ("s = b[0]; for (int j = 1; j < a.size(0); j++) s += b[j] * b[j - 1];", {}, ["b0 a0"]),
        (LOOP + "s += b[n, j] + (n > 0 ? y : a)[j];", {}, ["b1 a0", "y0 a0"]),
        (LOOP + "s += pair.views[n][j];", {}, ["pair.views[0]0 a0", "pair.views[1]0 a0"]),
        (LOOP + "s += b[int(a[j])];", {}, []),
        (LOOP + "s += b[j] * b[j + a.size(0)];", {}, []),
        (LOOP + "s += b[n + j];", {}, []),
        (LOOP + "s += b[j] / b.size(0);", {}, []),
        ("s = first(b, min(a.size(0), n));", {}, []),
        (DOT, {"require": "b.shape[-1] == 2 * a.shape[0]"}, []),
        (DOT, {"require": "b.shape[0] % 2 == 0"}, ["b0 a0"]),
        (LOOP + "s += a[j, 0] * b[j, 0];", {"require": "b.shape[1] == a.shape[1]"}, ["b0 a0"]),
        (LOOP + "y[j] = a[j];", {"outputs": {"y": ["2 * a.shape[0]"]}}, []),
        (COPY, {"outputs": {"y": ["n"]}}, []),
        (COPY + "s = a[0];", {"outputs": {"y": "a.shape"}}, ["b0 y0"]),
    ],
)
def test_which_rows_are_checked(tmp_path, body, table, checked):
    path, entry_points = tmp_path / "f.slang", from_tables({"f": table})
    path.write_text(SOURCE.format(body))
    options = Extension("m", "m", (path,), entry_points=entry_points).options(Config())
    passes = [*ELABORATIONS, *SIMPLIFICATIONS, find_row_extents]
    program = run_passes(read_program(path, options, Files(tmp_path)), passes)
    text = bind_module("m", [describe(program.module, "kb", {})], entry_points, ()).cpp
    found = re.findall(r"(\S+)\.shape\[(\d)\] >= (\S+)\.shape\[(\d)\]", text)
    assert sorted("{}{} {}{}".format(*each).removeprefix('\\"') for each in found) == checked


def test_a_longer_row_is_refused(on_cpu):
    a, b = torch.ones(2, 3), torch.ones(5)
    with pytest.raises(RuntimeError, match=r"`b.shape\[0\]` is 5 .* stops at `a.shape\[0\]`, which is 3; .* a slice"):
        on_cpu.inner(a, b)
    assert on_cpu.inner(a, b[:3]).tolist() == on_cpu.inner(a, None).tolist() == [3, 3]
    assert on_cpu.inner_of_start(a, b).tolist() == [3, 3]
