"""Brings a workspace's outputs up to date."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from kbuild.engine.steps import Step
from kbuild.engine.workspace import Workspace


def update(workspace: Workspace, steps: Sequence[Step], jobs: int | None = None, memory_per_job: int = 0) -> None:
    """Runs the steps that are stale. Each must come after those whose outputs it reads."""
    workspace.steps += steps
    digest = cache(workspace.digests.file)  # one step's output is the next one's input
    reasons = {step.stem: workspace.why_stale(step, digest) for step in steps}
    stale = {stem: reason for stem, reason in reasons.items() if reason}
    if stale:
        from kbuild.engine.execution import execute  # a no-op needs no means of running things

        workspace.has_run = True
        execute(workspace, steps, stale, jobs, memory_per_job)
