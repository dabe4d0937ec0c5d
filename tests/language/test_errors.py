"""Each line marked `// error: WORDS` or `// warning: WORDS` is reported with those words, and no other line is."""

import re

import pytest
from language.cases import diagnose, files_of, read_cases, write_files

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
    for text, encoding in [("int f;", "utf-16"), ("int größe;", "latin-1"), ('void f() { printf("ö"); }', "latin-1")]:
        path.write_bytes(text.encode(encoding))
        assert "not UTF-8" in diagnose(path)[0].message


def test_a_define_is_checked_like_a_macro(tmp_path):
    write_files(tmp_path, {"main.slang": "int f() { return A; }"})
    assert "`##` needs a token" in diagnose(tmp_path / "main.slang", defines=(("A", "## x"),))[0].message


def test_defines_and_include_folders(tmp_path):
    write_files(tmp_path, {"main.slang": "import far;", "lib/far.slang": 'void f() { static_assert(N == 3, "N"); }'})
    assert not diagnose(tmp_path / "main.slang", defines=(("N", "1 + 2"),), include_dirs=("lib",))
    assert "assertion" in diagnose(tmp_path / "main.slang", defines=(("N", "4"),), include_dirs=("lib",))[0].message
