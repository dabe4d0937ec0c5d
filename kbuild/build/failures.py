"""From a failed command's log to one diagnostic."""

from __future__ import annotations

import os
import re

from kbuild.build.steps import Step
from kbuild.build.workspace import Workspace
from kbuild.diagnostics import Diagnostic, Note, Source, Span

_KILLED = re.compile(r"Killed signal terminated|died due to signal 9|^Killed$|virtual memory exhausted", re.M)
_KILLED_STATUS = 128 + 9
_LOCATED = (
    re.compile(r"(?P<file>.+?):(?P<line>\d+):(?:\d+:)? (?:fatal )?error: (?P<text>.*)"),  # gcc and clang
    re.compile(r"(?P<file>.+?)\((?P<line>\d+)\): (?:catastrophic )?error[^:]*: (?P<text>.*)"),  # nvcc
)
_ERROR = re.compile(r"\b(error|fatal)\b ?.*:|undefined reference|multiple definition|not found|cannot find", re.I)


def explain_failure(workspace: Workspace, step: Step, status: int) -> Diagnostic:
    path = workspace.folder / step.log
    log = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    notes = (Note(f"the full log is in {workspace.shown(step.log)}"),)
    if status == _KILLED_STATUS or _KILLED.search(log):
        advice = "run fewer compilers at once: `-j 1`, or MAX_JOBS=1"
        return Diagnostic(f"`{step.name}` was killed, most likely for lack of memory", None, advice, notes)
    lines = log.strip().splitlines()
    if "Traceback (most recent call last):" in lines:
        return Diagnostic(f"internal error in `{step.name}`: {lines[-1]}", None, "this is a bug in kbuild", notes)
    first = next((line for line in lines if _ERROR.search(line)), lines[-1] if lines else f"exit status {status}")
    for pattern in _LOCATED:
        if (found := pattern.match(first)) and (span := _line(workspace, found["file"], int(found["line"]))):
            return Diagnostic(found["text"], span, None, (Note(f"in `{step.name}`"), *notes))
    return Diagnostic(f"`{step.name}` failed: {first.strip()}", None, None, notes)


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
