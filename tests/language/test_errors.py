"""Each line marked `// error: WORDS` or `// warning: WORDS` is reported with those words, and no other line is."""

import re

import pytest
from language.cases import diagnose, files_of, read_cases, write_files

from kbuild.compiler.syntax.cursor import MAX_NESTING

CASES = read_cases("errors")
MARK = re.compile(r"// (error|warning): (.*)")


@pytest.mark.parametrize("name", CASES)
def test_diagnostics(name, tmp_path):
    files = files_of(CASES[name])
    write_files(tmp_path, files)
    expected = {
        (file, number, mark[1]): mark[2]
        for file, text in files.items()
        for number, line in enumerate(text.splitlines(), 1)
        if (mark := MARK.search(line))
    }
    found = [
        ((each.span.source.name, each.span.line, each.severity), str(each))
        for each in diagnose(tmp_path / "main.slang")
    ]
    assert sorted(place for place, _ in found) == sorted(expected), found
    for place, said in found:
        assert expected[place] in said


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_marks_line_ends_and_accents_leave_places_alone(start, line_end, tmp_path):
    lines = ["#define SUM 1 + \\", "  2", "// größe 尺寸", "int f(int größe) { return größe + SUM + grösse; } // end"]
    path = tmp_path / "main.slang"
    path.write_bytes((start + line_end.join(lines)).encode())
    (problem,) = diagnose(path)
    assert str(problem) == "main.slang:4:41: error: cannot find `grösse`\nhelp: did you mean `größe`?"


def test_other_encodings(tmp_path):
    path = tmp_path / "main.slang"
    path.write_bytes("// größe\nint f() { return 1; }".encode("latin-1"))
    assert not diagnose(path)
    path.write_bytes("int f() { return 1; }".encode("utf-16"))
    assert "not UTF-8" in diagnose(path)[0].message


def test_defines_and_include_folders(tmp_path):
    write_files(tmp_path, {"main.slang": "import far;", "lib/far.slang": 'void f() { static_assert(N == 3, "N"); }'})
    assert not diagnose(tmp_path / "main.slang", defines=(("N", "1 + 2"),), include_dirs=("lib",))
    assert "assertion" in diagnose(tmp_path / "main.slang", defines=(("N", "4"),), include_dirs=("lib",))[0].message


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
    "$for": ("void f() { $for (i in Range(1000000000)) {} }", "at most"),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_past_a_limit(name, tmp_path):
    text, words = PAST_LIMITS[name]
    write_files(tmp_path, {"main.slang": text})
    problem = diagnose(tmp_path / "main.slang")[0]
    assert problem.span and words in problem.message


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


def test_errors_stop_at_a_hundred(tmp_path):
    write_files(tmp_path, {"main.slang": chain(300, "int fTHIS() { return absent; }")})
    *located, last = diagnose(tmp_path / "main.slang")
    assert len(located) == 100 and "stopping" in last.message
