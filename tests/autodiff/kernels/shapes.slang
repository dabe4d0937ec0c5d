struct Disc : IDifferentiable { float radius; float2 centre; int id; }
enum Side { Inside, Outside }

[CudaDeviceExport] [Differentiable] float gap(Disc disc, float2 point) { return length(point - disc.centre) - disc.radius; }
[CudaDeviceExport] [Differentiable] float gap(float a, no_diff float b) { return a * b; }
[CudaDeviceExport] Side side(Disc discs[2], int which) { return gap(discs[which], 0) < 0 ? Side.Inside : Side.Outside; }

[CudaDeviceExport] [Differentiable] void turn(inout float2 v, float2x2 by, int times, out float product)
{
    for (int i = 0; i < times; i++) v = mul(by, v);
    product = v.x * v.y;
}

[CudaDeviceExport] [Differentiable] float squared(DiffTensorView view, int row) { return view[row, 1] * view[row, 1]; }
[CudaDeviceExport] half halved(half v) { return v / 2; }
[CudaDeviceExport] [Differentiable] float repeated(half v, int times)
{
    float total = 0;
    for (int i = 0; i < times; i++) total += v;
    return total;
}
[CudaDeviceExport] float warp_sum(float v) { return WaveActiveSum(v); }

struct Link { Link* next; float value; }
[CudaDeviceExport] float second(Link* list) { return list->next->value; }

groupshared float mailbox[32];
[CudaDeviceExport] [BackwardDerivative(swapped_backward)] float swapped(float v)
{
    GroupMemoryBarrierWithGroupSync();
    mailbox[cudaThreadIdx().x] = v;
    GroupMemoryBarrierWithGroupSync();
    return mailbox[cudaThreadIdx().x ^ 1];
}
void swapped_backward(inout DifferentialPair<float> v, float d) { v = diffPair(v.p, swapped(d)); }

[CudaDeviceExport] float max(float v) { __intrinsic_asm "max($0, 0.0f)"; }
