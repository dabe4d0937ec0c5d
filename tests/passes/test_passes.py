"""What each pass does to small programs. `pytest tests/passes --update-cases` rewrites the expected IR.

A case is `[case PASS: what it shows]`, Slang text, and then `[change]`: the IR before and after the pass, as a
difference in which `-` lines go and `+` lines come. A first line such as `// checked` sets that option.
"""

import difflib
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from kbuild import UserError
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import emit_ir, pass_names

CASE = re.compile(r"^\[case ([\w.-]+): (.*?)\]\n(.*?)^\[change\]\n(.*?)\n*(?=^\[case |\Z)", re.MULTILINE | re.DOTALL)
PRELUDE = """#define KERNEL [AutoPyBindCUDA] [CUDAKernel] void k
#define THREAD (cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x)
"""
OPTIONS = {
    "// checked": {"checked": True},
    "// an entry point": {"entry_kernels": ("k",)},
    "// a plain function": {"entry_kernels": ("f",), "plain_functions": ("f",)},
    "// a plain function, not optimised": {"entry_kernels": ("f",), "plain_functions": ("f",), "optimise": False},
}


class Case(NamedTuple):
    file: Path
    pass_name: str
    title: str
    source: str
    change: str


CASES = [
    Case(file, *found)
    for file in sorted(Path(__file__).parent.glob("*.cases"))
    for found in CASE.findall(file.read_text())
]


def pass_before(name):
    names = pass_names()
    earlier = names[: names.index(name)]
    return [each for each in earlier if "." not in each or each.split(".")[0] == name.split(".")[0]][-1]


def change_made(case, folder):
    path = folder / "case.slang"
    path.write_text(PRELUDE + case.source)
    options = Options(**OPTIONS.get(case.source.partition("\n")[0], {}))
    before = emit_ir(path, options, Files(folder), pass_before(case.pass_name))
    try:
        after = emit_ir(path, options, Files(folder), case.pass_name)
    except UserError as problem:
        return f"error: {problem.diagnostics[0].message}"
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2))[2:]
    return "\n".join("..." if line.startswith("@@") else line.rstrip() for line in lines[1:]).strip("\n") or "none"


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.pass_name}: {case.title}")
def test_change(case, tmp_path, request):
    change = change_made(case, tmp_path)
    if request.config.getoption("--update-cases"):

        def updated(found):
            is_this = found.group(1, 2) == (case.pass_name, case.title)
            return f"[case {found[1]}: {found[2]}]\n{found[3]}[change]\n{change if is_this else found[4]}\n\n"

        case.file.write_text(CASE.sub(updated, case.file.read_text()).rstrip("\n") + "\n")
    else:
        assert change == case.change


def test_each_pass_has_a_case_that_it_changes():
    """A pass that both back ends share needs one for either."""
    shown = {case.pass_name.rpartition(".")[2] for case in CASES if case.change != "none"}
    assert shown == {name.rpartition(".")[2] for name in pass_names()} - {"check"}


def test_a_wrong_name_lists_the_passes(tmp_path):
    with pytest.raises(UserError, match=r"(?s)no pass called `vectorize`.*check, .*differentiate, .*cpu\.vectorise"):
        emit_ir(tmp_path / "unread.slang", Options(), Files(tmp_path), "vectorize")
