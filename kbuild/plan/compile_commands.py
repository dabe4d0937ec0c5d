"""compile_commands.json, for editors. It lists the user's own CUDA and C++ sources."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kbuild.engine.atomic_files import write_atomically
from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Step

_NAME = "compile_commands.json"


class CompileCommand(NamedTuple):
    source: Path
    arguments: tuple[str, ...]


def listing_step(folder: Path, commands: Sequence[CompileCommand]) -> Step:
    settings = {"the list of commands": digest_of(folder, commands)}
    return Step(f"write {_NAME}", _NAME, (_NAME,), (), settings, action=partial(_write, folder, commands))


def _write(folder: Path, commands: Sequence[CompileCommand]) -> list[str]:
    entries = [{"directory": str(folder), "file": str(each.source), "arguments": each.arguments} for each in commands]
    write_atomically(folder / _NAME, json.dumps(entries, indent=2).encode() + b"\n")
    return []
