"""`kbuild doctor`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from kbuild.commands.options import project_folder


@click.command()
@project_folder
def doctor(folder: Path | None) -> None:
    """Show which toolchain a build would use, and why."""
    from kbuild.manifest.project import find_root, read_project
    from kbuild.plan.doctor import examine
    from kbuild.plan.extension import Config

    config, needs_torch = Config(), False
    root = find_root(folder or Path())
    if root:
        project = read_project(root)
        config, needs_torch = project.config, project.needs_torch
    findings = list(examine(config, needs_torch))
    for finding in findings:
        subject = click.style(f"{finding.subject:10}", fg="red" if finding.blocking else "green", bold=True)
        click.echo(subject + click.format_filename(f"\n{'':10}".join(finding.lines)))
    sys.exit(any(finding.blocking for finding in findings))
