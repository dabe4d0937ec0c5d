"""What a C++ compiler says that it read."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.build.steps import Report, depfile, flags_file


def generated_headers(folder: Path, source: str) -> Report:
    searched = [flag[2:] for flag in (folder / flags_file(source)).read_text().split() if flag.startswith("-I")]
    read, absent = dependencies(folder, depfile(source), searched) if searched else ([], [])
    return Report(read=tuple(path for path in read if path != source), absent=tuple(absent))


def dependencies(folder: Path, listing: str, searched: Sequence[str]) -> tuple[list[str], list[str]]:
    """The headers in a compiler's depfile, and the places where a new file would hide one of them."""
    if not (folder / listing).exists():
        return [], []
    # Only the first rule, since -MP adds one for each header. Other white space is part of a name.
    rule = os.fsdecode((folder / listing).read_bytes()).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\ |[^ ])+", rule.partition(":")[2])
    paths = [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$").removeprefix("./") for word in words]
    read = [path for path in paths if path != os.devnull]
    absent = []
    for path in read:
        home = next((each for each in searched if path.startswith(f"{each}/")), None)
        if home:
            absent += [earlier + path.removeprefix(home) for earlier in searched[: searched.index(home)]]
    return read, [path for path in absent if not (folder / path).exists()]
