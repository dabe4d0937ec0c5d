"""Where each op of a function stands."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Function, Op, Region


class Site(NamedTuple):
    op: Op
    position: int  # in the order of `walk`
    around: tuple[Op, ...]  # the ops that hold it, outermost first
    regions: tuple[Region, ...]  # that hold it, from the function's body inwards

    @property
    def region(self) -> Region:
        return self.regions[-1]

    @property
    def chain(self) -> tuple[Op, ...]:
        """The op that stands for it in each of `regions`."""
        return (*self.around, self.op)

    @property
    def loops(self) -> list[Op]:
        return [op for op in self.around if is_loop(op)]

    def excludes(self, other: Site) -> bool:
        """Whether they lie in different arms of one branch."""
        levels = zip(self.around, other.around, self.regions[1:], other.regions[1:], strict=False)
        return any(holder is theirs and arm is not their_arm for holder, theirs, arm, their_arm in levels)


def sites_in(function: Function) -> dict[Op, Site]:
    found: dict[Op, Site] = {}

    def survey(around: tuple[Op, ...], regions: tuple[Region, ...]) -> None:
        for op in regions[-1].ops:
            found[op] = Site(op, len(found), around, regions)
            for inner in op.regions:
                survey((*around, op), (*regions, inner))

    survey((), (function.body,))
    return found
