"""Past a limit there is a located error, and within one the output stays in proportion."""

import pytest
import torch
from language.cases import diagnose, write_files

from kbuild.compiler.autodiff import differentiate
from kbuild.compiler.check import program
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_source
from kbuild.compiler.syntax import cursor, lexer, preprocessor
from kbuild.compiler.syntax.cursor import MAX_NESTING
from kbuild.diagnostics import UserError


def chain(count, line):
    return "\n".join(line.replace("THIS", str(index + 1)).replace("LAST", str(index)) for index in range(count))


PAST_LIMITS = {
    "parentheses": ("static const int a = " + "(" * 5000 + "1" + ")" * 5000 + ";", "nested"),
    "blocks": ("void f() " + "{" * 5000 + "}" * 5000, "nested"),
    "signs": ("static const int a = " + "- " * 5000 + "1;", "nested"),
    "generic arguments": ("typealias T = " + "Ptr<" * 5000 + "int" + ">" * 5000 + ";", "nested"),
    "macros": ("#define M0 " + "x " * 500 + "\n" + chain(60, "#define MTHIS MLAST MLAST") + "\nM60", "macros expand"),
    "structs": ("struct S0 {}\n" + chain(200, "struct STHIS { SLAST s; }"), "hold each other"),
    "constants": (chain(500, "static const int cLAST = cTHIS;") + "static const int c500 = 1;", "depend on each other"),
    "instances": ("int f<let N : int>() { return f<N + 1>(); } int g() { return f<0>(); }", "instantiated"),
    "growing types": ("void f<T>(T t) { f(makeTuple(t, t)); } void g() { f(1); }", "grown"),
    "array": ("void f() { float a[100000][100000]; }", "MiB"),
    "dimensions": ("void f() { float a" + "[1]" * 65 + "; }", "64 dimensions"),
    "quoting": ("#define Q(a) #a\n#define E(a) Q(a)\n" + "E(" * 60 + '"x"' + ")" * 60, "macros expand"),
    "open raw strings": ('R"(' * 100_000, "never closed"),
    "open strings": ('"\\' * 100_000, "never closed"),
    "printf": ('void f(float4x4 m) { printf("%f %f %f", m, m, m); }', "at most 32"),
    "types of a union": (
        "interface I {}\n" + chain(300, "struct STHIS : I {} I makeTHIS() { return STHIS(); }"),
        "256 types",
    ),
    "unions that grow": (
        "interface I { I next(); } struct S<let N : int> : I { I next() { return S<N + 1>(); } }"
        "void f() { I i = S<0>(); i = i.next(); }",
        "256 types",
    ),
    "bases": ("struct S0 {}\n" + chain(200, "struct STHIS : SLAST {}"), "hold each other"),
    "$for": ("void f() { $for (i in Range(1000000000)) {} }", "at most"),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_past_a_limit(name, tmp_path):
    text, words = PAST_LIMITS[name]
    write_files(tmp_path, {"main.slang": text})
    problem = diagnose(tmp_path / "main.slang")[0]
    assert problem.span and words in problem.message


VAST = {
    "trial parses": "int f() { return " + "a<(" * 50 + "1" + ")" * 50 + "; }",
    "trial conversions": "struct S0 { int a; }\n"
    + chain(40, "struct STHIS { SLAST s; __init(SLAST t) { s = t; } }")
    + f"void f() {{ S40 s = {'{' * 41}1{'}' * 41}; }}",
    "default arguments": "int f0() { return 1; }\n"
    + chain(40, "int fTHIS(int a = fLAST() + fLAST()) { return a; }")
    + "int g() { return f40(); }",
    "field defaults": "struct S0 { int8_t a = 1; }\n"
    + chain(22, "struct STHIS { SLAST a; SLAST b; }")
    + "void f() { S22 s; }",
    "repeated constants": "struct S { float v = 1; } static const S table[2000][2000] = {};",
    "types": chain(40, "struct SLAST<let N : int> { STHIS<2 * N>* a; STHIS<2 * N + 1>* b; }")
    + "struct S40<let N : int> {} void f(S0<0> s) {}",
    "deferred": "void f(int n) { " + "defer n++; if (n > 0) return; " * 200 + "}",
    "growing packs": "void f<each T>(T t) { f(t, t); } void g() { f(1); }",
    "unrolling": "void f() { $for (i in Range(10000)) {" + "{}" * 100 + "} }",
    "matrices": "void f(inout matrix<float, 64, 64> m) { " + "m = m * m + m; " * 200 + "}",
    "derivatives": "struct S0 : IDifferentiable { float a; }\n"
    + chain(21, "struct STHIS : IDifferentiable { SLAST a; SLAST b; }")
    + "[Differentiable] [PreferRecompute] S21 same(S21 s) { return s; }"
    + "[CUDAKernel] [Differentiable] void run(DiffTensorView x, DiffTensorView y)"
    + f"{{ S21 s; s{'.a' * 22} = x[0]; y[0] = same(s){'.a' * 22}; }}",
}


@pytest.mark.parametrize("name", VAST)
def test_a_small_source_for_a_vast_program(name, tmp_path, monkeypatch):
    for module, allowance in ((cursor, "STEPS"), (program, "STEPS"), (differentiate, "DERIVATIVE_STEPS")):
        monkeypatch.setattr(module, allowance, 5000)  # the real one takes seconds to spend
    write_files(tmp_path, {"main.slang": VAST[name]})
    problem = diagnose(tmp_path / "main.slang")[-1]
    assert problem.span.source.name == "main.slang" and "expands past the limit" in problem.message


@pytest.mark.parametrize("text", [";" * 2000, '#include "part.h"\n' * 20])
def test_too_many_tokens(text, tmp_path, monkeypatch):
    for module in (lexer, preprocessor):
        monkeypatch.setattr(module, "MAX_TOKENS", 1000)
    write_files(tmp_path, {"main.slang": text, "part.h": ";" * 100})
    (problem,) = diagnose(tmp_path / "main.slang")
    assert problem.span.source.name == "main.slang" and "1,000 tokens" in problem.message


def compiled(text, folder):
    write_files(folder, {"main.slang": text})
    return compile_source(folder / "main.slang", Options(), Files(folder), "kb")


def test_a_tree_of_calls_is_not_left_for_compilers_to_inline(tmp_path):
    def tree(depth):
        levels = chain(depth, "[ForceInline] float fTHIS(float a) { return fLAST(fLAST(a)); }")
        kernel = f"[CUDAKernel] void run(TensorView<float> y) {{ y[0] = f{depth}(y[1]); }}"
        return compiled(f"float f0(float a) {{ return a * a; }}\n{levels}\n{kernel}", tmp_path)

    small, vast = tree(6), tree(40)
    assert "NOINLINE" not in small.cuda + small.cpu
    assert vast.cuda.count("KB_NOINLINE") == vast.cpu.count("KB_NOINLINE") >= 3


def test_too_many_static_variables(tmp_path):
    text = chain(300, "static int sTHIS;") + f"[CUDAKernel] void run() {{ {chain(300, 'sTHIS++;')} }}"
    with pytest.raises(UserError, match=r"main.slang:300:.*256 `static` variables"):
        compiled(text, tmp_path)


def test_a_large_initial_value_is_copied_whole(load_text, device):
    module = load_text("""
        [CUDAKernel] void run(TensorView<float> y, int i) { float a[16000] = { 1, 2 }; a[i] = 5; y[0] = a[i - 1]; }""")
    y = torch.zeros(1, device=device)
    module.run(y=y, i=2).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
    assert y.item() == 2


def test_within_the_limits(tmp_path):
    deep = MAX_NESTING - 10
    text = f"""
        #if {" + ".join(["1"] * 3000)}
        int f0(int x) {{ return {"(" * deep}x{")" * deep}; }}
        #endif
        {chain(1000, "int fTHIS(int x) { return fLAST(x); }")}
        [CUDAKernel] void run(TensorView<int> y)
        {{
            {"if (y[0] > 0) " * deep} y[0] = f1000({" + ".join(["y[1]"] * 2000)});
            {chain(1000, "if (y[0] == THIS) y[1] = LAST; else")} y[1] = 0;
        }}"""
    write_files(tmp_path, {"main.slang": text})
    assert not diagnose(tmp_path / "main.slang")


@pytest.mark.parametrize("line", ["int fTHIS() { return absent; }", "int ) ;", "#error THIS"])
def test_errors_stop_at_a_hundred(line, tmp_path):
    write_files(tmp_path, {"main.slang": chain(300, line)})
    *located, last = diagnose(tmp_path / "main.slang")
    assert len(located) == 100 and "stopping" in last.message


@pytest.mark.parametrize("line", ["[Odd] void fTHIS() {}", "#warning THIS"])
def test_warnings_stop_at_a_hundred(line, tmp_path):
    write_files(tmp_path, {"main.slang": chain(300, line)})
    assert [each.severity for each in diagnose(tmp_path / "main.slang")] == ["warning"] * 100
