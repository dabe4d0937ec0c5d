"""The project's own sources and manifests, cut into small inputs."""

import re
from functools import cache
from pathlib import Path

from language.cases import read_cases, value_files

CHECKOUT = Path(__file__).resolve().parents[2]
TOKEN = re.compile(
    r"""\s*(?:"(?:[^"\\\n]|\\.)*"|\d[\w.]*|\w+|<<=?|>>=|[-+*/%&|^<>=!]=|\+\+|--|&&|\|\||->|::|\S)""", re.ASCII
)

_FOLDERS = ("tests", "benchmarks", "sample_project", "templates")
_NOISE = re.compile(r"//.*|^\s*(#include|import) .*", re.MULTILINE)
_DEFINES = "#define FACTOR 2\n#define TILE 8\n"


def _files(pattern):
    found = (path for folder in _FOLDERS for path in (CHECKOUT / folder).rglob(pattern))
    return sorted(path for path in found if ".kbuild" not in path.parts)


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


def kernels_in(text):
    """Each kernel, with just the declarations that it seems to need."""
    declarations = _declarations(_NOISE.sub("", text))
    for kernel in declarations:
        if re.search(r"CUDAKernel|TorchEntryPoint|DeviceExport|^CASE", kernel, re.M) and "#define" not in kernel:
            kept, count = {kernel}, 0
            while len(kept) > count:
                count, words = len(kept), {"operator", *re.findall(r"\w+", "".join(kept))}
                kept |= {each for each in declarations if _name(each) in words and not each.lstrip().startswith("CASE")}
            yield "".join(each for each in declarations if each in kept)


@cache
def sources():
    cases = [next(iter(value_files(name, case).values())) for name, case in read_cases("values").items()]
    common = _DEFINES + (CHECKOUT / "tests/autodiff/kernels/case.slang").read_text()
    kernels = [kernel for path in _files("*.slang") for kernel in kernels_in(common + path.read_text(encoding="utf-8"))]
    return [re.sub("//.*", "", text) for text in cases] + kernels


@cache
def faulty_sources():
    return [case.partition("\n[file ")[0] for case in read_cases("errors").values()]


@cache
def manifest_lines():
    texts = [path.read_text(encoding="utf-8") for path in _files("kbuild.toml*")]
    for page in sorted((CHECKOUT / "docs").glob("*.md")):
        texts += re.findall(r"```toml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return sorted({line for text in texts for line in text.splitlines() if line.strip()})
