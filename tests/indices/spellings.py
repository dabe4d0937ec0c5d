"""Ways to write each element of a tensor, random mistakes in them, and small launches."""

import os

from indices.interpreter import Tensor

from kbuild.compiler.files import Files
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
    (2, "if (i < m) for (T c = 0; c < n / 2; c++) { y[i, c] = 1; y[i, c + n / 2] = 1; }"),
    (2, "T h = n / 2; if (i < m * h) { y[i / h, i % h + h] = 1; y[i / h, i % h] = 1; }"),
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
    (2, "for (T c = t; c < p * n; c += w) y[p * b + c / n, c % n] = 1;"),
    (2, "for (T c = t; c < 2 * n; c += w) y[2 * b + c / n, c % n] = 1;"),
    (3, "if (i < m * n * o) y[i / (n * o), i / o % n, i % o] = 1;"),
    (3, "if (i < m * n * o) y[i / o / n % m, i % (n * o) / o, i % o] = 1;"),
    (2, "if (i < m * n) y[int(i) / int(n), uint(i) % (m * n) % uint(n)] = 1;"),
    (2, "if (i < m * n) y.data_ptr()[i / n * n + i % n] = 1;"),
    (3, "if (b < m && j < n && t < o) y.data_ptr()[b * n * o + j * o + t] = 1;"),
]
# These do too, but are not seen to leave no gap.
PERMUTATIONS = [
    (1, "if (i < m) y[(i + p) % m] = 1;"),
    (1, "if (i < m) y[(i + m - 1) % m] = 1;"),
    (1, "if (t < p && b < m / p) y[(b * p + t + 1) % m] = 1;"),
    (2, "T r = i / n % m, c = i % n; if (i < m * n) y[(r + 2) % m, (c + p) % n] = 1;"),
    (2, "T c = i % (p * n), r = i / (p * n); if (i < m * n) y[r * p + c / n, c % n] = 1;"),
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


def source_of(cases):
    """A case is a rank, a type and a body."""
    texts = [
        KERNEL.format(number=number, type=type, body=body.replace("T ", f"{type} ").replace("T(", f"{type}("))
        for number, (_, type, body) in enumerate(cases)
    ]
    return "".join(texts)


def compiled(folder, cases):
    """Each case's kernel as it was written."""
    (folder / "kernels.slang").write_text(source_of(cases))
    return kernels_of(folder / "kernels.slang", Options(), Files(folder))


def launches(pick, rank, count):
    for _ in range(count):
        shape = tuple(pick.choice([1, 2, 2, 3, 4]) for _ in range(rank))
        block, grid = (
            (pick.choice([1, 2, 2, 3]), pick.choice([1, 1, 1, 2]), 1),
            (pick.randint(1, 6), pick.choice([1, 1, 2]), 1),
        )
        yield grid, block, [Tensor("y", shape), Tensor("data", (9,)), pick.choice([shape[-1], shape[-1], -1, 0, 1, 3])]
