"""Where each op of a function stands."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Function, Op, Region


class Site(NamedTuple):
    op: Op
    position: int  # in the order of `walk`
    around: tuple[Op, ...]  # the ops that hold it, outermost first

    @property
    def loops(self) -> list[Op]:
        return [op for op in self.around if is_loop(op)]


def sites_in(function: Function) -> dict[Op, Site]:
    positions = count()

    def survey(region: Region, around: tuple[Op, ...]) -> Iterator[Site]:
        for op in region.ops:
            yield Site(op, next(positions), around)
            for inner in op.regions:
                yield from survey(inner, (*around, op))

    return {site.op: site for site in survey(function.body, ())}
