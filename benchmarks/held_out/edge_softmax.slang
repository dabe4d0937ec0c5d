/// Takes a softmax over the edges that enter each node of a graph, for each head.
[CUDAKernel]
[Differentiable]
void edge_softmax(DiffTensorView scores, TensorView<int64_t> offsets, DiffTensorView result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint node = i / scores.size(1), head = i % scores.size(1);
    if (node + 1 >= offsets.size(0))
        return;
    uint begin = uint(offsets[node]), end = uint(offsets[node + 1]);

    float top = -1e30;
    for (uint e = begin; e < end; e++)
        top = max(top, detach(scores[e, head]));
    float total = 0.0;
    for (uint e = begin; e < end; e++)
        total += exp(scores[e, head] - top);
    for (uint e = begin; e < end; e++)
        result[e, head] = exp(scores[e, head] - top) / total;
}
