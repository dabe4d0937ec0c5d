"""Chooses where checks go when a failed one ends its thread: as few as can stand for all, and outside loops.

    t[i - 1];  t[i];  t[i + 1]        =>      check i - 1;  check i + 1;  t[i - 1];  t[i];  t[i + 1]
    for a, b, 1 (%j) { t[%j] }        =>      if a < b { check a;  check b - 1 };  for a, b, 1 (%j) { t[%j] }

A check moves only to a place from which the thread is sure to reach the access.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from kbuild.compiler.analysis.pointers import presence_tested, source_of
from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.bounds.subscripts import Subscript, form_of
from kbuild.compiler.indices.accesses import MEMORY_OPS
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op, Region, Value
from kbuild.compiler.ir.types import INT64
from kbuild.compiler.optimise.runs import counts_by_one
from kbuild.compiler.passes.exits import Exits

_MAX_COMPARED = 16


@dataclass
class Check:
    """It stands for the subscripts of one size whose forms differ only in constants, from `first`'s to `last`'s."""

    site: Site  # of the op that it comes before
    first: Subscript
    last: Subscript
    for_loop: bool  # that op is a loop, for all of whose iterations it stands


def place_checks(facts: Facts, wanted: dict[Op, list[Subscript]]) -> dict[Op, list[Check]]:
    placed: dict[Op, list[Check]] = {}
    alike: dict[object, list[Check]] = {}
    exits, exit_positions = Exits(), dict[Region, list[int]]()
    is_plain_loop = cache(counts_by_one)
    for op, site in facts.sites.items():
        if op.regions and exits.of(op):
            exit_positions.setdefault(site.region, []).append(site.position)
        for subscript in wanted.get(op, ()):
            form = form_of(facts, subscript)
            target, for_loop = _hoisted(facts, is_plain_loop, site, form, subscript.size)
            since = next((at for at in reversed(exit_positions.get(target.region, ())) if at < target.position), -1)
            earlier = alike.setdefault((subscript.size, subscript.index.type is INT64, form.terms), [])
            for check in earlier[-_MAX_COMPARED:]:
                lowest, highest = (form_of(facts, each).constant for each in (check.first, check.last))
                is_before = check.site.op in site.around if check.for_loop else check.site.region in target.regions
                if is_before and check.site.position <= target.position and lowest <= form.constant <= highest:
                    break
                is_beside = (
                    check.site.op is target.op
                    if for_loop
                    else check.site.region is target.region and since < check.site.position <= target.position
                )
                if (
                    is_beside
                    and check.for_loop == for_loop
                    and max(highest, form.constant) - min(lowest, form.constant) < 1 << 30
                ):
                    check.first = subscript if form.constant < lowest else check.first
                    check.last = subscript if form.constant > highest else check.last
                    break
            else:
                earlier.append(check := Check(target, subscript, subscript, for_loop))
                placed.setdefault(target.op, []).append(check)
    return placed


def _hoisted(
    facts: Facts, is_plain_loop: Callable[[Op], bool], site: Site, form: Affine, size: Value
) -> tuple[Site, bool]:
    """The site to check at, and whether that is a loop's."""
    needed = [*form.atoms, *inputs_of([size])] if facts.is_fixed(size) else None

    def is_outside(value: Value, holder: Op) -> bool:
        if value.op in facts.sites:
            return holder not in facts.sites[value.op].around
        return value.op is None and not any(value in region.arguments for region in holder.regions)

    if needed is None or not site.around:
        return site, False
    # Whether a gradient is there has no bearing on its subscripts, and a check inside that test would pin it down.
    if presence_tested(site.around[-1]) and _is_to_gradient(site.op):
        if not all(is_outside(each, site.around[-1]) for each in needed):
            return site, False
        site = facts.sites[site.around[-1]]
    loop = site.around[-1] if site.around else None
    if loop is None or not is_plain_loop(loop):
        return site, False
    counter = loop.regions[0].arguments[0]
    is_monotonic = abs(form.coefficient(counter)) <= 1 and all(
        is_outside(each, loop) for each in needed if each is not counter
    )
    return (facts.sites[loop], True) if is_monotonic else (site, False)


def _is_to_gradient(op: Op) -> bool:
    root = source_of(op.operands[0]) if op.kind in MEMORY_OPS else None
    return root is not None and root.attribute is ops.IF_PRESENT
