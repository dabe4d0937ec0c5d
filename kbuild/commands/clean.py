"""`kbuild clean`."""

from __future__ import annotations

from pathlib import Path

import click

from kbuild.commands.options import project_folder


@click.command()
@project_folder
def clean(folder: Path | None) -> None:
    """Remove what kbuild built."""
    from kbuild.commands.output import shown
    from kbuild.manifest.project import require_root
    from kbuild.package.outputs import clean as remove_outputs
    from kbuild.report import BuildReport

    removed = remove_outputs(require_root(folder), BuildReport())
    click.echo("\n".join(f"removed {shown(path)}" for path in removed) or "nothing to remove")
