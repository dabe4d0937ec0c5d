// Cross-entropy of each row of logits, with int64 labels and ignore_index; one block a row.
groupshared float partial[32];

// The sum over the block, in every thread.
[Differentiable]
float blockSum(float v)
{
    uint t = cudaThreadIdx().x;
    v = WaveActiveSum(v);
    GroupMemoryBarrierWithGroupSync();
    if (t % 32 == 0)
        partial[t / 32] = v;
    GroupMemoryBarrierWithGroupSync();
    return WaveActiveSum(t % 32 < cudaBlockDim().x / 32 ? partial[t % 32] : 0.0);
}

float blockMax(float v)
{
    uint t = cudaThreadIdx().x;
    v = WaveActiveMax(v);
    GroupMemoryBarrierWithGroupSync();
    if (t % 32 == 0)
        partial[t / 32] = v;
    GroupMemoryBarrierWithGroupSync();
    return WaveActiveMax(t % 32 < cudaBlockDim().x / 32 ? partial[t % 32] : -3.0e38);
}

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void crossentropy(DiffTensorView logits, TensorView<int64_t> labels, int ignore, DiffTensorView result)
{
    uint row = cudaBlockIdx().x;
    uint t = cudaThreadIdx().x;
    uint threads = cudaBlockDim().x;
    uint classes = logits.size(1);
    int label = int(labels[row]);
    if (label == ignore)
    {
        if (t == 0)
            result[row] = 0.0;
        return;
    }
    float top = -3.0e38;
    [MaxIters(128)]
    for (uint j = t; j < classes; j += threads)
        top = max(top, detach(logits[row, j]));
    top = no_diff blockMax(top);
    float sum = 0.0;
    [MaxIters(128)]
    for (uint j = t; j < classes; j += threads)
        sum += exp(logits[row, j] - top);
    float lse = top + log(blockSum(sum));
    if (t == 0)
        result[row] = lse - logits[row, uint(label)];
}
