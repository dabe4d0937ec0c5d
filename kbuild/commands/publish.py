"""`kbuild publish`."""

from __future__ import annotations

import os
import re
from typing import Any

import click
from click.core import ParameterSource

from kbuild.commands.options import FILE, Build, build_options, target_option
from kbuild.package.extras import require_installed


@click.command()
@build_options
@target_option
@click.option("--repository-url", metavar="URL", envvar="TWINE_REPOSITORY_URL", help="Where the index takes uploads.")
@click.option("-r", "--repository", metavar="NAME", envvar="TWINE_REPOSITORY", help="Or a section of the .pypirc.")
@click.option("--index-url", metavar="URL", help="Where it lists files.  [default: simple/ or +simple/ below it]")
@click.option("--config-file", type=FILE, help="The .pypirc.  [default: ~/.pypirc]")
@click.option("-u", "--username", envvar="TWINE_USERNAME", help="The password is TWINE_PASSWORD, or is looked up.")
@click.option("--cert", type=click.Path(exists=True), envvar="TWINE_CERT", help="A private authority's certificate.")
@click.option("--client-cert", type=FILE, help="Your own certificate and key, in one PEM file.")
@click.option("--allow-http", is_flag=True, help="Send the password and the wheel to another machine unencrypted.")
@click.option("--allow-unlisted", is_flag=True, help="Upload even if the index does not show what it has.")
@click.option("--tag", help="Stop unless this tag, such as v1.2.0, names the package's version.")
@click.option("--sdist", is_flag=True, help="Publish the sources too.")
@click.option("--dry-run", is_flag=True, help="Build and ask the index, but send nothing.")
def publish(
    asked: Build,
    repository_url: str | None,
    repository: str | None,
    tag: str | None,
    sdist: bool,
    dry_run: bool,
    **connection: Any,
) -> None:
    """Build, then upload the wheel to a package index. There is no default index."""
    context = click.get_current_context()
    typed = {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    if not repository_url and not repository:
        raise click.UsageError("there is no default index: give --repository-url URL, or --repository NAME")
    if any(re.search(r"//[^/]*:.*@", context.params[name]) for name in typed & {"repository_url", "index_url"}):
        raise click.UsageError("others can read a command line: put the password in TWINE_PASSWORD, not in the URL")
    require_installed("publish", "twine")
    from kbuild.package.publish import publishing
    from kbuild.package.publish.destination import Destination
    from kbuild.package.publish.index import Index

    destination = Destination(
        url=None if "repository" in typed and "repository_url" not in typed else repository_url,
        section=repository,
        password=os.environ.get("TWINE_PASSWORD"),
        interactive=os.isatty(0) and not os.environ.get("TWINE_NON_INTERACTIVE"),
        **connection,
    )
    root, index = asked.root(), Index(destination)
    for said in publishing.publish(root, index, asked.overrides, asked.report(), tag=tag, sdist=sdist, dry_run=dry_run):
        click.echo(said)
