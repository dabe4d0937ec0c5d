groupshared float cells[256];
groupshared int counter;

uint rank()
{
    uint3 t = cudaThreadIdx(), size = cudaBlockDim();
    return t.x + size.x * (t.y + size.y * t.z);
}

uint threads() { return cudaBlockDim().x * cudaBlockDim().y * cudaBlockDim().z; }

float blockSum(float value)
{
    uint t = rank();
    cells[t] = value;
    GroupMemoryBarrierWithGroupSync();
    for (uint step = 128; step > 0; step >>= 1)
    {
        if (t < step && t + step < threads()) cells[t] += cells[t + step];
        GroupMemoryBarrierWithGroupSync();
    }
    float total = cells[0];
    GroupMemoryBarrierWithGroupSync();
    return total;
}

[AutoPyBindCUDA][CUDAKernel]
void skipBarriers(TensorView<int> y)
{
    for (uint round = 0; round < y.size(1); round++)
    {
        y[rank(), round] = WaveActiveSum(1);
        if ((rank() + round) % 4 == 0) continue;
        GroupMemoryBarrierWithGroupSync();
        y[rank(), round] += WaveActiveSum(100);
    }
}

[AutoPyBindCUDA][CUDAKernel]
void centre(TensorView<float> x, TensorView<float> y)
{
    uint3 block = cudaBlockIdx();
    uint row = block.x + cudaGridDim().x * (block.y + cudaGridDim().y * block.z);
    float value = x[row, rank()];
    y[row, rank()] = value * blockSum(1) - blockSum(value);
}

[AutoPyBindCUDA][CUDAKernel]
void reverse(TensorView<float> y)
{
    uint t = rank();
    if (t >= y.size(0)) return;
    cells[t] = y[t];
    GroupMemoryBarrier();
    DeviceMemoryBarrier();
    GroupMemoryBarrierWithGroupSync();
    y[t] = cells[y.size(0) - 1 - t];
}

// Thread t stays for t % 5 rounds, and counts the threads of each.
[AutoPyBindCUDA][CUDAKernel]
void dropOut(TensorView<int> y)
{
    uint t = rank();
    int seen[4] = {};
    for (uint round = 0; ; round++)
    {
        if (round == t % 5)
        {
            for (int i = 0; i < 4; i++) y[t, i] = seen[i];
            return;
        }
        if (t == 4) counter = 0;
        GroupMemoryBarrierWithGroupSync();
        int here = WaveActiveCountBits(true);
        if (WaveIsFirstLane()) InterlockedAdd(counter, here);
        GroupMemoryBarrierWithGroupSync();
        seen[round] = counter;
        GroupMemoryBarrierWithGroupSync();
    }
}

[AutoPyBindCUDA][CUDAKernel]
void divergentBarriers(TensorView<int> y)
{
    uint t = rank();
    for (uint i = 0; i < t % 4; i++)
    {
        if (i == 1) continue;
        if (t % 3 == 0) GroupMemoryBarrierWithGroupSync();
        y[t] += 1;
    }
    if (t < 5) GroupMemoryBarrierWithGroupSync();
    y[t] += 10;
}

void addNeighbour(Ptr<float> total)
{
    cells[rank()] = *total;
    GroupMemoryBarrierWithGroupSync();
    *total += cells[(rank() + 1) % threads()];
    GroupMemoryBarrierWithGroupSync();
}

[AutoPyBindCUDA][CUDAKernel]
void pointerAcrossBarriers(TensorView<float> y)
{
    float own[2] = { y[rank()], y[rank()] };
    Ptr<float> chosen = rank() % 2 == 0 ? &own[0] : &own[1];
    addNeighbour(chosen);
    y[rank()] = own[0] + own[1];
}

void sums<T : __BuiltinArithmeticType>(TensorView<T> x, TensorView<bool> present, TensorView<T> y)
{
    uint t = rank();
    if (!present[t]) return;
    y[0, t] = WaveActiveSum(x[t] * x[t]);
    y[1, t] = WavePrefixSum(x[t]);
    y[2, t] = WaveActiveMin(x[t]);
    y[3, t] = WaveActiveProduct(x[t]);
    y[4, t] = WaveReadLaneFirst(x[t]);
}

[AutoPyBindCUDA][CUDAKernel]
void sums_float32(TensorView<float> x, TensorView<bool> present, TensorView<float> y) { sums(x, present, y); }
[AutoPyBindCUDA][CUDAKernel]
void sums_float64(TensorView<double> x, TensorView<bool> present, TensorView<double> y) { sums(x, present, y); }
[AutoPyBindCUDA][CUDAKernel]
void sums_float16(TensorView<half> x, TensorView<bool> present, TensorView<half> y) { sums(x, present, y); }
[AutoPyBindCUDA][CUDAKernel]
void sums_int8(TensorView<int8_t> x, TensorView<bool> present, TensorView<int8_t> y) { sums(x, present, y); }
[AutoPyBindCUDA][CUDAKernel]
void sums_int32(TensorView<int> x, TensorView<bool> present, TensorView<int> y) { sums(x, present, y); }
[AutoPyBindCUDA][CUDAKernel]
void sums_int64(TensorView<int64_t> x, TensorView<bool> present, TensorView<int64_t> y) { sums(x, present, y); }

[AutoPyBindCUDA][CUDAKernel]
void masks(TensorView<int> y)
{
    int t = rank();
    WaveMask alike = WaveMaskMatch(WaveGetActiveMask(), t % 3);
    y[0, t] = WaveMaskSum(alike, t);
    y[1, t] = WaveMaskPrefixCountBits(alike, true);
    y[2, t] = WaveMaskSum(0xffffffff, 1);
    cells[t] = t;
    GroupMemoryBarrierWithWaveSync();
    y[3, t] = int(cells[t ^ 1]);
    int lanes = 0;
    for (int i = 0; i < 4; i++)
    {
        if (t % 4 == i) break;
        if (t % 8 < 4) continue;
        lanes = lanes * 100 + WaveActiveSum(1);
    }
    y[4, t] = lanes;
    y[5, t] = WaveActiveSum(1);
}
