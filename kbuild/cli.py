"""The entry point of the command line. The commands are in commands/."""

from __future__ import annotations

import gc
import sys
from importlib import import_module
from typing import Any

import click

from kbuild.diagnostics import UserError
from kbuild.version import __version__

_COMMANDS = ("bench", "build", "check", "clean", "develop", "doctor", "emit", "init", "publish", "test")
_INTERRUPTED = 130


class _Commands(click.Group):
    """Imports only the command that was chosen, and shows users' errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # After a misspelling, click needs every command in order to suggest one.
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:
            self.add_command(getattr(import_module(f"kbuild.commands.{name}"), name))
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        gc.set_threshold(200_000)  # imports and the compiler make many objects and free few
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
@click.version_option(__version__)
def main() -> None:
    """Build PyTorch kernels into wheels."""
