"""`kbuild init`."""

from __future__ import annotations

from pathlib import Path

import click

from kbuild.diagnostics import Diagnostic


@click.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--template", type=click.Choice(["slang", "cuda", "torch-extension"]), default="slang", show_default=True)
@click.option("--name", help="The package's name.  [default: after the folder]")
@click.option("--ci", type=click.Choice(["github", "gitlab"]), help="Add a workflow that builds, tests and publishes.")
@click.option("--kbuild-url", metavar="URL", help="Where pip and CI get kbuild.  [default: where this one came from]")
@click.option(
    "--from-setup-py", is_flag=True, help="Write only a manifest, from the folder's setup.py, which this runs."
)
def init(
    folder: Path | None, template: str, name: str | None, ci: str | None, kbuild_url: str | None, from_setup_py: bool
) -> None:
    """Start a project that builds and passes its tests."""
    if from_setup_py:
        if name or ci or kbuild_url or template != "slang":
            raise click.UsageError("--from-setup-py takes no other option")
        _from_setup_py(folder or Path())
        return
    if folder is None:
        raise click.MissingParameter(param_hint="'FOLDER'", param_type="argument")
    from kbuild.package.scaffold import create_project, own_url
    from kbuild.report import show

    url = kbuild_url or own_url()
    name = create_project(folder, template, name, ci, url)
    if ci and url and url.startswith(("file:", "git+file:")):
        advice = "in the workflow and pyproject.toml, put a URL that it can reach, as --kbuild-url does"
        show([Diagnostic(f"CI will look for kbuild in {url}", help=advice, severity="warning")])
    click.echo(f"created {name} in {click.format_filename(folder)}; there, run `kbuild build` or `kbuild test`")


def _from_setup_py(folder: Path) -> None:
    from kbuild.manifest.project import MANIFEST, read_project
    from kbuild.package.setup_py.converting import convert_setup_py

    notes = convert_setup_py(folder)
    click.echo(f"wrote {click.format_filename(folder / MANIFEST)}; there, run `kbuild build`")
    if notes:
        click.echo("\n  - ".join(["not carried over, or changed:", *notes]))
    read_project(folder.resolve())  # whose errors say what is left to mend
