"""Finds device variables that a bare kernel, which is built apart, would not share with its file's host code."""

from __future__ import annotations

import re

from kbuild.diagnostics import Source, Span, error

_HOST_ACCESS = re.compile(
    r"""//[^\n]* | /\*.*?\*/
    | \b(?: cudaMemcpyToSymbol\w* \s*\( | (?:cudaMemcpyFromSymbol\w*|cudaGetSymbolAddress) \s*\( [^,;]+ , )
      \s* (?:\w*::)* (?P<copied>\w+)
    | \b__managed__\b [^;=\[(]*? (?P<managed>\w+) \s*[;=\[]""",
    re.VERBOSE | re.S,
)
_FUNCTION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{(.*?)^\}", re.S | re.M)
_VARIABLE = re.compile(r"^[.\w ]*\.(?:global|const) .*? ([\w$]+)(?:\[\d*\])?(?: =.*)?;", re.M)


def reject_shared_variables(source: Source, ptx: str, kernels: dict[str, str]) -> None:
    """Raises an error if host code and a kernel use one device variable. `kernels` maps names to symbols."""
    bodies, variables = dict(_FUNCTION.findall(ptx)), set(_VARIABLE.findall(ptx))
    for access in _HOST_ACCESS.finditer(source.text):
        group = access.lastgroup
        if not group:
            continue
        name = access[group]
        symbols = {each for each in variables if each == name or re.search(rf"{len(name)}{name}E?$", each)}
        for kernel, symbol in kernels.items():
            if symbols & _mentioned(symbol, bodies):
                raise error(
                    f"host code uses `{name}`, but bare kernel `{kernel}` has a copy of its own",
                    Span(source, *access.span(group)),
                    "pass it to the kernel as a parameter, or launch the kernel from host code",
                )


def _mentioned(symbol: str, bodies: dict[str, str]) -> set[str]:
    """The names in a function, and in all that it calls."""
    found, pending = {symbol}, [symbol]
    while pending:
        new = set(re.findall(r"[\w$]+", bodies.get(pending.pop(), ""))) - found
        found |= new
        pending += new
    return found
