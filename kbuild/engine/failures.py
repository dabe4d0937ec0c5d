"""Turns a compiler's log into diagnostics."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Iterator
from itertools import islice, takewhile

from kbuild.diagnostics import NO_ROOM, NO_ROOM_HELP, Diagnostic, Note, Source, Span
from kbuild.engine.steps import Step
from kbuild.engine.workspace import Workspace

_KILLED = re.compile(r"Killed signal terminated|died due to signal 9|^Killed$|virtual memory exhausted", re.M)
_KILLED_STATUS = 128 + 9
# As gcc and clang say it, and as nvcc does.
_LOCATED = (
    re.compile(r"(?P<file>\S.*?):(?P<line>\d+):(?:\d+:)? (?:fatal )?(?P<kind>error|warning): (?P<text>.*)"),
    re.compile(r"(?P<file>\S.*?)\((?P<line>\d+)\): (?:catastrophic )?(?P<kind>error|warning)[^:]*: (?P<text>.*)"),
)
# How the compiler got to a line: gcc says so before the error, and nvcc after it.
_GCC_TRACE = re.compile(
    r"(?:In file included| +) ?from (?=\S)(.+?):(\d+)[:,]|(\S.*?):(\d+):\d+: +(?:required|in expansion)"
)
_NVCC_TRACE = re.compile(r".* at line (?P<line>\d+) of \"?(?P<file>.+?)\"?$")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_NEARLY_NOTHING = 16 << 10  # bytes
_MOST_WARNINGS = 10  # of a step
_ERROR = re.compile(r"\b(error|fatal)\b ?.*:|undefined reference|multiple definition|not found|cannot find", re.I)


def explain_failure(workspace: Workspace, step: Step, status: int) -> Diagnostic:
    log = _log(workspace, step)
    notes: tuple[Note, ...] = (Note(f"the full log is in {workspace.shown(step.log)}"),)
    if status == _KILLED_STATUS or _KILLED.search(log):
        advice = "run fewer compilers at once: `-j 1`, or MAX_JOBS=1"
        return Diagnostic(f"`{step.name}` was killed, most likely for lack of memory", None, advice, notes)
    reason = _lack_of_room(workspace, log)
    if reason:
        return Diagnostic(f"`{step.name}` could not write its files: {reason}", None, NO_ROOM_HELP, notes)
    lines = log.strip().splitlines()
    if "Traceback (most recent call last):" in lines:
        return Diagnostic(f"internal error in `{step.name}`: {lines[-1]}", None, "this is a bug in kbuild", notes)
    for index, found in _located(lines, "error"):
        span = _line(workspace, found["file"], int(found["line"]))
        if span:
            notes = (Note(f"in `{step.name}`"), *notes)
            own = next(filter(_is_own, [span, *_trace(workspace, lines, index)]), span)
            notes = notes if own is span else (Note("the compiler found it here", span), *notes)
            return Diagnostic(found["text"], own, step.help, notes)
        return Diagnostic(f"`{step.name}` failed: {lines[index]}", None, None, notes)
    candidates = (line for line in lines if _ERROR.search(line) and "warning" not in line and not line[:1].isspace())
    first = next(candidates, lines[-1] if lines else f"exit status {status}")
    return Diagnostic(f"`{step.name}` failed: {first.strip()}", None, None, notes)


def compiler_warnings(workspace: Workspace, step: Step) -> list[Diagnostic]:
    """The warnings about the project's own files, each once: nvcc repeats them for every architecture."""
    said = (found.group("file", "line", "text") for _, found in _located(_log(workspace, step).splitlines(), "warning"))
    spans = ((text, _line(workspace, file, int(line))) for file, line, text in dict.fromkeys(said))
    warnings = (Diagnostic(text, span, severity="warning") for text, span in spans if span and _is_own(span))
    return list(islice(warnings, _MOST_WARNINGS))


def _lack_of_room(workspace: Workspace, log: str) -> str | None:
    """Why the step could not write its files, if that is why it failed. On a full disk, the log may be cut short."""
    disk = shutil.disk_usage(workspace.folder)
    if disk.free < _NEARLY_NOTHING < disk.total:  # some file systems report no sizes
        return os.strerror(errno.ENOSPC)
    return next((said for said in (*map(os.strerror, NO_ROOM), "File size limit exceeded") if said in log), None)


def _log(workspace: Workspace, step: Step) -> str:
    path = workspace.folder / step.log
    return _COLOUR.sub("", path.read_text(encoding="utf-8", errors="replace")) if path.exists() else ""


def _located(lines: list[str], kind: str) -> Iterator[tuple[int, re.Match[str]]]:
    for index, line in enumerate(lines):
        found = next(filter(None, (pattern.match(line) for pattern in _LOCATED)), None) if kind in line else None
        if found and found["kind"] == kind:
            yield index, found


def _is_own(span: Span) -> bool:
    """Whether a span is in the project's own sources, rather than outside it or in an environment or build folder."""
    return not span.source.name.startswith(("/", ".")) and "site-packages/" not in span.source.name


def _trace(workspace: Workspace, lines: list[str], index: int) -> Iterator[Span]:
    """The lines that led to the error at `index`, the nearest first."""
    places = [
        found.group("file", "line")
        for line in takewhile(str.strip, lines[index:])
        if (found := _NVCC_TRACE.match(line))
    ]
    earlier = [found for line in lines[:index] if (found := _GCC_TRACE.match(line))]
    places += [(found[1] or found[3], found[2] or found[4]) for found in reversed(earlier)]
    return filter(None, (_line(workspace, file, int(line)) for file, line in places))


def _line(workspace: Workspace, file: str, number: int) -> Span | None:
    path = workspace.folder / file
    if not path.is_file():
        path = workspace.root / file  # as a `#line` directive names it
    if not path.is_file():
        return None
    source = Source(workspace.shown(os.path.realpath(path)), path.read_text(encoding="utf-8-sig", errors="replace"))
    if not 0 < number < len(source.line_starts):
        return None
    start, text = source.line_starts[number - 1], source.line_text(number)
    return Span(source, start + len(text) - len(text.lstrip()), start + len(text.rstrip()))
