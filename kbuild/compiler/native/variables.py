"""Finds device variables that a bare kernel, which is built apart, would not share with its file's host code."""

from __future__ import annotations

import re

from kbuild.compiler.native.needs import Ptx
from kbuild.diagnostics import Source, Span, error

_HOST_ACCESS = re.compile(
    r"""//[^\n]* | /\*.*?\*/
    | \b(?: cudaMemcpyToSymbol\w* \s*\( | (?:cudaMemcpyFromSymbol\w*|cudaGetSymbolAddress) \s*\( [^,;]+ , )
      \s* (?:\w*::)* (?P<copied>\w+)
    | \b__managed__\b [^;=\[(]*? (?P<managed>\w+) \s*[;=\[]""",
    re.VERBOSE | re.S,
)
_VARIABLE = re.compile(r"^[.\w ]*\.(?:global|const) .*? ([\w$]+)(?:\[\d*\])?(?: =.*)?;", re.M)


def reject_shared_variables(source: Source, ptx: Ptx, kernels: dict[str, str]) -> None:
    """Raises an error if host code and a kernel use one device variable. `kernels` maps names to symbols."""
    variables = set(_VARIABLE.findall(ptx.text))
    for access in _HOST_ACCESS.finditer(source.text):
        group = access.lastgroup
        if not group:
            continue
        name = access[group]
        symbols = {each for each in variables if each == name or re.search(rf"{len(name)}{name}E?$", each)}
        for kernel, symbol in kernels.items():
            if symbols & ptx.mentioned_by(symbol):
                raise error(
                    f"host code uses `{name}`, but bare kernel `{kernel}` has a copy of its own",
                    Span(source, *access.span(group)),
                    "pass it to the kernel as a parameter, or launch the kernel from host code",
                )
