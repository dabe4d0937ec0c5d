"""What the commands print on standard output, for people and as JSON."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from kbuild.build.cuda_versions import drivers_for, oldest_driver
from kbuild.diagnostics import Diagnostic, UserError
from kbuild.report import BuildReport, as_json, diagnostics_of, show
from kbuild.terminal.options import Build


def build_and_tell(asked: Build, report: BuildReport, in_json: bool) -> bool:
    """Whether it built."""
    from kbuild.package.building import built_project

    began = time.perf_counter()
    try:
        with built_project(asked.root(), asked.overrides, report) as built:
            backends, archs = built.plan.config.backends, list(map(str, built.plan.archs))
            cuda = built.plan.nvcc.version if built.plan.nvcc else None
    except (UserError, OSError) as problem:
        errors = diagnostics_of(problem)
        if in_json:
            result = {"wheel": None, "ran": [ran.name for ran in report.ran], "errors": list(map(str, errors))}
            _print_json(result, [*report.warnings, *errors])
        show(errors)
        return False
    if in_json:
        steps = {"ran": [ran.name for ran in report.ran], "reasons": {ran.name: ran.reason for ran in report.ran}}
        needs = {"cuda_archs": archs, "cuda_version": cuda, "oldest_driver": oldest_driver(cuda) if cuda else None}
        _print_json({"wheel": str(built.wheel), **steps, "backends": backends, **needs}, report.warnings)
    else:
        targets = [
            f"cuda ({', '.join(archs)}; {drivers_for(cuda)})" if cuda and each == "cuda" else each for each in backends
        ]
        wheel = f"{shown(built.wheel)} for {' and '.join(targets)}"
        click.echo(f"built {wheel} in {time.perf_counter() - began:.1f} s" if report.ran else f"up to date: {wheel}")
    return True


def tell_diagnostics(found: Sequence[Diagnostic], in_json: bool) -> bool:
    """Whether none is an error."""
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
