// Scatter-mean of point features into voxels. `result` accumulates, so it starts at zero.
[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void scatter(DiffTensorView features, TensorView<int64_t> index, TensorView<float> counts, DiffTensorView result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint width = features.size(1);
    uint point = i / width;
    uint c = i % width;
    if (point >= features.size(0))
        return;
    uint voxel = uint(index[point]);
    float old;
    result.InterlockedAdd(uint2(voxel, c), features[point, c] / counts[voxel], old);
}
