"""A build folder, and what is known about the files in it.

Staleness is decided here, by contents. ninja only schedules the stale steps, and skips their dependants when a
step turns out to change nothing.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.engine.atomic_files import write_if_changed
from kbuild.engine.digests import Digests, signature
from kbuild.engine.lock import locked
from kbuild.engine.plain_paths import LINKS
from kbuild.engine.probes import Probe
from kbuild.engine.steps import Observer, Report, Step
from kbuild.version import __version__

KBUILD_FOLDER = Path(__file__).absolute().parents[1]
UNSETTLED = "unsettled"  # in place of a digest: the file changed while the step ran

_STATE_FORMAT = 1


class Record(NamedTuple):
    """A step's last success. Files map to their digests, or to None where they must be absent."""

    settings: Mapping[str, str]
    command: Sequence[str]
    inputs: Mapping[str, str | None]
    outputs: Mapping[str, str | None]


class Workspace:
    def __init__(self, folder: Path, root: Path, lock: int, observer: Observer) -> None:
        self.folder = folder
        self.root = root  # messages name files relative to it
        self.lock = lock
        self.observer = observer
        self.steps: list[Step] = []  # that were asked for
        self.has_run = False  # a step, even one that failed
        known, self.records, self._probes = self._read_state()
        self.digests = Digests(folder, known)
        self._as_read = (known, dict(self.records), dict(self._probes))

    def _read_state(self) -> tuple[dict[str, list[str]], dict[str, Record], dict[str, Any]]:
        """The saved digests, records and probes. State that is absent, damaged or of another format reads as empty."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((self.folder / "state.json").read_bytes())
            if state["format"] == _STATE_FORMAT:
                return state["files"], {stem: Record(*fields) for stem, fields in state["steps"]}, state["probes"]
        return {}, {}, {}

    def save(self) -> None:
        if self._as_read == (self.digests.known, self.records, self._probes):
            return
        steps = list(self.records.items())
        state = {"format": _STATE_FORMAT, "files": self.digests.known, "steps": steps, "probes": self._probes}
        write_if_changed(self.folder / "state.json", json.dumps(state).encode())

    @cached_property
    def kbuild_version(self) -> str:
        """kbuild's version, with a digest of its files, so that editing kbuild itself rebuilds too."""
        return f"{__version__} {self.digests.tree(KBUILD_FOLDER)[:12]}"

    def remember(self, key: str, probe: Callable[[], Probe]) -> dict[str, Any]:
        known = self._probes.get(key)
        if known is None or known["watched"] != self._signatures(list(known["watched"])):
            facts, watched = probe()
            known = self._probes[key] = {"facts": facts, "watched": self._signatures(watched)}
        return dict(known["facts"])

    def _signatures(self, paths: Sequence[str]) -> dict[str, str | None]:
        return {path: signature(status) if (status := self.digests.status(path)) else None for path in paths}

    def why_stale(self, step: Step, digest: Callable[[str], str | None]) -> str | None:
        record = self.records.get(step.stem)
        if record is None:
            return "it has not been built yet"
        if step.settings != record.settings:
            return _changed_setting(record.settings, step.settings)
        if list(step.command) != list(record.command):
            added = [f"+{word}" for word in step.command if word not in record.command]
            removed = [f"-{word}" for word in record.command if word not in step.command]
            return " ".join(["its command changed", *added, *removed])
        for path in step.inputs:
            if path not in record.inputs:
                return f"{self.shown(path)} is a new input"
        for path, before in record.inputs.items():
            now = digest(path)
            if before != now:
                if before == UNSETTLED:
                    return f"{self.shown(path)} changed during the last build"
                return f"{self.shown(path)} " + ("is gone" if now is None else "changed" if before else "is new")
        for path, before in record.outputs.items():
            now = digest(path)
            if before != now:
                return f"its output {self.shown(path)} " + ("was altered" if now else "is missing")
        return None

    def sources(self) -> dict[str, str | None]:
        """The files outside the workspace that its commands read or looked for, with their digests."""
        records = [self.records[step.stem] for step in self.steps if step.command]
        return self._outside({path: digest for record in records for path, digest in record.inputs.items()})

    def files_seen(self) -> dict[str, str | None]:
        """Like `sources`, but also of actions, and of steps that failed."""
        files, own = self._outside(self.digests.seen), f"{KBUILD_FOLDER}/"
        made = {path for step in self.records.values() for path in step.outputs}
        return {path: digest for path, digest in files.items() if path not in made and not path.startswith(own)}

    def _outside(self, files: Mapping[str, str | None]) -> dict[str, str | None]:
        return {str(self.folder / path): found for path, found in files.items() if path.startswith(("/", f"{LINKS}/"))}

    def last_report(self, step: Step) -> Report:
        import pickle

        path = self.folder / step.report
        report: Report = pickle.loads(path.read_bytes()) if path.exists() else Report()
        return report

    def shown(self, path: str) -> str:
        # Compilers reach users' headers through links to their folders.
        full = self.folder / path
        full = Path(os.path.realpath(full)) if full.is_relative_to(self.folder) else full
        return str(full.relative_to(self.root) if full.is_relative_to(self.root) else full)


def _changed_setting(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The first setting that differs, in words."""
    name = next(name for name in {**new, **old} if old.get(name) != new.get(name))
    before, now = old.get(name), new.get(name)
    if len(f"{before}{now}") >= 60:
        return f"{name} changed"
    return f"{name} changed from {before or 'nothing'} to {now or 'nothing'}"


@contextmanager
def open_workspace(folder: Path, root: Path, observer: Observer) -> Iterator[Workspace]:
    with locked(folder, observer) as lock:
        workspace = Workspace(folder, root, lock, observer)
        try:
            yield workspace
        finally:
            workspace.save()
            observer.looked_at(workspace.files_seen)
