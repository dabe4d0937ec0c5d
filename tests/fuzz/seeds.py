"""The project's own sources and manifests, cut into small inputs."""

import re
from functools import cache
from pathlib import Path

from language.cases import read_cases, value_files

CHECKOUT = Path(__file__).resolve().parents[2]
TOKEN = re.compile(
    r"""\s*(?:"(?:[^"\\\n]|\\.)*"|\d[\w.]*|\w+|<<=?|>>=|[-+*/%&|^<>=!]=|\+\+|--|&&|\|\||->|::|\S)""", re.ASCII
)

_FOLDERS = ("tests", "benchmarks", "examples", "sample_project", "templates")
_NOISE = re.compile(r"//.*|^\s*(#include|import) .*", re.MULTILINE)
_DEFINES = "#define FACTOR 2\n#define TILE 8\n"


def _files(pattern):
    found = (path for folder in _FOLDERS for path in (CHECKOUT / folder).rglob(pattern))
    return sorted(path for path in found if {".kbuild", "held_out"}.isdisjoint(path.parts))


def _declarations(text):
    """The top-level ones. A directive is one too."""
    found, current, depth = [], "", 0
    for line in text.splitlines(keepends=True):
        current += line
        depth += line.count("{") - line.count("}")
        if depth == 0 and re.search(r"[;}]\s*$|^#.*[^\\]$", line):
            found.append(current)
            current = ""
    return found


def _name(declaration):
    head = re.sub(r"\[.*?\]|<.*?>", " ", declaration)
    named = re.search(r"(?:#define|struct|interface|enum|namespace|extension) +(\w+)|(\w+)\s*[(=;]", head)
    return named and (named[1] or named[2])


def _with_needs(text, is_wanted):
    """Each wanted declaration, with just the others that it seems to need."""
    declarations = _declarations(_NOISE.sub("", text))
    for wanted in declarations:
        if is_wanted(wanted) and "#define" not in wanted:
            kept, count = {wanted}, 0
            while len(kept) > count:
                count, words = len(kept), {"operator", *re.findall(r"\w+", "".join(kept))}
                kept |= {each for each in declarations if _name(each) in words and not each.lstrip().startswith("CASE")}
            yield "".join(each for each in declarations if each in kept)


def _is_kernel(declaration):
    return re.search(r"CUDAKernel|TorchEntryPoint|DeviceExport|^(CASE|KERNEL)", declaration, re.M)


def _is_plain_function(declaration):
    is_type = re.match(r"\s*(struct|interface|enum|namespace|extension)\b", declaration)
    return re.search(r"\)\s*\{", declaration) and not is_type and not _is_kernel(declaration)


def last_function(text):
    """The name and the text of its last plain function."""
    functions = [each for each in _declarations(text) if _is_plain_function(each)]
    return (_name(functions[-1]), functions[-1]) if functions else (None, "")


def _slang_texts():
    """Those of the files, and of the manual's examples."""
    common = _DEFINES + (CHECKOUT / "tests/autodiff/kernels/case.slang").read_text()
    return [
        common + text
        for text in [*(path.read_text(encoding="utf-8") for path in _files("*.slang")), *_examples("slang")]
    ]


def _examples(language):
    pages = [page.read_text(encoding="utf-8") for page in sorted((CHECKOUT / "docs").glob("*.md"))]
    return [text for page in pages for text in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)]


@cache
def sources():
    cases = [next(iter(value_files(name, case).values())) for name, case in read_cases("values").items()]
    kernels = [kernel for text in _slang_texts() for kernel in _with_needs(text, _is_kernel)]
    return [re.sub("//.*", "", text) for text in cases] + kernels


@cache
def functions():
    return [function for text in _slang_texts() for function in _with_needs(text, _is_plain_function)]


@cache
def faulty_sources():
    return [case.partition("\n[file ")[0] for case in read_cases("errors").values()]


@cache
def manifest_lines():
    texts = [path.read_text(encoding="utf-8") for path in _files("kbuild.toml*")] + _examples("toml")
    return sorted({line for text in texts for line in text.splitlines() if line.strip()})
