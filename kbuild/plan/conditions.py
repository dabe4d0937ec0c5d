"""Conditions on a build, which decide whether it has a module or a group of sources."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt, "": operator.eq}


class Choices(NamedTuple):
    """What a build has settled on."""

    backends: Sequence[str]
    features: Sequence[str]
    archs: Sequence[tuple[int, ...]]
    cuda_versions: Sequence[tuple[int, ...]]  # the toolkit's, or none


class Test(NamedTuple):
    """One value of a `when` table, such as `arch = ">=9.0"` or `feature = "!fp8"`."""

    key: str
    wanted: str | tuple[int, ...]  # a name, or the leading numbers of a version
    comparison: str = ""
    is_negated: bool = False

    def holds(self, choices: Choices) -> bool:
        if isinstance(self.wanted, str):
            is_found = self.wanted in (choices.backends if self.key == "backend" else choices.features)
        else:
            versions = choices.archs if self.key == "arch" else choices.cuda_versions
            is_found = any(COMPARISONS[self.comparison](each[: len(self.wanted)], self.wanted) for each in versions)
        return is_found != self.is_negated


Condition = tuple[Test, ...]


def holds(condition: Condition, choices: Choices) -> bool:
    return all(test.holds(choices) for test in condition)
