"""`kbuild build`."""

from __future__ import annotations

import sys

import click

from kbuild.commands.options import Build, build_options, target_option


@click.command()
@build_options
@target_option
@click.option(
    "--format",
    "layout",
    type=click.Choice(["wheel", "kernels"]),
    default="wheel",
    show_default=True,
    help="Or, in dist/kernels/, what Hugging Face's `kernels` loads.",
)
@click.option("--watch", is_flag=True, help="Build again after each change, until interrupted.")
@click.option("--json", "in_json", is_flag=True, help="Print the result as one JSON object.")
def build(asked: Build, layout: str, watch: bool, in_json: bool) -> None:
    """Compile the project and write its wheel to dist/."""
    from kbuild.commands.output import build_and_tell

    if not watch:
        if not build_and_tell(asked, asked.report(), in_json, layout == "kernels"):
            sys.exit(1)
        return
    from kbuild.package.watching import Watch

    root = asked.root()
    while True:
        changes, report = Watch(root), asked.report()
        build_and_tell(asked._replace(folder=root), report, in_json, layout == "kernels")
        click.echo("watching for changes", err=True)
        changes.wait(report.files())
