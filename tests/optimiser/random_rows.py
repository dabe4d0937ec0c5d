"""Random kernels that walk along rows: with a thread for each row, or with a block."""

import random

# Integers make every grouping exact. {j} is the counter or its mirror image, and {v} a value.
SHAREABLE = [
    "s += {v};",
    "s -= {v}; s += x[i, {j}];",
    "if ({v} % 3 == 0) s += {v};",
    "top = max(top, {v});",
    "{{ int v = {v}; if (v > top) top = v; }}",
    "{{ int v = {v}; low = v < low ? v : low; }}",
    "y[i, {j}] = {v};",
    "y[i, {j}] += {v};",
    "if ({v} % 2 == 0) y[i, {j}] = {v};",
    "InterlockedAdd(sums[uint({v}) % 7], {v});",
    "if ({v} % 5 == 0) continue;",
    "y[i, {j}] = {v} + count; count += 3;",
    "if (table[j] > 99) {{ int v = {v} % 50; if (v > best) {{ best = v; place = j; }} }}",
    "if (n > 30) top = max(top, {v}); else top += {v};",
    "for (int k = 0; k < 3; k++) s += k * {v};",
    "product *= {v} | 1;",
    "if ({v} > 990) is_found = true;",
]
ORDERED = [
    "s += {v}; y[i, {j}] = s;",
    "s = s * 3 + {v};",
    "s = {v};",
    "{{ int v = {v} % 50; if (v >= best) {{ best = v; place = j; }} }}",
    "s += place; count += {v} % 2;",
    "s += top; top = max(top, {v});",
    "if ({v} > top) {{ top = x[i, {j}]; low = j; }}",
    "y[i, {j}] = y[i, max(int({j}) - 1, 0)] + 1;",
    "y[i, {j} / 2] += {v};",
    "totals[i, 0] = totals[i, 0] * 3 + {v};",
    "own[uint({v}) % 4] += 1;",
    "if ({v} % 31 == 0) break;",
    "if ({v} % 37 == 0) return;",
]
BETWEEN = [
    "u = s ^ top;",
    "u += y[i, n - 1] + y[i, 0];",
    "totals[i, 1] += s;",
    "InterlockedAdd(sums[i % 7], s + 1);",
    "if (s % 5 == 0) return;",
    "own[uint(s) % 4] = low;",
]


def random_kernel(seed):
    pick = random.Random(seed + 137)  # so that the first few between them get each variant

    def statement(pool):
        j = pick.choice(["j", "j", "j", "(n - 1 - j)"])
        value = pick.choice(
            [f"x[i, {j}]", f"(x[i, {j}] * u + int(j))", f"(x[i, {j}] - table[j])", "(x[i, j] ^ own[1])"]
        )
        return pick.choice(pool).format(j=j, v=value)

    def loop():
        body = [statement(SHAREABLE) for _ in range(pick.randint(1, 3))]
        body.insert(pick.randrange(2), statement(ORDERED) if pick.random() < 0.25 else "")
        head = f"for ({pick.choice(['int', 'uint', 'int64_t'])} j = {pick.choice('0002')}; j < n; j++)"
        return f"{pick.choice(['', '', 'if (i % 3 > 0)', 'for (int t = 0; t < 2; t++)'])} {head} {{ {' '.join(body)} }}"

    return f"""[AutoPyBindCUDA] [CUDAKernel]
void k{seed}(TensorView<int> x, TensorView<int> table, TensorView<int> y, TensorView<int> totals, TensorView<int> sums)
{{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= x.size(0)) return;
    int n = x.size(1), u = i, s = 5, top = 3, low = 900, count = 1, product = 3, best = 7, place = 70;
    int own[4] = {{ 1, 2, 3, 4 }};
    bool is_found = i == 3;
    {" ".join(f"{loop()} {pick.choice(BETWEEN)}" for _ in range(pick.randint(1, 2)))}
    totals[i, 0] += s + u + count; totals[i, 1] += top + 1000 * place + 77 * best;
    totals[i, 2] = low + product; totals[i, 3] = own[i % 4] + 99 * int(is_found);
}}
"""


# For a block. Floats hold small whole numbers, which are as exact. {j} is a column, and {v} a value.
IN_A_BLOCK = [
    "s += {v};",
    "top = max(top, {v});",
    "y[i, {j}] = {v};",
    "y[i, {j}] += {v};",
    "if ({v} % 3 == 0) s += {v};",
    "if (j < n / 2) y[i, {j}] -= {v};",
    "InterlockedAdd(columns[{j}], float({v} % 4));",
    "InterlockedAdd(columns[{j}], float(s % 4));",
    "InterlockedAdd(columns[j / 8], float({v} % 2));",
    "s = s * 3 + table[uint({v}) % n];",
]
ACROSS_A_BLOCK = [
    "u = BlockSum(s);",
    "u = BlockMax(top) + WaveActiveSum(s);",
    "s += WaveReadLaneAt(top, t * 5 + 1) + WaveReadLaneAt(s, 0);",
    "if (t / 32 == 1) u = WaveActiveMin(s);",
    "if (t < 40) u = WaveActiveSum(s);",
    "u += tree(s);",
    "if (t == 0) InterlockedAdd(columns[0], float(s % 8));",
    "if (i % 5 == 0) return;",
    "if (t >= 64) { totals[i, t] = s; } u = BlockSum(t % 3);",
]
BLOCK_PRELUDE = """
groupshared int partial[256];
int tree(int value)
{
    uint t = cudaThreadIdx().x;
    GroupMemoryBarrierWithGroupSync();
    partial[t] = value;
    for (uint reach = 64; reach > 0; reach /= 2)
    {
        GroupMemoryBarrierWithGroupSync();
        if (t < reach) partial[t] += partial[t + reach];
    }
    GroupMemoryBarrierWithGroupSync();
    return partial[0];
}
"""


def random_block_kernel(seed):
    pick = random.Random(seed)
    counter, step = pick.choice(["int", "uint"]), pick.choice(["128", "cudaBlockDim().x"])

    def loop():
        values = ["x[i, j]", "(x[i, j] * u + int(j))", "(x[i, j] - table[j])", "(x[i, j % 8] + x[i, j])"]
        body = [pick.choice(IN_A_BLOCK).format(j="j", v=pick.choice(values)) for _ in range(pick.randint(1, 3))]
        return f"for ({counter} j = t; j < n; j += {step}) {{ {' '.join(body)} }}"

    return f"""[AutoPyBindCUDA] [CUDAKernel]
void b{seed}(TensorView<int> x, TensorView<int> table, TensorView<int> y, TensorView<int> totals,
    TensorView<float> columns)
{{
    uint i = cudaBlockIdx().x, t = cudaThreadIdx().x;
    int n = x.size(1), u = i, s = 5, top = 3;
    {" ".join(f"{loop()} {pick.choice(ACROSS_A_BLOCK)}" for _ in range(pick.randint(1, 3)))}
    totals[i, t] += s + u * 7 + top;
}}
"""
