// A tiled float32 matmul: 64 x 64 of the result a block, 4 x 4 a thread.
static const uint kTile = 64;
static const uint kDepth = 16;
groupshared float tileA[kDepth][kTile + 4];
groupshared float tileB[kDepth][kTile + 4];

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void matmul(DiffTensorView a, DiffTensorView b, DiffTensorView result)
{
    uint tx = cudaThreadIdx().x;
    uint ty = cudaThreadIdx().y;
    uint thread = ty * 16 + tx;
    uint row0 = cudaBlockIdx().y * kTile;
    uint col0 = cudaBlockIdx().x * kTile;
    uint M = a.size(0);
    uint K = a.size(1);
    uint N = b.size(1);
    float sum[4][4] = {};
    for (uint k0 = 0; k0 < K; k0 += kDepth)
    {
        [ForceUnroll]
        for (uint n = 0; n < 4; n++)
        {
            uint e = thread + 256 * n;
            uint r = e / kDepth;
            uint k = e % kDepth;
            float value = 0.0;
            if (row0 + r < M && k0 + k < K)
                value = a[row0 + r, k0 + k];
            tileA[k][r] = value;
            uint c = e % kTile;
            k = e / kTile;
            value = 0.0;
            if (k0 + k < K && col0 + c < N)
                value = b[k0 + k, col0 + c];
            tileB[k][c] = value;
        }
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll]
        for (uint k = 0; k < kDepth; k++)
        {
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
            {
                [ForceUnroll]
                for (uint j = 0; j < 4; j++)
                    sum[i][j] += tileA[k][ty * 4 + i] * tileB[k][tx * 4 + j];
            }
        }
        GroupMemoryBarrierWithGroupSync();
    }
    [ForceUnroll]
    for (uint i = 0; i < 4; i++)
    {
        [ForceUnroll]
        for (uint j = 0; j < 4; j++)
        {
            uint r = row0 + ty * 4 + i;
            uint c = col0 + tx * 4 + j;
            if (r < M && c < N)
                result[r, c] = sum[i][j];
        }
    }
}
