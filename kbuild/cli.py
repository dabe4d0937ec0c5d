"""The commands. Each imports its work when it is chosen."""

from __future__ import annotations

import gc
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import kbuild
from kbuild.compiler.options import BACKENDS, STAGES, BlockOptions
from kbuild.diagnostics import Diagnostic, UserError, error

if TYPE_CHECKING:
    from kbuild.package.building import Overrides
    from kbuild.package.checking import Additions
    from kbuild.report import BuildReport

Command = TypeVar("Command", bound=Callable[..., None])

_INTERRUPTED = 130
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False)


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


class _Forwarding(click.Command):
    """Keeps what follows `--` apart from its own arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.obj = args[split + 1 :]
        return super().parse_args(ctx, args[:split])


def _root(folder: Path | None) -> Path:
    from kbuild.manifest.project import MANIFEST, find_root

    if root := find_root(folder or Path()):
        return root
    raise error(
        f"there is no {MANIFEST} in {folder or Path.cwd()} or above it", help="`kbuild init DIR` makes a project"
    )


def _build_options(command: Command) -> Command:
    options = [
        click.argument("folder", required=False, type=_FOLDER),
        click.option("--backend", multiple=True, type=click.Choice(BACKENDS), help="Build only this back end."),
        click.option("--arch", multiple=True, metavar="ARCH", help="A GPU architecture, such as 8.0 or 9.0+PTX."),
        click.option("--checked", is_flag=True, help="Raise on an index out of bounds or a race."),
        click.option("-j", "--jobs", type=click.IntRange(min=1), help="How many compilers to run at once."),
        click.option("--explain", is_flag=True, help="Say why each step ran, and what the optimiser did."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _overrides(backend: tuple[str, ...], arch: tuple[str, ...], checked: bool, jobs: int | None) -> Overrides:
    from kbuild.build.archs import parse_archs
    from kbuild.package.building import Overrides

    try:
        return Overrides(backend, parse_archs(" ".join(arch)), checked, jobs)
    except UserError as problem:
        raise _bad_value(problem, "--arch") from None


def _source_options(command: Command) -> Command:
    command = click.option("-I", "include_dirs", multiple=True, type=_FOLDER, help="Search this folder too.")(command)
    return click.option("-D", "defines", multiple=True, metavar="NAME[=VALUE]", help="Define a macro.")(command)


def _additions(defines: tuple[str, ...], include_dirs: tuple[Path, ...]) -> Additions:
    from kbuild.build.defines import parse_define
    from kbuild.package.checking import Additions

    try:
        return Additions(list(map(parse_define, defines)), include_dirs)
    except UserError as problem:
        raise _bad_value(problem, "-D") from None


def _bad_value(problem: UserError, option: str) -> click.BadParameter:
    (fault,) = problem.diagnostics
    return click.BadParameter(f"{fault.message}; {fault.help}", param_hint=option)


def _relative(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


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
@_build_options
@click.option("--watch", is_flag=True, help="Build again after each change, until interrupted.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def build(folder: Path | None, explain: bool, watch: bool, as_json: bool, **choices: Any) -> None:
    """Compile the project and write its wheel to dist/."""
    from kbuild.report import BuildReport

    overrides = _overrides(**choices)
    if not watch:
        if not _build_once(folder, overrides, BuildReport(explain), as_json):
            sys.exit(1)
        return
    from kbuild.package.watching import Watch

    root = _root(folder)
    while True:
        changes, report = Watch(root), BuildReport(explain)
        _build_once(root, overrides, report, as_json)
        click.echo("watching for changes", err=True)
        changes.wait(report.files())


def _build_once(folder: Path | None, overrides: Overrides, report: BuildReport, as_json: bool) -> bool:
    from kbuild.package.building import built_project
    from kbuild.report import diagnostics_of, show

    began = time.perf_counter()
    try:
        with built_project(_root(folder), overrides, report) as built:
            backends, archs = built.plan.config.backends, list(map(str, built.plan.archs))
    except (UserError, OSError) as problem:
        errors = diagnostics_of(problem)
        if as_json:
            result = {"wheel": None, "ran": [ran.name for ran in report.ran], "errors": list(map(str, errors))}
            _print_json(result, [*report.warnings, *errors])
        show(errors)
        return False
    if as_json:
        steps = {"ran": [ran.name for ran in report.ran], "reasons": {ran.name: ran.reason for ran in report.ran}}
        _print_json({"wheel": str(built.wheel), **steps, "backends": backends, "cuda_archs": archs}, report.warnings)
    else:
        targets = [f"cuda ({', '.join(archs)})" if each == "cuda" else each for each in backends]
        wheel = f"{click.format_filename(_relative(built.wheel))} for {' and '.join(targets)}"
        click.echo(f"built {wheel} in {time.perf_counter() - began:.1f} s" if report.ran else f"up to date: {wheel}")
    return True


def _print_json(result: Mapping[str, object], diagnostics: Sequence[Diagnostic]) -> None:
    import json

    from kbuild.report import as_json

    click.echo(json.dumps({**result, "diagnostics": list(map(as_json, diagnostics))}))


@main.command(cls=_Forwarding)
@_build_options
@click.option("--junit-xml", type=click.Path(dir_okay=False, path_type=Path), help="Write a JUnit report there.")
@click.pass_obj
def test(
    pytest_arguments: list[str], /, folder: Path | None, explain: bool, junit_xml: Path | None, **choices: Any
) -> None:
    """Build, then run pytest against the wheel. Arguments after -- go to pytest."""
    from kbuild.package.testing import run_tests
    from kbuild.report import BuildReport

    sys.exit(run_tests(_root(folder), _overrides(**choices), BuildReport(explain), pytest_arguments, junit_xml))


@main.command()
@_build_options
@click.option("--only", multiple=True, metavar="NAME", help="Time only this entry point.")
@click.option("--device", multiple=True, type=click.Choice(BACKENDS), help="Time only on this device.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON object.")
def bench(
    folder: Path | None, explain: bool, only: tuple[str, ...], device: tuple[str, ...], as_json: bool, **choices: Any
) -> None:
    """Build, then time the entry points, and compare their bandwidth with a copy's."""
    import json
    from importlib.util import find_spec

    root, overrides = _root(folder), _overrides(**choices)
    if find_spec("torch") is None:
        raise error("`kbuild bench` needs torch", help="run `pip install torch`")
    from kbuild.package import bench as benching
    from kbuild.report import BuildReport

    results = benching.bench(root, overrides, BuildReport(explain), only, device)
    fields = results._asdict() | {"timings": [timing._asdict() for timing in results.timings]}
    click.echo(json.dumps(fields) if as_json else "\n".join(benching.table(results)))


@main.command()
@_build_options
@click.option("--no-deps", is_flag=True, help="Do not install the project's dependencies.")
def develop(folder: Path | None, explain: bool, no_deps: bool, **choices: Any) -> None:
    """Install the project in this Python, editable: an import rebuilds what changed."""
    from kbuild.package.editable import develop as install
    from kbuild.report import BuildReport

    name = install(_root(folder), _overrides(**choices), BuildReport(explain), with_dependencies=not no_deps)
    click.echo(f"installed {name} in {click.format_filename(sys.prefix)}, editable")


@main.command()
@_build_options
@click.option("--repository-url", metavar="URL", envvar="TWINE_REPOSITORY_URL", help="Where the index takes uploads.")
@click.option("-r", "--repository", metavar="NAME", envvar="TWINE_REPOSITORY", help="Or a section of the .pypirc.")
@click.option("--index-url", metavar="URL", help="Where it lists files.  [default: simple/ or +simple/ below it]")
@click.option("--config-file", type=_FILE, help="The .pypirc.  [default: ~/.pypirc]")
@click.option("-u", "--username", envvar="TWINE_USERNAME", help="The password is TWINE_PASSWORD, or is looked up.")
@click.option("--cert", type=click.Path(exists=True), envvar="TWINE_CERT", help="A private authority's certificate.")
@click.option("--client-cert", type=_FILE, help="Your own certificate and key, in one PEM file.")
@click.option("--allow-http", is_flag=True, help="Send the password and the wheel to another machine unencrypted.")
@click.option("--allow-unlisted", is_flag=True, help="Upload even if the index does not show what it has.")
@click.option("--tag", help="Stop unless this tag, such as v1.2.0, names the package's version.")
@click.option("--sdist", is_flag=True, help="Publish the sources too.")
@click.option("--dry-run", is_flag=True, help="Build and ask the index, but send nothing.")
@click.pass_context
def publish(context: click.Context, /, folder: Path | None, explain: bool, **choices: Any) -> None:
    """Build, then upload the wheel to a package index. There is no default index."""
    from importlib.util import find_spec

    overrides = _overrides(*(choices[name] for name in ("backend", "arch", "checked", "jobs")))
    url, section = choices["repository_url"], choices["repository"]
    typed = {name for name in choices if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE}
    if not url and not section:
        raise click.UsageError("there is no default index: give --repository-url URL, or --repository NAME")
    if any(re.search(r"//[^/]*:.*@", choices[name]) for name in typed & {"repository_url", "index_url"}):
        raise click.UsageError("others can read a command line: put the password in TWINE_PASSWORD, not in the URL")
    if find_spec("twine") is None:
        raise error("`kbuild publish` needs twine", help="install kbuild's `publish` extra, or run `pip install twine`")
    from kbuild.package import publishing
    from kbuild.package.index import Destination, Index
    from kbuild.report import BuildReport

    destination = Destination(
        url=None if "repository" in typed and "repository_url" not in typed else url,
        section=section,
        password=os.environ.get("TWINE_PASSWORD"),
        interactive=os.isatty(0) and not os.environ.get("TWINE_NON_INTERACTIVE"),
        **{name: choices[name] for name in ("index_url", "config_file", "cert", "client_cert", "username")},
        **{name: choices[name] for name in ("allow_http", "allow_unlisted")},
    )
    options = {name: choices[name] for name in ("tag", "sdist", "dry_run")}
    for outcome in publishing.publish(_root(folder), Index(destination), overrides, BuildReport(explain), **options):
        click.echo(outcome)


@main.command()
@click.argument("paths", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@_source_options
@click.option("--json", "as_json", is_flag=True, help="Print the diagnostics as one JSON object.")
def check(paths: tuple[Path, ...], as_json: bool, **choices: Any) -> None:
    """Report faults in a project or a file. Needs no toolchain."""
    from kbuild.manifest.project import MANIFEST
    from kbuild.package.checking import check_file, check_project
    from kbuild.report import show

    additions, found = _additions(**choices), []
    for path in paths or [Path.cwd()]:
        try:
            if path.is_dir() or path.name == MANIFEST:
                found += check_project(_root(path if path.is_dir() else path.parent), additions)
            else:
                found += check_file(path, additions)
        except UserError as problem:
            found += problem.diagnostics
    failed = any(diagnostic.severity == "error" for diagnostic in found)
    if as_json:
        _print_json({}, found)
    else:
        show(found)
        click.echo("" if failed else "no errors\n", nl=False)
    sys.exit(1 if failed else 0)


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--target", required=True, type=click.Choice(STAGES), help="The stage to print.")
@click.option("--checked", is_flag=True, help="As a checked build would.")
@click.option("--kernel", metavar="NAME", help="For Block: print only this kernel.")
@click.option("--block-size", type=click.IntRange(min=1), help="For Block: the elements in a tile.")
@click.option("--dim", multiple=True, type=click.IntRange(min=0), help="For Block: each dimension's size, in turn.")
@_source_options
def emit(
    file: Path,
    target: str,
    checked: bool,
    kernel: str | None,
    block_size: int | None,
    dim: tuple[int, ...],
    **choices: Any,
) -> None:
    """Print one stage of a file's compilation. Needs no toolchain."""
    from kbuild.package.checking import emit_file

    block = BlockOptions(kernel, block_size, dim)
    if target != "block" and block != BlockOptions():
        raise click.UsageError("--kernel, --block-size and --dim need --target block")
    text = emit_file(file, target, _additions(**choices), checked, block)
    click.echo(text.encode(errors="surrogateescape"), nl=False)


@main.command()
@click.argument("folder", required=False, type=_FOLDER)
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
@click.argument("folder", required=False, type=_FOLDER)
def clean(folder: Path | None) -> None:
    """Remove what kbuild built."""
    from kbuild.package.building import clean as remove_outputs
    from kbuild.report import BuildReport

    removed = [f"removed {_relative(path)}" for path in remove_outputs(_root(folder), BuildReport())]
    click.echo(click.format_filename("\n".join(removed)) or "nothing to remove")
