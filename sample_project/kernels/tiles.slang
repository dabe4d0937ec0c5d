// Finds the tiles of TILE x TILE pixels that each splat touches. Nothing here needs a gradient.
import launch;
import splat;

// The tiles from `first` up to, but not including, `end`.
struct TileBox
{
    uint2 first;
    uint2 end;

    __init(Splat splat, uint2 tiles)
    {
        first = uint2(clamp(floor((splat.centre - splat.halfSize()) / TILE), 0.0, float2(tiles)));
        end = uint2(clamp(ceil((splat.centre + splat.halfSize()) / TILE), float2(first), float2(tiles)));
    }
}

[CUDAKernel]
void countKernel(DiffTensorView splats, uint2 tiles, TensorView<int64_t> counts)
{
    uint i = threadPosition().x;
    if (i >= splats.size(0))
        return;
    let box = TileBox(loadSplat(splats, i), tiles);
    counts[i] = (box.end.x - box.first.x) * (box.end.y - box.first.y);
}

/// How many tiles each splat touches. This is host code, which allocates and launches.
[TorchEntryPoint]
TorchTensor<int64_t> countTiles(DiffTensorView splats, uint2 tiles)
{
    var counts = TorchTensor<int64_t>.alloc(splats.size(0));
    __dispatch_kernel(countKernel, uint3((splats.size(0) + 255) / 256, 1, 1), uint3(256, 1, 1))(splats, tiles, counts);
    return counts;
}

/// Writes the numbers of splat `i`'s tiles to `touched`, from `offsets[i]` on. This is a raw kernel, which Python launches.
[AutoPyBindCUDA]
[CUDAKernel]
void listTiles(DiffTensorView splats, uint2 tiles, TensorView<int64_t> offsets, TensorView<int> touched)
{
    uint i = threadPosition().x;
    if (i >= splats.size(0))
        return;
    let box = TileBox(loadSplat(splats, i), tiles);
    int64_t next = offsets[i];
    for (uint y = box.first.y; y < box.end.y; y++)
    {
        for (uint x = box.first.x; x < box.end.x; x++)
            touched[next++] = y * tiles.x + x;
    }
}
