// Each case runs as one block of 40 threads, so its second warp is ragged.
#include "case.slang"

#define T cudaThreadIdx().x
#define SYNC GroupMemoryBarrierWithGroupSync()

groupshared double cells[64];

[Differentiable] double own(View x) { return sin(x[T % 6] * (1 + 0.1 * T) + x[(T + 2) % 6]); }
[Differentiable] void give(View y, double v) { y.InterlockedAdd(T % 4, 0.1 * sin(v + T)); }

CASE(waves)
{
    double v = own(x);
    give(y, WaveActiveSum(v) * WaveActiveMax(v) + WavePrefixSum(v) * WaveReadLaneAt(v, T * T) + WaveReadLaneFirst(v));
}

CASE(products_with_a_zero)
{
    double v = T == 3 ? x[0] - 0.6L : 1 + 0.1 * own(x);
    give(y, WaveActiveProduct(v) + WavePrefixProduct(v));
}

CASE(a_wave_in_a_loop_that_lanes_leave)
{
    double v = own(x);
    for (uint i = 0; i < T % 5; i++) v = sin(v + 0.1 * WaveActiveSum(v));
    give(y, v);
}

CASE(blocks_with_threads_missing)
{
    double v = own(x);
    if (T % 7 == 0) return;
    for (uint i = 0; i < T % 3; i++) v = sin(v + 0.1 * BlockSum(v) + 0.1 * BlockPrefixSum(v));
    if (T > 33) v *= BlockMin(v);
    give(y, v);
}

[Differentiable] void halve(inout double tree[64])
{
    for (uint width = 32; width > 0; width /= 2)
    {
        SYNC;
        if (T < width && T + width < 40) tree[T] *= tree[T + width];
    }
    SYNC;
}

CASE(a_tree_of_products_in_a_callee)
{
    cells[T] = 1 + 0.2 * own(x);
    halve(cells);
    give(y, cells[0]);
}

CASE(state_that_outlasts_its_checkpoints)
{
    cells[T] = own(x);
    for (int step = 0; step < 5 * N; step++)
    {
        SYNC;
        double next = 0.9 * cells[T] + 0.1 * sin(cells[(T + 1) % 40] * x[step % 6]);
        SYNC;
        cells[T] = next;
    }
    give(y, cells[T]);
}

CASE(a_ragged_tile_whose_old_values_are_read)
{
    double v = 0;
    for (int base = 0; base < 17 * N; base += 40)
    {
        if (base + T < 17 * N) cells[T] = sin(own(x) + base);
        SYNC;
        for (int j = 0; j < 6 * N; j++) v = sin(v + 0.1 * cells[j]);
        SYNC;
    }
    cells[T] = 0;
    give(y, v);
}

CASE(updates_in_place_under_a_guard)
{
    for (uint j = T; j < 10 * N; j += 40) cells[j] = own(x) + 0.01 * j;
    SYNC;
    if (T >= 7) return;
    for (uint j = T; j < 10 * N; j += 7) cells[j] = sin(cells[j] * x[1]);
    for (uint j = T; j < 10 * N; j += 7) cells[j] *= cells[j];
    SYNC;
    give(y, cells[8 * T]);
}

CASE(a_histogram)
{
    if (T < 3) cells[T] = x[T];
    SYNC;
    InterlockedAdd(cells[T % 3], 0.1 * own(x));
    SYNC;
    give(y, cells[T % 2] * cells[2]);
}

void wipe() { cells[T] = 0.5; }

CASE(a_plain_callee_that_overwrites)
{
    cells[T] = own(x);
    double v = cells[T];
    wipe();
    give(y, v * cells[T]);
}

groupshared double rates[40];
void raise(inout double rate) { rate += 0.1; }

CASE(a_variable_that_a_plain_callee_changes)
{
    rates[T] = 0.3;
    double v = own(x);
    for (int i = 0; i < N; i++) { v = sin(v * rates[T] + x[i]); raise(rates[T]); }
    raise(rates[T]);
    give(y, v);
}

CASE(a_softmax_in_three_passes)
{
    if (T > 0) return;
    double top = -9, sum = 0;
    for (int j = 0; j < N - 2; j++) { y[j] = x[j] * x[j + 1]; top = max(top, y[j]); }
    for (int j = 0; j < N - 2; j++) { y[j] = exp(y[j] - top); sum += y[j]; }
    for (int j = N - 3; j >= 0; j--) y[j] /= sum;
}

CASE(a_softmax_with_two_elements_a_thread)
{
    double sum = 0;
    for (int j = 2 * T; j < N - 2; j += 2 * cudaBlockDim().x)
        for (int k = 0; k < 2; k++) { y[j + k] = exp(x[j + k]); sum += y[j + k]; }
    sum = BlockSum(sum);
    for (int j = 2 * T; j < N - 2; j += 2 * cudaBlockDim().x)
        for (int k = 0; k < 2; k++) y[j + k] /= sum;
}

CASE(a_running_sum_that_is_then_scaled)
{
    if (T > 0) return;
    double sum = 0;
    for (int j = 0; j < N - 2; j++) { sum += x[j] * x[j]; y[j] = sum; }
    for (int j = 0; j < N - 2; j++) y[j] /= sum + x[5];
}

CASE(a_read_back_value_that_an_array_carried)
{
    if (T > 0) return;
    if (N > 2)
    {
        double sums[100] = {};
        for (int j = 0; j < N - 2; j++) { sums[j % 2] += x[j]; y[j] = sums[0] * x[5]; }
        y[3] = sums[1] * x[4];
    }
    for (int j = 0; j < N - 2; j++) y[j] *= y[j];
}

CASE(products_that_take_turns)
{
    if (T > 0) return;
    for (int j = 0; j < N - 4; j++) y[j] = 1;
    for (int i = 0; i < N; i++) y[i % 2] *= x[i];
}

[Differentiable] double neighbour(double v)
{
    cells[T] = v * v;
    SYNC;
    return cells[(T + 1) % 40] * v;
}

[AutoPyBindCUDA] [CUDAKernel] void by_hand(TensorView<double> x, TensorView<double> forward, TensorView<double> backward)
{
    forward[T] = fwd_diff(neighbour)(diffPair(x[T], 1.0L)).d;
    SYNC;
    var v = diffPair(x[T]);
    bwd_diff(neighbour)(v, 1.0L);
    backward[T] = v.d;
}

[AutoPyBindCUDA] [CUDAKernel] [Differentiable] void extremes(View x, View y)
{
    y[T] = BlockMax(log(x[T])) + WaveActiveMax(log(x[T]));
}
