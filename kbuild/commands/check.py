"""`kbuild check`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kbuild.commands.options import source_options

if TYPE_CHECKING:
    from kbuild.package.checking import Additions


@click.command()
@click.argument("paths", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@source_options
@click.option("--json", "in_json", is_flag=True, help="Print the diagnostics as one JSON object.")
def check(paths: tuple[Path, ...], additions: Additions, in_json: bool) -> None:
    """Report errors in a project or a file. Needs no toolchain."""
    from kbuild.commands.output import tell_diagnostics
    from kbuild.package.checking import check_paths

    sys.exit(0 if tell_diagnostics(check_paths(paths or [Path.cwd()], additions), in_json) else 1)
