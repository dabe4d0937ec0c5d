struct Layer
{
    TensorView<float> weights;
};

static const int kPrimes[4] = { 2, 3, 5, 7 };
groupshared float tile[4][16];
groupshared int count;

float fetch(TensorView<float> source, int row, int column)
{
    return source[row, column];  // fetch
}

// Only thread (2, 1) of block 1 uses the indices that it is given.
[AutoPyBindCUDA][CUDAKernel]
void access(int what, int i, int j, TensorView<float> x, Layer layer, DiffTensorView d, TensorView<float> y)
{
    if (cudaBlockIdx().x != 1 || cudaThreadIdx().x != 2 || cudaThreadIdx().y != 1) return;
    float history[3] = { 1, 2, 3 };
    float3 colour = float3(x[0, 0], 5, 6);
    float old;
    switch (what)
    {
    case 0: y[0] = fetch(x, i, j); break;
    case 1: y[i] = 9; break;  // store
    case 2: y.InterlockedAdd(i, 9.0, old); break;  // atomic
    case 3: y[0] = layer.weights[i]; break;  // field
    case 4: y[0] = d[i]; break;  // differentiable
    case 5: history[i] = 4; y[0] = history[2]; break;  // local
    case 6: y[0] = colour[i]; break;  // vector
    case 7: y[0] = kPrimes[i]; break;  // constant
    case 8: tile[i][j] = 8; y[0] = tile[i][j]; break;  // groupshared
    }
}

void put(inout float place, float value)
{
    place = value;  // put
}

[AutoPyBindCUDA][CUDAKernel]
void share(int what, int distance, TensorView<float> y)
{
    uint t = cudaThreadIdx().x, other = (t ^ distance) % 64;
    if (t == 0) count = 0;
    tile[t / 16][t % 16] = t;  // fill
    if (what == 1) GroupMemoryBarrierWithWaveSync();
    if (what >= 2) GroupMemoryBarrierWithGroupSync();
    y[t] = tile[other / 16][other % 16];  // swap
    if (what == 3) put(tile[t / 16][t % 16], 0);
    if (what >= 4) InterlockedAdd(count, 1);  // count
    if (what == 5) y[t] = count;  // peek
}
