"""What the host makes of a launch: a verdict in nanoseconds, and what the glue looks into if that is in doubt."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from kbuild.compiler.analysis.paths import name_at
from kbuild.compiler.bounds.extents import layer_extents
from kbuild.compiler.bounds.lost_updates import Update
from kbuild.compiler.bounds.names import FaultSite, FaultSites
from kbuild.compiler.bounds.probes import Prober
from kbuild.compiler.bounds.proof import Proof
from kbuild.compiler.bounds.subscripts import Subscript, form_of
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import SMALL_LAUNCH, global_axis, times_block_size
from kbuild.compiler.indices.terms import FALSE, TRUE, ZERO, Term, all_of, choice, number, part_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import INT, UINT

UNPROVED, DOUBTFUL, PROVED = range(3)  # as in the runtime's host.h
_MAX_PROBES = 64


class Verdict(NamedTuple):
    is_proved: Term  # so that variants may run
    is_sure: Term  # that the glue would find nothing wrong
    inquiry: dict[str, Any]  # for glue/checks.py

    @property
    def term(self) -> Term:
        return choice(self.is_proved, choice(self.is_sure, number(PROVED), number(DOUBTFUL)), number(UNPROVED))


def without_proof(kernel: Function, sites: FaultSites) -> Verdict:
    """For a kernel with no canonical form, which runs with all of its checks anyway."""
    return Verdict(SMALL_LAUNCH, TRUE, _count_limit(kernel, None, sites))


def verdict_of(kernel: Function, facts: Facts, proof: Proof, updates: list[Update], sites: FaultSites) -> Verdict:
    prober, doubts = Prober(facts), []
    inquiry: dict[str, Any] = {"subscripts": [], "updates": [], **_count_limit(kernel, facts, sites)}
    is_valid = SMALL_LAUNCH & facts.condition
    for reach, subscripts in list(_by_reach(facts, prober, proof).items())[:_MAX_PROBES]:
        known = [(each, prober.terms.of(each.index), prober.terms.of(each.size)) for each in subscripts]
        listed = [(each, index, size) for each, index, size in known if index and size]
        values = [term for _, index, size in listed for term in (index, size)]
        if listed and (probe := prober.probe(reach & is_valid, values)):
            inquiry["subscripts"].append([*probe, [sites.number(each.site) for each, *_ in listed]])
            doubts.append(proof.all_in_range)
    for store, name, is_private, *_ in updates[:_MAX_PROBES]:
        atoms, reach = [prober.terms.of(atom) for atom in store.atoms], prober.reach(store.op)
        if all(atoms) and reach != FALSE:
            values = [_term_of(prober, form).cast(UINT) for form in store.subscripts]
            if probe := prober.probe(reach & is_valid, values):
                inquiry["updates"].append([*probe, sites.number(FaultSite(name, 0, store.op.span))])
                doubts.append(is_private)
    proved = set(_conjuncts(proof.condition))
    return Verdict(proof.condition, all_of(each for each in _conjuncts(all_of(doubts)) if each not in proved), inquiry)


def with_layer_sizes(verdict: Verdict, kernel: Function, sites: FaultSites) -> Verdict:
    """The verdict that also refuses weights which are larger than their layers."""
    # A derivative may lack some of the layers, and takes whatever its kernel took.
    extents = {} if "." in kernel.name else layer_extents(kernel)
    if not extents:
        return verdict
    prober, is_proved, layers = Prober(Facts(kernel)), verdict.is_proved, []
    for (path, at), extent in extents.items():
        size = part_of(prober.terms.at(path), at, ops.TENSOR_SIZE)
        if probe := prober.probe(TRUE, [size]):
            layers.append([*probe, extent.constant, sites.number(FaultSite(name_at(kernel, path), at, extent.layer))])
            is_proved &= size.at_most(extent.constant)
    return Verdict(is_proved, verdict.is_sure, verdict.inquiry | {"layers": layers})


def _term_of(prober: Prober, form: Affine) -> Term:
    """Without its constant, which every thread shares."""
    return sum((term * step for atom, step in form.terms if (term := prober.terms.of(atom))), ZERO)


def _conjuncts(condition: Term) -> Iterable[Term]:
    return condition.operands if condition.kind == ops.AND.name else [condition]


def _by_reach(facts: Facts, prober: Prober, proof: Proof) -> dict[Term, list[Subscript]]:
    """The subscripts that a thread may be sure to reach; of those that differ only by a constant, the outer two."""
    alike: dict[tuple[Term, object], list[Subscript]] = {}
    for op, subscripts in proof.free_of_data.items():
        if (reach := prober.reach(op)) != FALSE:
            for each in subscripts:
                alike.setdefault((reach, (each.size, form_of(facts, each).terms)), []).append(each)
    found: dict[Term, list[Subscript]] = {}
    for (reach, _), subscripts in alike.items():
        ends = (pick(subscripts, key=lambda each: form_of(facts, each).constant) for pick in (min, max))
        found.setdefault(reach, []).extend(dict.fromkeys(ends))
    return found


def _count_limit(kernel: Function, facts: Facts | None, sites: FaultSites) -> dict[str, Any]:
    """The most threads along x that the kernel's own index can count, if that has 32 bits."""
    for op in (op for function in reachable([kernel]) for op in function.body.walk() if op.kind is ops.MUL):
        if times_block_size(op.result) == (ops.BLOCK_INDEX, 0) and op.result.type in (INT, UINT):
            compared = [
                each for test in (facts.sites if facts else ()) if test.kind in ops.ORDERINGS for each in test.operands
            ]
            is_signed = facts and any(
                each.type is INT and global_axis(facts.affines.of(each).atom) == 0 for each in compared
            )
            return {"count": [1 << (31 if is_signed else 32), sites.number(FaultSite("", 0, op.span))]}
    return {}
