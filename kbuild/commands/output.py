"""What the commands print on standard output, for people and as JSON."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kbuild.commands.options import Build
from kbuild.diagnostics import Diagnostic, UserError
from kbuild.report import BuildReport, as_json, diagnostics_of, show
from kbuild.toolchain.cuda_versions import drivers_for, oldest_driver

if TYPE_CHECKING:
    from kbuild.plan.context import Context


def build_and_tell(asked: Build, report: BuildReport, in_json: bool, for_hub: bool) -> bool:
    """Builds, prints the result, and returns whether it succeeded. `for_hub` asks for the layout of `kernels`."""
    from kbuild.package.building import built_project

    began = time.perf_counter()
    try:
        if for_hub:
            from kbuild.package.hub.repository import build_repository

            built, product, variants, changed = build_repository(asked.root(), asked.overrides, report)
            layout = {"kernels": str(product), "variants": variants}
        else:
            with built_project(asked.root(), asked.overrides, report) as built:
                product, changed, layout = built.wheel, False, {}
    except (UserError, OSError) as problem:
        errors = diagnostics_of(problem)
        if in_json:
            result = {"wheel": None, "ran": [ran.name for ran in report.ran], "errors": list(map(str, errors))}
            _print_json(result, [*report.warnings, *errors])
        show(errors)
        return False
    if in_json:
        steps = {"ran": [ran.name for ran in report.ran], "reasons": {ran.name: ran.reason for ran in report.ran}}
        _print_json({"wheel": str(built.wheel), **layout, **steps, **_targets_as_json(built.context)}, report.warnings)
    elif report.ran or changed:
        click.echo(f"built {shown(product)} for {_targets(built.context)} in {time.perf_counter() - began:.1f} s")
    else:
        click.echo(f"up to date: {shown(product)} for {_targets(built.context)}")
    return True


def _targets(context: Context) -> str:
    cuda = f"cuda ({', '.join(map(str, context.archs))}; {drivers_for(context.nvcc.version)})" if context.nvcc else ""
    return " and ".join(cuda if backend == "cuda" else backend for backend in context.config.backends)


def _targets_as_json(context: Context) -> dict[str, object]:
    return {
        "target": context.machine,
        "backends": context.config.backends,
        "cuda_archs": list(map(str, context.archs)),
        "cuda_version": context.nvcc.version if context.nvcc else None,
        "oldest_driver": oldest_driver(context.nvcc.version) if context.nvcc else None,
    }


def tell_diagnostics(found: Sequence[Diagnostic], in_json: bool) -> bool:
    """Prints the diagnostics, and returns whether none is an error."""
    passed = all(diagnostic.severity != "error" for diagnostic in found)
    if in_json:
        _print_json({}, found)
    else:
        show(found)
        if passed:
            click.echo("no errors")
    return passed


def _print_json(result: Mapping[str, object], diagnostics: Sequence[Diagnostic]) -> None:
    import json

    click.echo(json.dumps({**result, "diagnostics": list(map(as_json, diagnostics))}))


def shown(path: Path) -> str:
    return click.format_filename(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path)
