"""Runs tools to learn about them. A workspace remembers the answers until the tools change."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.diagnostics import error


class Probe(NamedTuple):
    """What running a tool found out. It holds for as long as the watched files stay as they are."""

    facts: dict[str, Any]
    watched: Sequence[str]


Remember = Callable[[str, Callable[[], Probe]], dict[str, Any]]


def probe_afresh(key: str, probe: Callable[[], Probe]) -> dict[str, Any]:
    return probe().facts


def which(program: str) -> str | None:
    found = shutil.which(program)
    return str(Path(found).absolute()) if found else None


def ask(*command: str) -> str:
    """Runs a tool in the C locale, and returns what it prints."""
    import subprocess

    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | {"LC_ALL": "C"}, check=False
        )
    except OSError as problem:
        raise error(f"cannot run {command[0]}: {problem.strerror}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise error(f"`{shlex.join(command)}` failed with status {done.returncode}: {said[-500:]}")
    return os.fsdecode(done.stdout + done.stderr)


def words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as problem:
        raise error(f"cannot read {variable}: {problem}") from None
