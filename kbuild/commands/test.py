"""`kbuild test`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from kbuild.commands.options import Build, build_options


class ForwardsToPytest(click.Command):
    """A command whose arguments after `--` become the context's object, for pytest."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.obj = args[split + 1 :]
        try:
            return super().parse_args(ctx, args[:split])
        except (click.NoSuchOption, click.BadParameter) as problem:
            if isinstance(problem, click.BadParameter) and not isinstance(problem.param, click.Argument):
                raise
            advice = "pytest's arguments go after --, as in `kbuild test -- -k gelu`."
            raise click.UsageError(f"{problem.format_message()}\n{advice}", ctx) from None


@click.command(cls=ForwardsToPytest)
@build_options
@click.option("--junit-xml", type=click.Path(dir_okay=False, path_type=Path), help="Write a JUnit report there.")
def test(asked: Build, junit_xml: Path | None) -> None:
    """Build, then run pytest against the wheel. Arguments after -- go to pytest."""
    from kbuild.package.testing import run_tests

    sys.exit(run_tests(asked.root(), asked.overrides, asked.report(), click.get_current_context().obj, junit_xml))
