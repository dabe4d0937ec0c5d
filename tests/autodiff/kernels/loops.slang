#include "case.slang"

[Differentiable] void mix(inout double v[3], int round, int width)
{
    double next[3];
    [MaxIters(3)] for (int m = 0; m < width; m++)
    {
        double sum = 0.1;
        [MaxIters(3)] for (int n = 0; n < width; n++) sum += sin(double(1 + m + 2 * n + round)) * v[n];
        next[m] = tanh(sum);
    }
    v = next;
}

CASE(perceptron)
{
    double v[3] = { x[0], x[1], x[2] };
    [MaxIters(3)] for (int round = 0; round < N / 2; round++) mix(v, round, N / 2);
    y[0] = v[0]; y[1] = v[1]; y[2] = v[2];
}

CASE(unrolled_perceptron)
{
    double v[3] = { x[0], x[1], x[2] };
    [ForceUnroll] for (int round = 0; round < 3; round++) mix(v, round, 3);
    y[0] = v[0]; y[1] = v[1]; y[2] = v[2];
}

CASE(product_with_a_zero)
{
    double product = 1, total = 5;
    [MaxIters(8)] for (int i = 0; i < N; i++) { product *= i == 1 ? x[i] - 1.4L : x[i]; total += x[i]; }
    y[0] = product;
    y[1] = 10 / total + 0.1 * total * total;
}

CASE(running_max)
{
    double best = -100;
    [MaxIters(8)] for (uint i = 0; i < x.size(0); i++)
    {
        if (i == 1) continue;
        if (i == 5) break;
        best = max(best, x[i] * x[i] * (1 + 0.1 * i));
    }
    y[0] = best;
}

CASE(squared_sums_of_none_one_and_three)
{
    int counts[3] = { N - 6, N - 5, N - 3 };
    for (int k = 0; k < 3; k++)
    {
        double sum = 0;
        for (int i = 0; i < counts[k]; i++) sum += x[i];
        y[k] = sum * sum;
    }
}

CASE(past_max_iters)
{
    double a = x[0];
    [MaxIters(2)] for (int i = 0; i < 50 * N; i++) a += 0.004 * sin(a * x[i % N]);
    y[0] = a;
}

CASE(a_hundred_thousand_steps)
{
    double angle = x[0], speed = x[1], pull = x[3];
    for (int step = 0; step < 100000; step++) { speed -= 3e-5 * pull * sin(angle); angle += 3e-5 * speed; }
    y[0] = angle; y[1] = speed;
}

CASE(long_with_a_large_state)
{
    double rod[400], rate = x[3];
    for (int i = 0; i < 400; i++) rod[i] = x[i % N];
    int step = 0;
    while (step++ < 500 * N) rod[step % 400] += 0.2 * rate * sin(rod[(step + 399) % 400] - rod[step % 400]);
    y[0] = rod[7]; y[1] = rod[399];
}

[Differentiable] double search(double a, double b, int n)
{
    for (int i = 0; i < 40 * n; i++)
    {
        int j = 0;
        do
        {
            if ((i + j) % 3 == 0) continue;
            a += 0.01 * b * cos(a * 0.3);
            if (a > 2) return a * b;
        } while (++j < i % 4);
    }
    return 0;
}
CASE(return_from_nested_loops) { y[0] = search(x[0], x[1], N); }

CASE(until_converged)
{
    double root = 1;
    while (true)
    {
        double next = (root + x[1] / root) / 2;
        if (abs(next - root) < 1e-14L) break;
        root = next;
    }
    y[0] = root;
}

CASE(odd_counters)
{
    double a = x[0];
    for (int i = N - 1; i >= 0; i -= 2) a = sin(a) * x[i];
    for (int8_t i = -3; i <= 2; i++) a += cos(a * i);
    for (uint64_t i = 1; i < 100; i *= 3) a = a * 0.5 + x[i % N] * a * 0.1;
    for (double t = 0; t < x[1]; t += x[3] * 0.9) a += t * t;
    y[0] = a;
}

[Differentiable] double repeated(double a, bool once)
{
    int turn = 0;
    while (true)
    {
        a = sin(a) * a;
        if (once) break;
        if (++turn == 3) break;
    }
    return a;
}
CASE(exit_known_after_inlining) { y[0] = repeated(x[0], true); y[1] = repeated(x[1], false); }

CASE(array_changed_after_its_loop)
{
    double w[2] = { x[0], x[1] }, a = x[2];
    for (int i = 0; i < N; i++) a = sin(a * w[i % 2]);
    w[N % 2] = a;
    for (int i = 0; i < N; i++) a = cos(a * w[i % 2]);
    w[1 - N % 2] = 5;
    y[0] = a * w[0];
}

CASE(element_addressed_before_its_loop)
{
    double w[2] = { x[0], x[1] };
    w[N % 2] *= x[3];
    for (int i = 0; i < N; i++) w[N % 2] = sin(w[N % 2]) * x[5];
    y[0] = w[0];
}

// x[2] and x[4] are negative.
CASE(discarded_nans)
{
    double sum = 0, last = 1, total = 0;
    for (int i = 0; i < N; i++) sum += sqrt(x[i]) * x[i];
    y[0] = x[0] > 5 ? sum : x[1];
    for (int i = 0; i < N; i++) { total += isnan(last) ? 1 : last; last = sqrt(x[i]) * x[i]; }
    y[1] = total;
    y[2] = max(sqrt(x[2]), x[0]) + saturate(exp(1000 * x[1]));
}

// Loops that are not reversed, and some like them that must be.

void stir(inout uint seed) { seed = seed * 1664525u + 1013904223u; }
CASE(sums_with_other_state)
{
    uint seed = N;
    double2 sums = x[0];
    for (int i = 9 * N; i >= 0; i -= N / 3)
    {
        stir(seed);
        if (seed % 5 == 0 || sums.x > 6) continue;
        sums.x += x[(seed >> 8) % 6] * x[1];
        for (int j = 0; j < i % 3; j++) sums.y -= sin(x[j] * i);
    }
    y[0] = sums.x * sums.y;
}

CASE(not_quite_sums)
{
    double doubled = x[0], reset = x[0], negated = x[0], prefix = x[0], read = x[0], other = 0;
    for (int i = 0; i < N; i += N / 6) doubled = doubled + (doubled + x[i]);
    for (int i = 0; i < N; i += N / 6) reset = (i == 2 ? 0 : reset) + x[i];
    for (int i = 0; i < N; i += N / 6) negated = x[i] - negated;
    for (int i = 0; i < N; i += N / 6) { other += read; read += x[i]; }
    for (int i = 0; i < 3; i += N / 6) { prefix += x[i]; y[i] = prefix; }
    y[3] = doubled + reset * negated + other;
}

CASE(stores_that_meet)
{
    for (int i = 0; i < N; i += N / 6) y[i / 3] = x[i] * x[i];
    for (int i = 2; i < 3 + N / 6; i += N / 6) { s[i] = x[i]; s[i + 1] = x[0] * i; }
    y[2] = s[3]; y[3] = s[4];
}

CASE(counters_that_wrap_or_fall)
{
    int turn = 0;
    double a = x[0];
    for (uint8_t i = 200; i < uint8_t(244 + N); i += 100) a = sin(a + i * x[turn++ % N]);
    for (uint i = 3; i != 0; i--) a *= x[i];
    s[5] = a;
    for (int i = N - 2; i >= 0; i--) s[i] = sin(s[i + 1]) + x[i];
    y[0] = s[0];
}

[Differentiable] [PreferRecompute] double counted(int* calls, double* a) { *calls += 1; *a *= *a; return *a * *calls; }
CASE(a_callee_that_takes_pointers)
{
    int calls = 0;
    double a = x[0];
    y[0] = counted(&calls, &a);
    y[1] = counted(&calls, &a) + a;
}

// Tensors that are read back.

CASE(sum_in_the_output)
{
    y[0] = 0.0;
    [ForceUnroll] for (int i = 0; i < 3; i++) y[0] = y[0] + x[i] * x[i];
}

CASE(product_in_the_output)
{
    y[1] = x[0];
    for (int i = 1; i < N; i++) y[1] *= x[i];
    y[2] = y[1] * y[1];
}

CASE(scattered_sums)
{
    for (int i = 0; i < N; i++) y[(i * i) % 4] += x[i] * x[(i + 1) % N];
}

CASE(recurrence)
{
    s[0] = x[0];
    for (int i = 1; i < N; i++) s[i] = sin(s[i - 1]) * x[i];
    y[0] = s[N - 1] * s[2];
}

[Differentiable] [PreferRecompute] void put(View to, int i, double value) { to[i] = value; }
[Differentiable] [PreferRecompute] double squareOf(View from, int i) { return from[i] * from[i]; }
CASE(read_back_in_callees)
{
    put(s, 0, x[0] * x[1]);
    put(s, 0, squareOf(s, 0));
    y[0] = squareOf(s, 0);
}

[Differentiable] [PreferRecompute] void putSquare(View to, int i, no_diff double by, View from) { to[i] = by * from[i] * from[i]; }
CASE(callees_whose_derivatives_give_nothing_back)
{
    double sum = 0, by = 1;
    for (int i = 0; i < N; i++) sum += squareOf(x, i);
    for (int i = 0; i < N / 2; i++) { by *= 1.5; putSquare(y, i, by, x); }
    y[3] = sin(sum);
}

void clear(View view, int i) { view[i] = 0; }
CASE(overwritten_by_a_plain_function)
{
    y[0] = x[0]; y[1] = x[1];
    clear(y, N - 6);
}

// Four threads.

groupshared double tile[4];
groupshared int order[4];

CASE(threads_through_a_tensor)
{
    uint t = cudaThreadIdx().x;
    s[t] = x[t] * x[t + 1];
    if (N > 1) GroupMemoryBarrierWithGroupSync();
    y[t] = s[(t + 1) % 4] * s[(t + 2) % 4];
}

CASE(threads_with_tiles)
{
    uint t = cudaThreadIdx().x;
    double a = x[t];
    for (int base = 0; base < 2 * N + 2; base += 4)
    {
        if (base + t < 2 * N + 2) tile[t] = 0.1 * (base + t);
        GroupMemoryBarrierWithGroupSync();
        for (int j = 0; j < min(4, 2 * N + 2 - base); j++) a = sin(a + tile[j]) * x[5] + a * 0.5;
        GroupMemoryBarrierWithGroupSync();
    }
    y[t] = a;
}

CASE(threads_that_stride_and_sum_tiles)
{
    uint t = cudaThreadIdx().x;
    double sum = 0;
    for (int base = 0; base < 2 * N; base += cudaBlockDim().x)
    {
        tile[t] = 0.1 * (base + t);
        GroupMemoryBarrierWithGroupSync();
        for (int j = 0; j < N - 2; j++) sum += sin(x[t] * tile[j]) * x[(base + j) % N];
        GroupMemoryBarrierWithGroupSync();
    }
    for (uint i = t; i < y.size(0); i += cudaBlockDim().x) y[i] = sum * x[i + 1];
}

CASE(threads_with_a_reduction_that_has_no_derivative)
{
    uint t = cudaThreadIdx().x;
    order[t] = int(x[t] * 4);
    GroupMemoryBarrierWithGroupSync();
    for (int width = N / 3; width > 0; width /= 2)
    {
        if (t < width) order[t] = max(order[t], order[t + width]);
        GroupMemoryBarrierWithGroupSync();
    }
    double a = x[t];
    for (int i = 0; i < N; i++) a = sin(a * order[0] * 0.3);
    y[t] = a * WaveActiveSum(int(t));
}

// The backward pass is written by hand, and has shared memory, barriers and `bwd_diff` over a struct.
struct Blob : IDifferentiable { double place; double weight; }
groupshared Blob blobs[2];
[Differentiable] Blob fetch(View from, int i) { return { from[2 * i], from[2 * i + 1] }; }
[Differentiable] double shade(Blob blob, double pixel) { return blob.weight * exp(-pow(blob.place - pixel, 2)); }

void refill(View from, int base)
{
    GroupMemoryBarrierWithGroupSync();
    if (cudaThreadIdx().x < min(2, 3 - base)) blobs[cudaThreadIdx().x] = fetch(from, base + cudaThreadIdx().x);
    GroupMemoryBarrierWithGroupSync();
}

[BackwardDerivative(blendBackward)] [ForwardDerivative(blendForward)] double blend(View from, double pixel)
{
    double sum = 0;
    for (int base = 0; base < 3; base += 2)
    {
        refill(from, base);
        for (int j = 0; j < min(2, 3 - base); j++) sum += shade(blobs[j], pixel);
    }
    return sum;
}

void blendBackward(View from, inout Pair pixel, double d)
{
    double total = 0;
    for (int base = 0; base < 3; base += 2)
    {
        refill(from, base);
        for (int j = 0; j < min(2, 3 - base); j++)
        {
            var blob = diffPair(blobs[j]);
            bwd_diff(shade)(blob, pixel, d);
            bwd_diff(fetch)(from, base + j, blob.d);
            total += pixel.d;
        }
    }
    pixel = diffPair(pixel.p, total);
}

Pair blendForward(View from, Pair pixel)
{
    double d = 0;
    for (int i = 0; i < 3; i++) d += fwd_diff(shade)(fwd_diff(fetch)(from, i), pixel).d;
    return diffPair(blend(from, pixel.p), d);
}

CASE(threads_with_a_written_backward)
{
    uint t = cudaThreadIdx().x;
    y[t] = sin(blend(x, blend(x, 0.3 * t * x[0])));
}

[Differentiable] double peaks(double a, double b, int n)
{
    double top = 0, chosen = 0;
    for (int i = 0; i < n; i++) top = max(top, a * i);
    for (int i = 0; i < n; i++) if (sin(b * i) > chosen) chosen = sin(b * i);
    return top * top * chosen * chosen;
}

CASE(the_derivative_of_a_gradient_through_running_extremes)
{
    var a = diffPair(x[0]);
    var b = diffPair(x[1]);
    bwd_diff(peaks)(a, b, N, 0.1);
    y[0] = a.d;
    y[1] = b.d;
}

// Tested only at a tie, so it is no CASE.
[AutoPyBindCUDA] [CUDAKernel] [Differentiable] void peak_from_the_end(View x, View y, View s)
{
    double top = 0;
    for (uint i = 200; i > 0; i--) top = max(top, x[i - 1]);
    y[0] = top;
}
