"""`kbuild emit`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kbuild.commands.options import source_options
from kbuild.compiler.options import STAGES, BlockOptions

if TYPE_CHECKING:
    from kbuild.package.checking import Additions


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--target", required=True, type=click.Choice(STAGES), help="The stage to print.")
@click.option("--after", metavar="PASS", help="For the IR: stop after this pass. A wrong name lists them all.")
@click.option("--checked", is_flag=True, help="As a checked build would.")
@click.option("--kernel", metavar="NAME", help="For Block: print only this kernel.")
@click.option("--block-size", type=click.IntRange(min=1), help="For Block: the elements in a tile.")
@click.option("--dim", multiple=True, type=click.IntRange(min=0), help="For Block: each dimension's size, in turn.")
@source_options
def emit(
    file: Path,
    target: str,
    after: str | None,
    checked: bool,
    kernel: str | None,
    block_size: int | None,
    dim: tuple[int, ...],
    additions: Additions,
) -> None:
    """Print one stage of a file's compilation. Needs no toolchain."""
    from kbuild.package.checking import emit_file

    block = BlockOptions(kernel, block_size, dim)
    if target != "block" and block != BlockOptions():
        raise click.UsageError("--kernel, --block-size and --dim need --target block")
    if target != "ir" and after is not None:
        raise click.UsageError("--after needs --target ir")
    text = emit_file(file, target, additions, checked, block, after)
    click.echo(text.encode(errors="surrogateescape"), nl=False)
