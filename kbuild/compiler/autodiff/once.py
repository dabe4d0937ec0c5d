"""Warns where `loadOnce` or `storeOnce` can be seen to reach an element more than once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import tensor_path
from kbuild.compiler.analysis.pointers import subscripts_of
from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.autodiff.prepare import is_automatic
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.digits import digit_of
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.ranges import is_integer
from kbuild.compiler.indices.terms import Product
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op
from kbuild.compiler.passes.inline import Inliner, inlined_sizes
from kbuild.compiler.passes.tidy import tidied
from kbuild.diagnostics import Diagnostic

_MAX_OPS = 20_000  # of a kernel that is examined
_ACCESSES = (ops.DIFF_LOAD, ops.DIFF_STORE)
_FEW = 32  # threads


def _is_once(op: Op) -> bool:
    return op.kind in _ACCESSES and op.attribute


def misplaced_once(kernel: Function) -> list[Diagnostic]:
    has_once = OpSearch(_is_once)
    if not has_once(kernel) or inlined_sizes()(kernel) > _MAX_OPS:
        return []
    inliner = Inliner(lambda callee, _: is_automatic(callee) or not has_once(callee))
    finder = _Finder(tidied(inliner.inline(kernel)))
    found = []
    for op in filter(_is_once, finder.sites):
        if cause := finder.repetition(op):
            plain = "load" if op.kind is ops.DIFF_LOAD else "store"
            message = f"`{plain}Once` will give a raw `.bwd` a wrong gradient, since {cause}"
            found.append(Diagnostic(message, op.span, f"use `{plain}`"))
    return found


class _Finder:
    def __init__(self, kernel: Function) -> None:
        self.kernel = kernel
        self.facts = Facts(kernel)
        self.sites = self.facts.sites
        self.threads = Uniformity(kernel, lambda op: False)
        # A test such as `thread == 0` may single out one thread or iteration, so nothing is said of what it varies by.
        singled_out = self.threads.of(*(op.result for op in self.sites if op.kind in (ops.EQ, ops.NE)))
        singled_out |= self.threads.of(*(op.result for op in self.sites if _may_leave_few(op))) & ~Varies.TIME
        self.apart = self.threads.of(*(op.result for op in self.sites if op.kind in ops.LAUNCH_INDICES)) & ~singled_out
        self.iterations_count = Varies.TIME not in singled_out
        self.alike: defaultdict[Hashable, list[Op]] = defaultdict(list)
        differentiated = {operand for op in self.sites if op.kind is not ops.DETACH for operand in op.operands}
        for op in self.sites:
            if op.kind is ops.DIFF_STORE or (op.kind is ops.DIFF_LOAD and op.result in differentiated):
                self.alike[self._family(op)].append(op)

    def _forms(self, access: Op) -> list[Affine]:
        return list(map(self.facts.affines.of, subscripts_of(access)))

    def _family(self, access: Op) -> Hashable:
        """Equal for accesses whose subscripts differ only by constants."""
        return tensor_path(self.kernel, access.operands[0]) or access, *(form.terms for form in self._forms(access))

    def repetition(self, access: Op) -> str | None:
        """How an element comes to be reached again."""
        varies = self.threads.of(access.operands[0], *subscripts_of(access))
        if self.apart & ~varies or (self.apart & Varies.THREAD and self._drops_digits(access)):
            return "several threads reach this element"
        if _repeats(self.sites[access]) and self.iterations_count and Varies.TIME not in varies:
            return "each iteration reaches this element again"
        if any(self._clashes(access, other) for other in self.alike[self._family(access)] if other is not access):
            return "another access reaches this element too"
        return None

    def _drops_digits(self, access: Op) -> bool:
        """Whether it follows the thread only through quotients, or only through remainders of a constant."""
        variables = [part.variable for form in self._forms(access) for part in self.facts.delinearise(form)[0]]
        digits = [digit_of(self.facts, each) for each in variables if self.threads.of(*each.atoms)]
        quotients = all(each.divisor != Product() for each in digits)
        remainders = all(each.modulus and not each.modulus.factors and each.divisor == Product() for each in digits)
        return quotients or remainders

    def _clashes(self, access: Op, other: Op) -> bool:
        mine, theirs = self.sites[access], self.sites[other]
        # What is loaded before a `storeOnce` adds to a gradient that the store should have cleared.
        is_stale = other.kind is ops.DIFF_LOAD and not other.attribute and theirs.position < mine.position
        if other.kind is not access.kind and not is_stale:
            return False
        pairs = zip(self._forms(access), self._forms(other), strict=True)
        return _both_run(mine, theirs) and all(one == two or self._is_neighbours(one, two) for one, two in pairs)

    def _is_neighbours(self, one: Affine, other: Affine) -> bool:
        """Whether one thread's subscript is the other's in another thread, as in a stencil."""
        steps = [
            step for atom, step in one.terms if atom.made_by(ops.THREAD_INDEX) and self.threads.of(atom) & self.apart
        ]
        return any((one.constant - other.constant) % step == 0 for step in steps)


def _may_leave_few(test: Op) -> bool:
    """Whether it compares an integer with a small constant, as `thread < 1` does."""
    bounds = [each for each in test.operands if isinstance(each, Constant) and is_integer(each.type)]
    return test.kind in ops.ORDERINGS and any(0 <= bound.number <= _FEW for bound in bounds)


def _repeats(site: Site) -> bool:
    """Whether it lies in a loop, and not on a way out of it."""
    return bool(site.loops) and not any(region.ops[-1].kind in (ops.BREAK, ops.RETURN) for region in site.regions[1:])


def _both_run(one: Site, other: Site) -> bool:
    """Whether the later one is sure to have the earlier one before it."""
    earlier, later = sorted((one, other), key=lambda site: site.position)
    return earlier.region in later.regions
