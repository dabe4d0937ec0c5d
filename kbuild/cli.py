"""The commands. Each imports its work when it is chosen."""

from __future__ import annotations

import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import kbuild
from kbuild.compiler.options import BACKENDS, STAGES, BlockOptions
from kbuild.diagnostics import Diagnostic, UserError, error

if TYPE_CHECKING:
    from kbuild.package.building import Overrides
    from kbuild.package.checking import Additions

Command = TypeVar("Command", bound=Callable[..., None])

_INTERRUPTED = 130
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (UserError, OSError) as problem:
            from kbuild.report import show

            show(_diagnostics(problem))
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


def _diagnostics(problem: UserError | OSError) -> tuple[Diagnostic, ...]:
    if isinstance(problem, UserError):
        return problem.diagnostics
    return (Diagnostic(f"{problem.filename}: {problem.strerror}" if problem.filename else str(problem)),)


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
        click.option("--explain", is_flag=True, help="Say why each step ran."),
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
@click.option("--template", type=click.Choice(["slang"]), default="slang", show_default=True)
@click.option("--name", help="The package's name.  [default: after the folder]")
def init(folder: Path, template: str, name: str | None) -> None:
    """Start a project that builds and passes its tests."""
    from kbuild.package.scaffold import create_project

    name = create_project(folder, template, name)
    click.echo(f"created {name} in {click.format_filename(folder)}; there, run `kbuild build` or `kbuild test`")


@main.command()
@_build_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def build(folder: Path | None, explain: bool, as_json: bool, **choices: Any) -> None:
    """Compile the project and write its wheel to dist/."""
    import json

    from kbuild.package.building import built_project
    from kbuild.report import BuildReport

    began, overrides, report = time.perf_counter(), _overrides(**choices), BuildReport(explain)
    try:
        with built_project(_root(folder), overrides, report) as built:
            pass
    except (UserError, OSError) as problem:
        if as_json:
            click.echo(
                json.dumps({"wheel": None, "ran": report.names, "errors": list(map(str, _diagnostics(problem)))})
            )
        raise
    if as_json:
        result = {
            "wheel": str(built.wheel),
            "ran": report.names,
            "reasons": {ran.name: ran.reason for ran in built.ran},
        }
        click.echo(json.dumps(result | {"backends": built.backends, "cuda_archs": built.cuda_archs}))
        return
    targets = [f"cuda ({', '.join(built.cuda_archs)})" if each == "cuda" else each for each in built.backends]
    wheel = f"{click.format_filename(_relative(built.wheel))} for {' and '.join(targets)}"
    click.echo(f"built {wheel} in {time.perf_counter() - began:.1f} s" if built.ran else f"up to date: {wheel}")


@main.command(cls=_Forwarding)
@_build_options
@click.pass_obj
def test(pytest_arguments: list[str], /, folder: Path | None, explain: bool, **choices: Any) -> None:
    """Build, then run pytest against the wheel. Arguments after -- go to pytest."""
    from kbuild.package.testing import run_tests
    from kbuild.report import BuildReport

    sys.exit(run_tests(_root(folder), _overrides(**choices), BuildReport(explain), pytest_arguments))


@main.command()
@click.argument("paths", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@_source_options
def check(paths: tuple[Path, ...], **choices: Any) -> None:
    """Report faults in a project or a file. Needs no toolchain."""
    from kbuild.manifest.project import MANIFEST
    from kbuild.package.checking import check_file, check_project
    from kbuild.report import show

    additions, found = _additions(**choices), []
    for path in paths or [Path.cwd()]:
        if path.is_dir() or path.name == MANIFEST:
            found += check_project(_root(path if path.is_dir() else path.parent), additions)
        else:
            found += check_file(path, additions)
    show(found)
    if any(diagnostic.severity == "error" for diagnostic in found):
        sys.exit(1)
    click.echo("no errors")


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
    from kbuild.build.plan import Config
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
