/// One decoding step of a selective state-space layer. `state` is [batch, channel, width], with a warp for each row.
[CUDAKernel]
void state_update(
    TensorView<float> state, TensorView<BFloat16> x, TensorView<BFloat16> dt, TensorView<float> a,
    TensorView<BFloat16> b, TensorView<BFloat16> c, TensorView<float> skip, TensorView<BFloat16> gate,
    TensorView<BFloat16> result)
{
    uint lane = cudaThreadIdx().x, batch = cudaBlockIdx().y;
    uint channel = cudaBlockIdx().x * cudaBlockDim().y + cudaThreadIdx().y;
    if (channel >= state.size(1)) return;
    float input = float(x[batch, channel]), raw = float(dt[batch, channel]);
    float delta = raw > 20 ? raw : log1p(exp(raw));
    float sum = 0;
    for (uint j = lane; j < state.size(2); j += 32)
    {
        float h = state[batch, channel, j] * exp(delta * a[channel, j]) + delta * float(b[batch, j]) * input;
        state[batch, channel, j] = h;
        sum += h * float(c[batch, j]);
    }
    sum = WaveActiveSum(sum);
    if (lane == 0)
    {
        float z = float(gate[batch, channel]);
        result[batch, channel] = BFloat16((sum + skip[channel] * input) * z / (1 + exp(-z)));
    }
}
