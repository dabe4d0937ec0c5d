"""Places in users' files, and what kbuild has to say about them."""

from __future__ import annotations

import errno
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

MAX_ERRORS = 100  # in one run; and as many warnings
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_ROOM_HELP = "make room on the disk, and run the command again"

_LONGEST_MISSPELLING = 200  # comparing takes quadratic time


class Source:
    """One file's text, with `\\n` line ends. `name` is the path as messages show it."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.text.split("\n"))]

    def line_text(self, line: int) -> str:
        return self.text[self.line_starts[line - 1] : self.line_starts[line] - 1]

    def require_text(self, signs: str) -> None:
        """Raises an error at the first of `signs`, the characters that another encoding leaves when read as UTF-8."""
        for sign in signs:
            found = self.text.find(sign)
            if found >= 0:
                raise not_utf8(Span(self, found, found + 1))


class Span(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return bisect_right(self.source.line_starts, self.start)

    @property
    def column(self) -> int:
        return self.start - self.source.line_starts[self.line - 1] + 1

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def to(self, last: Span) -> Span:
        """This span stretched to the end of `last`, if that lies further on in the same file."""
        if last.source is self.source and last.end > self.end:
            return Span(self.source, self.start, last.end)
        return self

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class Note(NamedTuple):
    message: str
    span: Span | None = None


class Remark(NamedTuple):
    """What the optimiser did to a kernel, or why it could not."""

    kernel: str
    place: str  # such as "on CUDA"; empty for every back end
    note: Note


class Diagnostic(NamedTuple):
    message: str
    span: Span | None = None
    help: str | None = None
    notes: tuple[Note, ...] = ()
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        lines = [_located(self.span, self.severity, self.message)]
        lines += [_located(note.span, "note", note.message) for note in self.notes]
        return "\n".join([*lines, f"help: {self.help}"] if self.help else lines)


def _located(span: Span | None, level: str, message: str) -> str:
    return f"{span}: {level}: {message}" if span else f"{level}: {message}"


class UserError(RuntimeError):
    """An error in the project or the machine, rather than in kbuild. It is shown without a traceback."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class LimitExceeded(UserError):
    """An error that ends the whole run: no error recovery or speculative parse catches it."""


def error(message: str, span: Span | None = None, help: str | None = None, *notes: Note) -> UserError:
    return UserError(Diagnostic(message, span, help, notes))


def os_diagnostic(problem: OSError) -> Diagnostic:
    message = f"{problem.filename}: {problem.strerror}" if problem.filename else str(problem)
    return Diagnostic(message, help=NO_ROOM_HELP if problem.errno in NO_ROOM else None)


def too_many_errors() -> LimitExceeded:
    return LimitExceeded(Diagnostic(f"stopping after {MAX_ERRORS} errors"))


def not_utf8(span: Span) -> UserError:
    return error("this file is not UTF-8 text", span, "it may be in UTF-16 or Latin-1: save it as UTF-8")


def suggest(name: str, known: Iterable[str]) -> str | None:
    """A help line that names the nearest of `known`, if one is near."""
    from difflib import get_close_matches

    if len(name) > _LONGEST_MISSPELLING:
        return None
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known) if candidate != name}
    near = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"did you mean `{by_lower_case[near[0]]}`?" if near else None
