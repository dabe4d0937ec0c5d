"""What the compiler is told. Light enough for a no-op build to import."""

from __future__ import annotations

from typing import Literal, NamedTuple

from kbuild.diagnostics import Span

Backend = Literal["cuda", "cpu"]
BACKENDS: tuple[Backend, ...] = ("cuda", "cpu")
STAGES = ("ast", "ir", "cuda", "cpu", "torch", "header", "block")


class Options(NamedTuple):
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    backends: tuple[Backend, ...] = BACKENDS
    checked: bool = False
    line_info: bool = False  # `#line` directives, which make a moved line recompile
    optimise: bool = True  # whether kernels get faster variants


class BlockOptions(NamedTuple):
    kernel: str | None = None  # the only one to print
    size: int | None = None
    shape: tuple[int, ...] = ()  # of every tensor


class Located(NamedTuple):
    """A string from the manifest. Where `span.text` equals `text`, an error may point inside it."""

    text: str
    span: Span


class Output(NamedTuple):
    parameter: Located
    shape: Located | tuple[Located, ...]  # `x.shape`, or one expression a dimension


class EntryPoint(NamedTuple):
    """A manifest's entry point, its expressions still text. It has `threads` or `grid`; the other is empty."""

    name: Located
    kernel: Located
    outputs: tuple[Output, ...] = ()
    threads: tuple[Located, ...] = ()
    grid: tuple[Located, ...] = ()
    block: tuple[Located, ...] = ()
    bind: tuple[tuple[Located, Located], ...] = ()  # (parameter, expression)
    require: tuple[Located, ...] = ()
