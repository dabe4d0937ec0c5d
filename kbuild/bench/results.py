"""What was measured, as a table or as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Timing(NamedTuple):
    entry_point: str  # with its module, and its dtype if it has several
    direction: str
    device: str
    shapes: dict[str, list[int]]
    guessed: bool
    microseconds: float
    bytes: int
    gigabytes_per_second: float
    share_of_copy_rate: float


class Results(NamedTuple):
    timings: list[Timing]
    copy_gigabytes_per_second: dict[str, float]
    skipped: list[str]


def as_json(results: Results) -> dict[str, object]:
    return results._asdict() | {"timings": [timing._asdict() for timing in results.timings]}


def table(results: Results) -> Iterator[str]:
    rows = [("entry point", "pass", "device", "time (us)", "GB/s", "of a copy", "arguments")]
    for each in results.timings:
        shapes = " ".join(f"{name}{shape}" for name, shape in each.shapes.items())
        if each.guessed:
            shapes += " (guessed)"
        figures = f"{each.microseconds:,.1f}", f"{each.gigabytes_per_second:,.1f}", f"{each.share_of_copy_rate:.0%}"
        rows.append(
            (each.entry_point, each.direction, each.device, *figures, shapes if each.direction == "forward" else "")
        )
    for device, rate in results.copy_gigabytes_per_second.items():
        rows.append(("a copy", "", device, "", f"{rate:,.1f}", "100%", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>><", widths, strict=True)
        ).rstrip()
