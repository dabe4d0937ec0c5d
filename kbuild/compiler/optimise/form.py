"""A canonical kernel together with what both optimisers need to know about it."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.accesses import Access, TensorUse, Uses, tensor_uses
from kbuild.compiler.indices.dependence import Dependence, may_be_one_tensor
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import step_along
from kbuild.compiler.indices.terms import Term, all_of
from kbuild.compiler.ir.nodes import Function, Op
from kbuild.compiler.ir.positions import positions_of


class Form(NamedTuple):
    facts: Facts
    uses: Uses
    # Tensors whose atomics can be plain, since no two threads reach one element in a launch along its own axes.
    private: frozenset[TensorPath]
    condition: Term  # which the host must test
    reorders: bool = False  # its threads make adds to one element that the kernel as written makes in a fixed order

    @property
    def kernel(self) -> Function:
        return self.facts.function

    @property
    def summed(self) -> list[TensorUse]:
        """The tensors that are only added to, and perhaps by several threads."""
        return [use for use in self.uses.values() if use.only_added and use.path not in self.private]

    @property
    def constant_reads(self) -> dict[Op, Access]:
        """The loads from tensors that the kernel does not write."""
        return {each.op: each for use in self.uses.values() if not use.written for each in use.accesses}

    @property
    def fastest_axis(self) -> int:
        """The one that lanes should lie along: x, unless the kernel's last subscripts follow another."""
        last = [
            access.subscripts[leading]
            for use in self.uses.values()
            if (leading := use.leading_dimension) is not None
            for access in use.accesses
        ]
        return max(sorted(self.facts.axes), key=lambda axis: sum(step_along(each, axis) != 0 for each in last))

    def assuming(self, condition: Term) -> Form:
        return self._replace(condition=self.condition & condition)

    def rewritten(self, kernel: Function) -> Form:
        """The form of a kernel that makes the same accesses."""
        if kernel is self.kernel:
            return self
        facts = Facts(kernel, self.facts.condition, self.facts.threads)
        return self._replace(facts=facts, uses=tensor_uses(facts) or {})

    def may_be_same(self, one: TensorPath, other: TensorPath) -> Term | None:
        """The condition, if there is any, under which the two may be one view, as in a call in place."""
        return may_be_one_tensor(self.facts, self.uses[one], self.uses[other])


def form_of(facts: Facts) -> Form | None:
    """None if it cannot be told which tensor some access goes to."""
    if (uses := tensor_uses(facts)) is None:
        return None
    private: dict[TensorPath, Term] = {}
    sums = positions.sums if (positions := positions_of(facts.function)) else []
    for path, use in uses.items():
        if not use.escapes and path not in sums and any(access.kind in ("add", "take") for access in use.accesses):
            dependence = Dependence(facts, use.accesses)
            private |= {path: dependence.condition} if dependence.is_private else {}
    return Form(facts, uses, frozenset(private), all_of([facts.condition, *private.values()]))
