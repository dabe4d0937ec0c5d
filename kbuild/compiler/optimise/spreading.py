"""What `strided_loops.py` and `parallel_loops.py` share as they make each iteration of a nest of loops a thread."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import MAX_THREADS, extent_of
from kbuild.compiler.indices.loops import LoopRange
from kbuild.compiler.indices.terms import Term, all_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.optimise.canonical import CanonicalSums, canonical
from kbuild.compiler.optimise.form import Form, form_of


def work_around(form: Form, nest: Sequence[LoopRange]) -> list[Op]:
    """The ops outside the last loop, which every thread would repeat, but for those that are cheap and harmless."""
    loops, reads = {loop.op for loop in nest}, form.constant_reads

    def is_light(op: Op) -> bool:
        is_control = op in loops or op.kind is ops.IF or op.kind.terminates
        return is_control or op in reads or (op.kind.is_pure and not op.kind.libm)

    return [op for op, site in form.facts.sites.items() if nest[-1].op not in site.around and not is_light(op)]


class Spreader(CanonicalSums):
    """Puts one iteration in the place of each loop. A subclass gives the counters their values."""

    def __init__(self, facts: Facts, loops: Iterable[LoopRange]) -> None:
        super().__init__(facts.function, {})
        self.loops = {loop.op for loop in loops}
        self.exits = {end for op in self.loops for end in loop_exits(op.regions[0])}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.exits:  # nothing that matters follows the loops
            return self.builder.op(ops.RETURN)
        if op in self.loops:
            self.rewrite_all(op.regions[0].ops[:-1])
            return ()
        return super().rewrite(op)


def wider_form(
    facts: Facts, kernel: Function, threads: dict[int, Term], conditions: list[Term], keep_returns: bool = False
) -> Form | None:
    """The form of a `Spreader`'s kernel, whose launch has `threads` along each of those axes."""
    flat = canonical(kernel, keep_returns)
    form = form_of(Facts(flat.function, facts.condition & flat.condition, threads)) if flat else None
    # The CPU rounds the threads up to whole blocks.
    fits = [(count + extent_of((ops.BLOCK_INDEX, axis))).at_most(MAX_THREADS) for axis, count in threads.items()]
    return form and form.assuming(all_of([*conditions, *fits]))
