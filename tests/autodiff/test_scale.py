"""Derivatives grow linearly with the source, or are refused past a stated limit."""

import pytest

from kbuild import UserError
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import emit_stage


def chain(depth, body, first="return sin(v);"):
    """`body` calls the function before it as `f`."""
    bodies = [first, *(body.replace("f(", f"f{level}(") for level in range(depth))]
    functions = [f"[Differentiable] float f{level}(float v) {{ {text} }}" for level, text in enumerate(bodies)]
    kernel = f"[CUDAKernel] [Differentiable] void run(DiffTensorView x, DiffTensorView y) {{ y[0] = f{depth}(x[0]); }}"
    return "\n".join(["groupshared float gain;", *functions, kernel])


@pytest.fixture
def lines(tmp_path):
    def count(text):
        (path := tmp_path / "chain.slang").write_text(text)
        return emit_stage(path, "ir", Options(), Files(tmp_path)).count("\n")

    return count


@pytest.mark.parametrize("body", ["return f(f(v)) * v;", "for (int i = 0; i < int(v); i++) v = f(v); return v;"])
def test_code_is_linear_in_the_depth_of_calls(lines, body):
    assert lines(chain(48, body)) < 5 * lines(chain(12, body))


def test_a_tree_of_calls_that_must_be_inlined_has_a_limit(lines, monkeypatch):
    monkeypatch.setattr("kbuild.compiler.autodiff.prepare.MAX_EXPANSION", 1000)
    with pytest.raises(UserError, match=r"chain.slang:\d+:\d+: error: the derivative of `f\d+` needs over 1,000"):
        lines(chain(40, "return f(f(v));", "return sin(v) * gain;"))
