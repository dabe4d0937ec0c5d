"""`kbuild develop`."""

from __future__ import annotations

import sys

import click

from kbuild.commands.options import Build, build_options


@click.command()
@build_options
@click.option("--no-deps", is_flag=True, help="Do not install the project's dependencies.")
def develop(asked: Build, no_deps: bool) -> None:
    """Install the project in this Python, editable. An import then rebuilds what changed."""
    from kbuild.package.editable.install import develop as install

    name = install(asked.root(), asked.overrides, asked.report(), with_dependencies=not no_deps)
    click.echo(f"installed {name} in {click.format_filename(sys.prefix)}, editable")
