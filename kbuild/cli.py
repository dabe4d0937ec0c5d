"""The commands. Each imports its work when it is chosen."""

from __future__ import annotations

import gc
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import kbuild
from kbuild.compiler.options import BACKENDS, STAGES, BlockOptions
from kbuild.diagnostics import Diagnostic, UserError
from kbuild.package.extras import require_installed
from kbuild.terminal.options import (
    FILE,
    Build,
    ForwardsToPytest,
    build_options,
    project_folder,
    source_options,
    target_option,
)

if TYPE_CHECKING:
    from kbuild.package.checking import Additions

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (UserError, OSError) as problem:
            from kbuild.report import diagnostics_of, show

            show(diagnostics_of(problem))
            sys.exit(1)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            sys.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kbuild.__version__)
def main() -> None:
    """Build PyTorch kernels into wheels."""
    gc.set_threshold(200_000)  # the compiler makes many objects and frees few


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--template", type=click.Choice(["slang", "cuda", "torch-extension"]), default="slang", show_default=True)
@click.option("--name", help="The package's name.  [default: after the folder]")
@click.option("--ci", type=click.Choice(["github", "gitlab"]), help="Add a workflow that builds, tests and publishes.")
@click.option("--kbuild-url", metavar="URL", help="Where pip and CI get kbuild.  [default: where this one came from]")
def init(folder: Path, template: str, name: str | None, ci: str | None, kbuild_url: str | None) -> None:
    """Start a project that builds and passes its tests."""
    from kbuild.package.scaffold import create_project, own_url
    from kbuild.report import show

    url = kbuild_url or own_url()
    name = create_project(folder, template, name, ci, url)
    if ci and url and url.startswith(("file:", "git+file:")):
        advice = "in the workflow and pyproject.toml, put a URL that it can reach, as --kbuild-url does"
        show([Diagnostic(f"CI will look for kbuild in {url}", help=advice, severity="warning")])
    click.echo(f"created {name} in {click.format_filename(folder)}; there, run `kbuild build` or `kbuild test`")


@main.command()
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
    from kbuild.terminal.results import build_and_tell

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


@main.command(cls=ForwardsToPytest)
@build_options
@click.option("--junit-xml", type=click.Path(dir_okay=False, path_type=Path), help="Write a JUnit report there.")
def test(asked: Build, junit_xml: Path | None) -> None:
    """Build, then run pytest against the wheel. Arguments after -- go to pytest."""
    from kbuild.package.testing import run_tests

    sys.exit(run_tests(asked.root(), asked.overrides, asked.report(), click.get_current_context().obj, junit_xml))


@main.command()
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


@main.command()
@build_options
@click.option("--no-deps", is_flag=True, help="Do not install the project's dependencies.")
def develop(asked: Build, no_deps: bool) -> None:
    """Install the project in this Python, editable. An import then rebuilds what changed."""
    from kbuild.package.editable import develop as install

    name = install(asked.root(), asked.overrides, asked.report(), with_dependencies=not no_deps)
    click.echo(f"installed {name} in {click.format_filename(sys.prefix)}, editable")


@main.command()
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
    from kbuild.package import publishing
    from kbuild.package.destination import Destination
    from kbuild.package.index import Index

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


@main.command()
@click.argument("paths", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@source_options
@click.option("--json", "in_json", is_flag=True, help="Print the diagnostics as one JSON object.")
def check(paths: tuple[Path, ...], additions: Additions, in_json: bool) -> None:
    """Report faults in a project or a file. Needs no toolchain."""
    from kbuild.package.checking import check_paths
    from kbuild.terminal.results import tell_diagnostics

    sys.exit(0 if tell_diagnostics(check_paths(paths or [Path.cwd()], additions), in_json) else 1)


@main.command()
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


@main.command()
@project_folder
def doctor(folder: Path | None) -> None:
    """Show which toolchain a build would use, and why."""
    from kbuild.build.doctor import examine
    from kbuild.build.extension import Config
    from kbuild.manifest.project import find_root, read_project

    config, needs_torch = Config(), False
    if root := find_root(folder or Path()):
        project = read_project(root)
        config, needs_torch = project.config, project.needs_torch
    findings = list(examine(config, needs_torch))
    for finding in findings:
        subject = click.style(f"{finding.subject:10}", fg="red" if finding.blocking else "green", bold=True)
        click.echo(subject + click.format_filename(f"\n{'':10}".join(finding.lines)))
    sys.exit(any(finding.blocking for finding in findings))


@main.command()
@project_folder
def clean(folder: Path | None) -> None:
    """Remove what kbuild built."""
    from kbuild.manifest.project import require_root
    from kbuild.package.outputs import clean as remove_outputs
    from kbuild.report import BuildReport
    from kbuild.terminal.results import shown

    removed = remove_outputs(require_root(folder), BuildReport())
    click.echo("\n".join(f"removed {shown(path)}" for path in removed) or "nothing to remove")
