"""What the index facts claim of random kernels, against every access of many small launches."""

import itertools
import os
import random
from collections import Counter

import pytest
from indices.interpreter import Tensor, TooLong, evaluate, run

from kbuild.compiler.files import Files
from kbuild.compiler.indices.coverage import find_covers
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.ir import ops
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.optimise.form import form_of
from kbuild.compiler.optimise.strided_loops import spread_loops
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import kernels_of

KERNEL = """[AutoPyBindCUDA] [CUDAKernel] void k{number}(TensorView<int> y, TensorView<int> data, int p)
{{
    {type} t = cudaThreadIdx().x, b = cudaBlockIdx().x, w = cudaBlockDim().x, g = cudaGridDim().x, i = b * w + t;
    {type} j = cudaBlockIdx().y * cudaBlockDim().y + cudaThreadIdx().y, m = y.size(0), n = y.size(1), o = y.size(2);
    {body}
}}
"""
# Each is the rank of `y`, and a kernel that writes each of its elements once in the launch that it is meant for.
SPELLINGS = [
    (1, "if (i < m) y[i] = 1;"),
    (1, "if (i + 1 > m) return; y[m - 1 - i] = 1;"),
    (1, "if (i >= 1 && i <= m) y[i - 1] = 1;"),
    (1, "if (b * 2 + t < m) y[b * 2 + t] = 1;"),
    (1, "if (t == 0 && b < m) y[b] = 1;"),
    (1, "if (i % 2 == 0) y[i / 2] = 1;"),
    (1, "if (2 * i < m) y[2 * i] = 1; if (2 * i + 1 < m) y[2 * i + 1] = 1;"),
    (1, "for (T c = i; c < m; c += w * g) y[c] = 1;"),
    (1, "for (T c = b * 2 + t; c < m; c += 2 * g) y[c] = 1;"),
    (1, "T c = i; while (c <= m - 1) { y[c] = 1; c += g * w; }"),
    (1, "if (i >= m) return; if (data[i] == 1) { y[i] = 1; return; } y[i] = 2;"),
    (2, "if (i < m && j < n) y[i, j] = 1;"),
    (2, "if (i < m) { y[i, 0] = 1; y[i, 1] = 1; }"),
    (2, "if (i < m * n) y[i / n, i % n] = 1;"),
    (2, "T r = i / p, c = i - r * p; if (r < m && c < n) y[r, c] = 1;"),
    (2, "if (i < m * 2) y[i >> 1, i & 1] = 1;"),
    (2, "if (i < m) for (T c = 0; c < n; c++) y[i, n - 1 - c] = 1;"),
    (2, "for (T c = t; c < n; c += w) y[b, c] = 1;"),
    (2, "for (T r = b; r < m; r += g) for (T c = t; c < n; c += w) y[r, c] = 1;"),
    (2, "for (T r = j; r < m; r += cudaBlockDim().y * cudaGridDim().y) for (T c = i; c < n; c += w * g) y[r, c] = 1;"),
    (2, "if (i < n && j < m) y.data_ptr()[j * n + i] = 1;"),
    (2, "if (i < m) for (T c = 0; c < p; c++) y.data_ptr()[i * p + c] = 1;"),
    (2, "for (T c = t; c < n; c += w) y.data_ptr()[b * n + c] = 1;"),
    (3, "if (i < m * n * o) y[i / (n * o), i / o % n, i % o] = 1;"),
    (3, "if (i < m * n * o) y[i / o / n % m, i % (n * o) / o, i % o] = 1;"),
    (2, "if (i < m * n) y[int(i) / int(n), uint(i) % (m * n) % uint(n)] = 1;"),
    (2, "if (i < m * n) y.data_ptr()[i / n * n + i % n] = 1;"),
    (3, "if (b < m && j < n && t < o) y.data_ptr()[b * n * o + j * o + t] = 1;"),
]
# A mutation swaps a token for another of its kind.
KINDS = [
    ["i", "j", "t", "b", "(i + 1)", "(i - 1)", "(2 * i)", "(i / 2)", "T(data[i])"],
    ["m", "n", "o", "p", "w", "g", "2", "3", "1", "(n - 1)", "(m * n)", "(p + 1)"],
    ["+", "-", "*"],
    ["/", "%"],
    ["<", "<=", "!=", ">", ">=", "=="],
    ["&&", "||"],
    ["y[", "if (data[c] == 1) break; y[", "if (data[c] == 1) continue; y[", "if (data[c] == 1) return; y["],
]
BATCHES = range(*map(int, os.environ.get("KBUILD_RANDOM_KERNELS", "0:2").split(":")))


def mutated(pick, body):
    tokens = body.replace("[", "[ ").replace("]", " ]").replace("(", "( ").replace(")", " )").replace(",", " ,").split()
    for _ in range(pick.choice([1, 1, 2])):
        at, kind = pick.choice([(at, kind) for at, token in enumerate(tokens) for kind in KINDS if token in kind])
        if "y[" not in kind:
            tokens[at] = pick.choice(kind)
        elif "T c =" in body and "for" in body and tokens[at - 1] == ")":
            tokens[at], tokens[-1] = f"{{ {pick.choice(kind)}", "1; }"
    return " ".join(tokens)


def compiled(folder, cases):
    """Each case's kernel as it was written. A case is a rank, a type and a body."""
    texts = [
        KERNEL.format(number=number, type=type, body=body.replace("T ", f"{type} ").replace("T(", f"{type}("))
        for number, (_, type, body) in enumerate(cases)
    ]
    (folder / "kernels.slang").write_text("".join(texts))
    return kernels_of(folder / "kernels.slang", Options(), Files(folder))


def launches(pick, rank, count):
    for _ in range(count):
        shape = tuple(pick.choice([1, 2, 2, 3, 4]) for _ in range(rank))
        block, grid = (
            (pick.choice([1, 2, 2, 3]), pick.choice([1, 1, 1, 2]), 1),
            (pick.randint(1, 6), pick.choice([1, 1, 2]), 1),
        )
        yield grid, block, [Tensor("y", shape), Tensor("data", (9,)), pick.choice([shape[-1], shape[-1], -1, 0, 1, 3])]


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
    dependence = Dependence(form.facts, use.accesses)
    if holds(dependence.threads_never_meet):
        assert len({(access.element, access.thread) for access in accesses}) == len(places)
        claims["threads"] += len({access.thread for access in accesses}) > 1
    if holds(dependence.condition) and dependence.tells_iterations_apart(use.accesses):
        seen = {(access.op, access.thread, access.element, access.iterations) for access in accesses}
        assert len({each[:3] for each in seen}) == len(seen)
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


@pytest.mark.parametrize("batch", BATCHES)
def test_what_is_claimed_of_mutated_spellings_is_true(tmp_path, batch):
    pick, claims = random.Random(batch), Counter()
    cases = [(rank, pick.choice(["uint", "int", "int64_t"]), mutated(pick, body)) for rank, body in SPELLINGS * 3]
    for (rank, _, body), kernel in zip(cases, compiled(tmp_path, cases), strict=True):
        for launch in launches(pick, rank, 12):
            try:
                check(kernel, launch, claims)
            except AssertionError as failure:
                raise AssertionError(f"{body} in {launch}") from failure
    assert min(claims[kind] for kind in ("covers", "threads", "iterations", "limits", "spread")) > 0
