"""What the index facts claim of random kernels, against every access of many small launches."""

import itertools
import random
from collections import Counter

import pytest
from indices.interpreter import TooLong, evaluate, run
from indices.spellings import BATCHES, PERMUTATIONS, SPELLINGS, compiled, launches, mutated

from kbuild.compiler.indices.coverage import find_covers
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.ir import ops
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.optimise.form import form_of
from kbuild.compiler.optimise.strided_loops import spread_loops


def stores(accesses):
    return [access for access in accesses if access.op.kind is ops.STORE]


def is_within(accesses, y):
    """An access out of range is undefined, so nothing is claimed of its launch."""
    elements = {*itertools.product(*map(range, y.shape)), *((at,) for at in range(y.stride(0) // 4 * y.shape[0]))}
    return all(access.element in elements for access in stores(accesses))


def check(kernel, launch, claims):
    """Counts the claims that were made, and were true."""
    facts, y = canonical(kernel, keep_returns=True), launch[2][0]
    flat = facts.function
    try:
        written = run(kernel, *launch)
    except TooLong:
        return
    if not is_within(written, y):
        return
    form, accesses = form_of(facts), stores(run(flat, *launch))
    places = Counter(access.element for access in accesses)
    assert places == Counter(access.element for access in stores(written))

    def holds(term):
        return term and evaluate(term, flat, *launch)

    if holds(find_covers(facts).get((0,))):
        assert len(places) == y.stride(0) // 4 * y.shape[0]
        claims["covers"] += 1
    use = form.uses.get((0,))
    if use is None:
        return
    dependence = Dependence(form.facts, use.accesses, tries_rotations=True)
    if holds(dependence.threads_never_meet):
        assert len({(access.element, access.thread) for access in accesses}) == len(places)
        claims["threads"] += len({access.thread for access in accesses}) > 1
    if holds(dependence.condition) and dependence.tells_iterations_apart(use.accesses):
        seen = {(access.op, access.thread, access.element, access.iterations) for access in accesses}
        assert len({each[:3] for each in seen}) == len(seen)
        places_of = {each.op: dependence.place(each) for each in use.accesses}
        by_run = {(each.thread, each.element, each.iterations, places_of[each.op]) for each in accesses}
        assert len({each[:3] for each in by_run}) == len(by_run)
        claims["iterations"] += any(access.iterations for access in accesses)
    for known in use.accesses:
        for at, subscript in enumerate(known.subscripts):
            for limit in form.facts.limits(subscript, known.op):
                most = evaluate(limit, flat, *launch)
                assert all(each.element[at] < most for each in accesses if each.op is known.op)
                claims["limits"] += 1
    spread = spread_loops(form, keep_returns=True)
    if spread and holds(spread.condition):
        grid, block, arguments = launch
        threads = {axis: evaluate(term, flat, *launch) for axis, term in spread.facts.threads.items()}
        wider = tuple(-(-threads[axis] // grid[axis]) if axis in threads else block[axis] for axis in range(3))
        assert Counter(access.element for access in stores(run(spread.kernel, grid, wider, arguments))) == places
        claims["spread"] += 1


@pytest.mark.parametrize("type", ["uint", "int", "int64_t"])
def test_every_spelling_is_understood(tmp_path, type):
    cases = [(rank, type, body) for rank, body in SPELLINGS]
    for (rank, _, body), kernel in zip(cases, compiled(tmp_path, cases), strict=True):
        claims = Counter()
        for launch in launches(random.Random(body), rank, 30):
            check(kernel, launch, claims)
        assert claims["covers"] and claims["threads"], body
        assert bool(claims["spread"]) == ("+= " in body), body


def test_threads_of_a_permutation_are_told_apart(tmp_path):
    cases = [(rank, "uint", body) for rank, body in PERMUTATIONS]
    for (rank, _, body), kernel in zip(cases, compiled(tmp_path, cases), strict=True):
        claims = Counter()
        for launch in launches(random.Random(body), rank, 60):
            check(kernel, launch, claims)
        assert claims["threads"], body


@pytest.mark.parametrize("batch", BATCHES)
def test_what_is_claimed_of_mutated_spellings_is_true(tmp_path, batch):
    pick, claims = random.Random(batch), Counter()
    bodies = (SPELLINGS + PERMUTATIONS) * 3
    cases = [(rank, pick.choice(["uint", "int", "int64_t"]), mutated(pick, body)) for rank, body in bodies]
    for (rank, _, body), kernel in zip(cases, compiled(tmp_path, cases), strict=True):
        for launch in launches(pick, rank, 12):
            try:
                check(kernel, launch, claims)
            except AssertionError as failure:
                raise AssertionError(f"{body} in {launch}") from failure
    assert min(claims[kind] for kind in ("covers", "threads", "iterations", "limits", "spread")) > 0
