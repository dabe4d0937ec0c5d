"""Reads files of `[case name]` sections, and checks Slang text in this process."""

import re
from pathlib import Path

from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import check_source
from kbuild.diagnostics import UserError

HERE = Path(__file__).parent


def _sections(kind, text):
    first, *rest = re.split(rf"^\[{kind} ([\w./-]+)\]\n", text, flags=re.MULTILINE)
    return first, list(zip(rest[::2], rest[1::2], strict=True))


def read_cases(folder):
    paths = sorted((HERE / folder).glob("*.cases"))
    cases = [case for path in paths for case in _sections("case", path.read_text(encoding="utf-8"))[1]]
    assert len(dict(cases)) == len(cases), "two cases have one name"
    return dict(cases)


def files_of(case, main="main.slang"):
    """A case is one file's text, and then any `[file name]` sections."""
    first, others = _sections("file", case)
    return {main: first} | dict(others)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def diagnose(path, **options):
    """Its errors and warnings."""
    try:
        return check_source(path, Options(**options), Files(path.parent)).warnings
    except UserError as problem:
        return problem.diagnostics


def value_files(name, case):
    """A value case is declarations, `---` and a kernel's body, which gives its results to `put`.

    `zero` is not known when compiling, and so keeps things from being folded.
    """
    files = files_of(case, f"{name}.slang")
    declarations, _, body = files[f"{name}.slang"].rpartition("---\n")
    files[f"{name}.slang"] = f"""{declarations}
#define put(...) (y[written++] = double(__VA_ARGS__))
[AutoPyBindCUDA] [CUDAKernel] void case_{name}(TensorView<double> y, int zero)
{{
int written = 0;
{body}
}}
"""
    return files
