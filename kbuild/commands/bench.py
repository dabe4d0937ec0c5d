"""`kbuild bench`."""

from __future__ import annotations

import click

from kbuild.commands.options import Build, build_options
from kbuild.compiler.options import BACKENDS
from kbuild.package.extras import require_installed


@click.command()
@build_options
@click.option("--only", multiple=True, metavar="NAME", help="Time only this entry point.")
@click.option("--device", multiple=True, type=click.Choice(BACKENDS), help="Time only on this device.")
@click.option("--json", "in_json", is_flag=True, help="Print the results as one JSON object.")
def bench(asked: Build, only: tuple[str, ...], device: tuple[str, ...], in_json: bool) -> None:
    """Build, then time the entry points. Their bandwidth is compared with a copy's."""
    import json

    root = asked.root()
    require_installed("bench", "torch")
    from kbuild.bench import results, running

    found = running.bench(root, asked.overrides, asked.report(), only, device)
    click.echo(json.dumps(results.as_json(found)) if in_json else "\n".join(results.table(found)))
