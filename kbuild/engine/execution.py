"""Runs stale steps, and records what each success was made from."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kbuild.diagnostics import Diagnostic, UserError
from kbuild.engine import cache, ninja
from kbuild.engine.atomic_files import write_atomically, write_if_changed
from kbuild.engine.depfiles import headers_of, libraries_of
from kbuild.engine.digests import digest_of
from kbuild.engine.failures import compiler_warnings, explain_failure
from kbuild.engine.jobs import Jobs, default_jobs
from kbuild.engine.steps import Ran, Report, Step, depfile
from kbuild.engine.workspace import UNSETTLED, Record, Workspace

_LONG_AGO = (10**9, 10**9)


def execute(
    workspace: Workspace, steps: Sequence[Step], stale: Mapping[str, str], jobs: int | None, memory_per_job: int
) -> None:
    """Runs the stale steps and those that depend on them.

    `stale` has the reasons by stem. Actions run first, so they must not read what these commands write.
    """
    execution = _Execution(workspace, stale)
    rewritten: set[str] = set()
    commands = []
    for step in steps:
        if step.stem not in stale and rewritten.isdisjoint(execution.inputs_of(step)):
            continue
        if step.action:
            execution.succeeded(step, Report(), step.action())
            continue
        rewritten.update(step.outputs)
        if not (step.shared and execution.fetch(step)):
            commands.append(step)
    if commands:
        try:
            execution.run(commands, Jobs(jobs) if jobs else default_jobs(memory_per_job))
        finally:
            workspace.observer.ended()


class _Execution:
    def __init__(self, workspace: Workspace, stale: Mapping[str, str]) -> None:
        self.workspace = workspace
        self.folder = workspace.folder
        self.stale = stale
        self.warned: set[str] = set()
        os.utime(workspace.lock)
        self.began = os.fstat(workspace.lock).st_ctime_ns  # by the file system's clock, which may not be ours

    def inputs_of(self, step: Step) -> tuple[str, ...]:
        """A step's inputs, with the generated headers that it read last time."""
        record = self.workspace.records.get(step.stem)
        return (*step.inputs, *(path for path in step.after if record and path in record.inputs))

    def fetch(self, step: Step) -> bool:
        """Takes a step's output from the cache, and returns whether it was there.

        If the step can find headers of the user's, the cache also says which it looked for last time.
        """
        key, report = self._cache_key(step), Report()
        if step.headers:
            read, absent = json.loads(cache.fetch_object(key) or b"[[], []]")
            report = Report(read=tuple(read), absent=tuple(absent))
        data = cache.fetch_object(self._cache_key(step, report))
        if data is None:
            return False
        write_if_changed(self.folder / step.outputs[0], data)
        self.succeeded(step, report, cached=True)
        return True

    def _store(self, step: Step, report: Report) -> None:
        if UNSETTLED in self.workspace.records[step.stem].inputs.values():
            return
        if step.headers:
            cache.store_object(self._cache_key(step), json.dumps([report.read, report.absent]).encode())
        cache.store_object(self._cache_key(step, report), (self.folder / step.outputs[0]).read_bytes())

    def _cache_key(self, step: Step, report: Report | None = None) -> str:
        """The key of a step's object; or with no report, that of its list of headers."""
        paths = (*step.inputs, *report.read, *report.absent) if report else step.inputs
        return digest_of(step.settings, step.command, bool(report), list(map(self.workspace.digests.file, paths)))

    def run(self, steps: Sequence[Step], jobs: Jobs) -> None:
        must_run = {step.stem for step in steps if self._reason(step)}
        for step in steps:
            self._prepare(step, step.stem in must_run)
        self.workspace.observer.starting(len(steps))
        errors: dict[str, list[Diagnostic]] = {step.stem: [] for step in steps}
        planned = {step.stem: step for step in steps}
        scheduled = [step._replace(inputs=self.inputs_of(step)) for step in steps]
        scheduled.sort(key=lambda step: -step.weight)
        for ran, status in ninja.run(self.folder, scheduled, jobs, self.workspace.lock):
            step = planned[ran.stem]
            report = self._report(step)
            for warning in report.diagnostics:
                if warning.severity == "warning" and str(warning) not in self.warned:
                    self.warned.add(str(warning))
                    self.workspace.observer.warning(warning)
            if status:
                self._inputs(step, report)  # a watcher wants to know which files could mend it
                errors[step.stem] = [found for found in report.diagnostics if found.severity == "error"]
                errors[step.stem] = errors[step.stem] or [explain_failure(self.workspace, step, status)]
                continue
            self.succeeded(step, report)
            if step.shared:
                self._store(step, report)
        # Instruction sets, variants, and sources with an import in common, find the same errors.
        by_source = {step.source or step.stem: errors[step.stem] for step in steps if errors[step.stem]}
        distinct = {str(found): found for of_source in by_source.values() for found in of_source}
        if distinct:
            raise UserError(*distinct.values())

    def _prepare(self, step: Step, must_run: bool) -> None:
        """Leaves ninja's mtimes saying what we know: a step runs if its log is missing or an input is rewritten."""
        for name, data in step.files().items():
            write_atomically(self.folder / name, data)
        log = self.folder / step.log
        log.parent.mkdir(parents=True, exist_ok=True)
        for name in (step.report, depfile(step.stem)):
            (self.folder / name).unlink(missing_ok=True)
        if must_run:
            log.unlink(missing_ok=True)
        else:
            log.touch()
        for output in (log, *map(self.folder.joinpath, step.outputs)):
            if output.exists():
                os.utime(output, _LONG_AGO)

    def _reason(self, step: Step) -> str | None:
        return self.stale.get(step.stem) or self.workspace.why_stale(step, self.workspace.digests.file)

    def _report(self, step: Step) -> Report:
        report = self.workspace.last_report(step)
        if step.libraries:
            return libraries_of(self.workspace, step, step.libraries)
        if step.headers:
            is_users = not (step.source or step.shared)
            warnings = compiler_warnings(self.workspace, step) if is_users else []
            return headers_of(self.workspace, step, step.headers)._replace(diagnostics=(*report.diagnostics, *warnings))
        return report

    def succeeded(self, step: Step, report: Report, outputs: Iterable[str] = (), cached: bool = False) -> None:
        reason = self._reason(step) or "its inputs were written again"
        inputs = self._inputs(step, report)
        # The rest are ours, and no step writes a file after another has read it.
        inputs |= {path: self.workspace.digests.file(path) for path in step.inputs if not Path(path).is_absolute()}
        made = {path: self.workspace.digests.file(path) or UNSETTLED for path in (*step.outputs, *outputs)}
        self.workspace.records[step.stem] = Record(step.settings, step.command, inputs, made)
        if not step.source or (self.folder / step.source).stat().st_size:
            self.workspace.observer.finished(Ran(step.name, reason, cached))

    def _inputs(self, step: Step, report: Report) -> dict[str, str | None]:
        """The user's files that a step depended on."""
        inputs: dict[str, str | None] = {}
        for path in report.absent:
            status = self.workspace.digests.status(path)
            if status is None:
                inputs[path] = None
            elif not stat.S_ISDIR(status.st_mode) and not self._is_settled(status):
                inputs[path] = UNSETTLED  # it may have come after the step looked
        inputs |= {path: self._digest_as_read(path) for path in step.inputs if Path(path).is_absolute()}
        inputs |= {path: self._digest_as_read(path) for path in report.read}
        inputs |= {path: self.workspace.digests.file(path) for path in step.after if path in inputs}  # ours
        self.workspace.digests.seen |= inputs
        return inputs

    def _digest_as_read(self, path: str) -> str:
        """The digest of what a step read from a user's file, if the file cannot have changed since."""
        found = self.workspace.digests.file(path)
        status = self.workspace.digests.status(path)
        return found if found and status and self._is_settled(status) else UNSETTLED

    def _is_settled(self, status: os.stat_result) -> bool:
        """Whether a file last changed before this build began."""
        if self.began % 10**9 == 0:  # a clock that counts whole seconds
            return status.st_ctime_ns < self.began
        return status.st_ctime_ns <= self.began  # a fine clock's tick is over before a step reads anything
