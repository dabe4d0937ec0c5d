"""What the command line shows. rich is imported only when there is something to draw."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from kbuild.diagnostics import Diagnostic, Remark, Span, UserError, os_diagnostic
from kbuild.engine.steps import Observer, Ran

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.text import Text

MAX_LINE = 160
MAX_MESSAGE = 2000
_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold green"}
_GUTTER = "bold blue"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _console() -> Console:
    from rich.console import Console

    return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def _printable(text: str) -> str:
    """The text, shortened and without control characters, so that it can neither steer the terminal nor flood it."""
    if len(text) > MAX_MESSAGE:
        text = f"{text[: MAX_MESSAGE // 2]}...{text[-MAX_MESSAGE // 2 :]}"
    return _CONTROLS.sub("\ufffd", text).replace("\t", "    ")


def render(diagnostic: Diagnostic) -> Text:
    """A diagnostic as the terminal shows it.

    error: unknown name `widht`
     --> blur.slang:5:12
      |
    5 |     y[0] = widht;
      |            ^^^^^
      = help: did you mean `width`?
    """
    from rich.text import Text

    spans = [span for span in (diagnostic.span, *(note.span for note in diagnostic.notes)) if span]
    margin = " " * max((len(str(span.line)) for span in spans), default=1)
    style = _STYLES[diagnostic.severity]
    lines = [Text.assemble((diagnostic.severity, style), (f": {_printable(diagnostic.message)}", "bold"))]
    if diagnostic.span:
        lines += _excerpt(diagnostic.span, margin, style)
    remarks = [("note", note.message, note.span) for note in diagnostic.notes]
    for label, message, span in remarks + ([("help", diagnostic.help, None)] if diagnostic.help else []):
        if span:
            lines += [Text.assemble((label, _STYLES["note"]), f": {_printable(message)}")]
            lines += _excerpt(span, margin, _STYLES["note"])
        else:
            lines += [Text.assemble((f"{margin} = ", _GUTTER), (label, "bold"), f": {_printable(message)}")]
    return Text("\n").join(lines)


def _excerpt(span: Span, margin: str, style: str) -> Iterator[Text]:
    from rich.cells import cell_len
    from rich.text import Text

    line, start = span.source.line_text(span.line), span.column - 1
    end = start + span.end - span.start
    first = max(0, min(start - MAX_LINE // 2, len(line) - MAX_LINE))
    last = first + MAX_LINE
    before = ("..." if first > 0 else "") + _printable(line[first:start])
    marked = _printable(line[start : min(end, last)])
    after = _printable(line[end:last]) + ("..." if last < len(line) else "")
    yield Text.assemble((f"{margin}--> ", _GUTTER), _printable(str(span)))
    yield Text.assemble((f"{margin} |", _GUTTER))
    yield Text.assemble((f"{span.line:>{len(margin)}} | ", _GUTTER), before + marked + after)
    yield Text.assemble((f"{margin} | ", _GUTTER), " " * cell_len(before), ("^" * max(1, cell_len(marked)), style))


def as_json(diagnostic: Diagnostic) -> dict[str, object]:
    notes = [{"message": note.message, **_place(note.span)} for note in diagnostic.notes]
    said = {"severity": diagnostic.severity, "message": diagnostic.message}
    return {**said, **_place(diagnostic.span), "help": diagnostic.help, "notes": notes}


def _place(span: Span | None) -> dict[str, object]:
    keys = ("file", "line", "column", "end_line", "end_column")
    if span is None:
        return dict.fromkeys(keys)
    end = span._replace(start=min(span.end, len(span.source.text)))
    return dict(zip(keys, (span.source.name, span.line, span.column, end.line, end.column), strict=True))


def diagnostics_of(problem: UserError | OSError) -> tuple[Diagnostic, ...]:
    if isinstance(problem, UserError):
        return problem.diagnostics
    return (os_diagnostic(problem),)


def show(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        console = _console()
        for diagnostic in diagnostics:
            console.print(render(diagnostic), end="\n\n")
        errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
        if errors > 1:
            console.print(f"{errors} errors", style=_STYLES["error"])


def _by_line(remarks: Sequence[Remark]) -> Iterator[str]:
    """The lines that `--explain` prints for the optimiser's remarks, grouped by source line.

    gelu.slang:9: result[i] = geluOf(x[i]);
        gelu, gelu.bwd on CUDA:
            `x` moves 16 bytes at a time
            `result` moves 16 bytes at a time
    """
    kernels: dict[tuple[str, int, str], dict[tuple[str, str], dict[str, None]]] = {}
    for kernel, place, (message, span) in remarks:
        line = (span.source.name, span.line, span.source.line_text(span.line).strip()) if span else ("", 0, "")
        kernels.setdefault(line, {}).setdefault((place, message), {})[kernel] = None
    for (file, number, text), by_message in sorted(kernels.items()):
        messages: dict[str, list[str]] = {}
        for (place, message), names in by_message.items():
            messages.setdefault(f"{', '.join(names)} {place}".strip(), []).append(message)
        yield f"{file}:{number}: {text[:MAX_LINE]}" if file else "elsewhere:"
        for subject, listed in messages.items():
            if len(listed) == 1:
                yield f"    {subject}: {listed[0]}"
            else:
                yield f"    {subject}:"
                yield from (f"        {message}" for message in listed)


class BuildReport(Observer):
    """A progress bar on a terminal; a line for each step in a log, or when reasons are wanted."""

    def __init__(self, explain: bool = False) -> None:
        self.ran: list[Ran] = []
        self.warnings: list[Diagnostic] = []
        self.files: Callable[[], Mapping[str, str | None]] = dict
        self.explains = explain
        self._explained: list[list[str]] = []
        self._on_terminal = sys.stderr.isatty()
        self._progress: Progress | None = None

    def _say(self, line: str) -> None:
        print(_printable(line), file=sys.stderr, flush=True)  # a running bar redirects it above itself

    def waiting(self, folder: str) -> None:
        self._say(f"waiting for another build in {folder}")

    def installing(self, what: str) -> None:
        self._say(f"installing {what}")

    def starting(self, most_steps: int) -> None:
        if self._on_terminal:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

            columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
            self._progress = Progress(*columns, console=_console(), transient=True, redirect_stdout=False)
            self._progress.add_task("building", total=most_steps)
            self._progress.start()

    def finished(self, ran: Ran) -> None:
        self.ran.append(ran)
        if self.explains or not self._on_terminal:
            origin = " (from the cache)" if ran.cached else ""
            reason = f", because {ran.reason}" if self.explains else ""
            self._say(ran.name + origin + reason)
        if self._progress:
            self._progress.update(self._progress.task_ids[0], advance=1, description=_printable(ran.name))

    def optimised(self, module: str, remarks: Sequence[Remark]) -> None:
        lines = list(_by_line(remarks))
        if lines and lines not in self._explained:  # variants mostly fare alike
            self._explained.append(lines)
            for line in ["", f"what the optimiser made of {module}:", *lines]:
                self._say(line)

    def ended(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None

    def looked_at(self, files: Callable[[], Mapping[str, str | None]]) -> None:
        self.files = files

    def warning(self, diagnostic: Diagnostic) -> None:
        self.warnings.append(diagnostic)
        (self._progress.console if self._progress else _console()).print(render(diagnostic), end="\n\n")
