"""The arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import UserError
from kbuild.toolchain.processors import MACHINES

if TYPE_CHECKING:
    from kbuild.package.building import Overrides
    from kbuild.report import BuildReport

Command = Callable[..., None]

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False)

project_folder = click.argument("folder", required=False, type=FOLDER)


class Build(NamedTuple):
    """What the command line says about a build."""

    folder: Path | None
    overrides: Overrides
    explain: bool

    def root(self) -> Path:
        from kbuild.manifest.project import require_root

        return require_root(self.folder)

    def report(self) -> BuildReport:
        from kbuild.report import BuildReport

        return BuildReport(self.explain)


def build_options(command: Command) -> Command:
    """Adds the options of a build. The command gets them as `asked`, a `Build`."""

    @project_folder
    @click.option("--backend", multiple=True, type=click.Choice(BACKENDS), help="Build only this back end.")
    @click.option("--arch", multiple=True, metavar="ARCH", help="A GPU architecture, such as 8.0 or 9.0+PTX.")
    @click.option("--cuda-version", metavar="VERSION", help="The toolkit to build with; 12 suits older drivers.")
    @click.option("--feature", multiple=True, metavar="NAME", help="Turn on one of the manifest's [features].")
    @click.option("--no-feature", multiple=True, metavar="NAME", help="Turn off one that is on by default.")
    @click.option("--checked", is_flag=True, help="Raise on an index out of bounds or a race.")
    @click.option("-j", "--jobs", type=click.IntRange(min=1), help="How many compilers to run at once.")
    @click.option("--explain", is_flag=True, help="Say why each step ran, and what the optimiser did.")
    @wraps(command)
    def run(
        folder: Path | None,
        backend: Sequence[str],
        arch: Sequence[str],
        cuda_version: str | None,
        feature: Sequence[str],
        no_feature: Sequence[str],
        checked: bool,
        jobs: int | None,
        explain: bool,
        **rest: Any,
    ) -> None:
        from kbuild.package.building import Overrides
        from kbuild.toolchain.archs import parse_archs
        from kbuild.toolchain.cuda_versions import parse_cuda_version

        with _value_of("--arch"):
            archs = parse_archs(" ".join(arch))
        with _value_of("--cuda-version"):
            cuda_version = cuda_version and parse_cuda_version(cuda_version)
        features = [*feature, *(f"!{name}" for name in no_feature)]
        overrides = Overrides(backend, archs, checked, jobs, cuda_version, features=features)
        command(asked=Build(folder, overrides, explain), **rest)

    return run


def target_option(command: Command) -> Command:
    """Adds `--target`, for a command that runs nothing that it builds. It goes below `build_options`."""

    @click.option("--target", type=click.Choice(list(MACHINES)), help="The machine to build for.  [default: this one]")
    @wraps(command)
    def run(asked: Build, target: str | None, **rest: Any) -> None:
        command(asked=asked._replace(overrides=asked.overrides._replace(target=target)), **rest)

    return run


def source_options(command: Command) -> Command:
    """Adds -D and -I. The command gets them as `additions`."""

    @click.option("-D", "defines", multiple=True, metavar="NAME[=VALUE]", help="Define a macro.")
    @click.option("-I", "include_dirs", multiple=True, type=FOLDER, help="Search this folder too.")
    @wraps(command)
    def run(defines: Sequence[str], include_dirs: Sequence[Path], **rest: Any) -> None:
        from kbuild.package.checking import Additions
        from kbuild.plan.defines import parse_define

        with _value_of("-D"):
            additions = Additions(list(map(parse_define, defines)), include_dirs)
        command(additions=additions, **rest)

    return run


@contextmanager
def _value_of(option: str) -> Iterator[None]:
    try:
        yield
    except UserError as problem:
        (diagnostic,) = problem.diagnostics
        raise click.BadParameter(f"{diagnostic.message}; {diagnostic.help}", param_hint=option) from None
