#define KERNEL [AutoPyBindCUDA] [CUDAKernel] void

typealias Floats = TensorView<float>;

uint3 position() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }

KERNEL product(Floats a, Floats b, Floats result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= a.size(0))
        return;
    result[i] = a[i] * b[i];
}

KERNEL fill(Floats result, Floats unused)
{
    uint i = position().x;
    if (result.size(0) > i)
        result[i] = 0.1;
}

KERNEL counted(Floats a, Floats result, float by, int n)
{
    int i = position().x;
    if (i >= 0 && i <= n - 1)
        result[i] = a[i] * by / n;
}

float softplus(float x, out float slope)
{
    slope = 1.0;
    if (x > 1.0)
        return x;
    slope = 1.0 / (1.0 + exp(-x));
    return log(1.0 + exp(x));
}

KERNEL nested(Floats a, Floats b, Floats value, Floats slope)
{
    uint2 at = position().yx;
    if (any(at >= uint2(a.size(0), a.size(1))) || at.x >= value.size(0))
        return;
    float3 direction = normalize(float3(a[at], b[at], 2.0));
    float gradient;
    value[at] = softplus(a[at], gradient) + (b[at] > 0.0 ? sin(direction.x) : smoothstep(-1.0, 0.0, b[at]));
    slope[at] = clamp(gradient * pow(abs(b[at]), 1.5), 0.1, 0.9) + atan2(a[at], b[at]) / a.size(1);
}

struct Hyper { float rate; float2 betas; };
struct Moments { Floats of[2]; };

KERNEL adam(Floats param, Floats grad, Moments moments, Hyper hyper)
{
    uint i = position().x;
    if (i >= param.size(0))
        return;
    moments.of[0][i] = lerp(grad[i], moments.of[0][i], hyper.betas.x);
    moments.of[1][i] = lerp(grad[i] * grad[i], abs(moments.of[1][i]), hyper.betas.y);
    param[i] -= hyper.rate * moments.of[0][i] * rsqrt(moments.of[1][i] + 1e-8);
}

KERNEL swap(Floats a, Floats b)
{
    uint i = position().x;
    if (i >= a.size(0))
        return;
    float kept = a[i];
    a[i] = b[i];
    b[i] = kept;
}

KERNEL masked(TensorView<bool> mask, Floats a, Floats result)
{
    uint i = position().x;
    if (i < a.size(0) && mask[i])
        result[i] = a[i];
}

KERNEL returns(Floats a, Floats result)
{
    uint i = position().x;
    if (i >= a.size(0))
        return;
    if (a[i] < -0.5) { result[i] = -1.0; return; }
    if (a[i] > 0.0)
    {
        if (a[i] > 1.0) { result[i] = 2.0; return; }
        result[i] = 1.0;
    }
    else
        result[i] = 0.0;
    result[i] += a[i];
}

KERNEL mixed(TensorView<half> h, TensorView<uint8_t> bytes, TensorView<int> whole, TensorView<double> wide,
             TensorView<int64_t> big, TensorView<bool> flag)
{
    uint3 id = position();
    if (id.z >= h.size(0) || id.y >= h.size(1) || id.x >= h.size(2))
        return;
    let at = id.zyx;
    wide[at] = double(h[at]) / 3.0L + bytes[at];
    big[at] = (int64_t(whole[at]) << 33) + whole[at] / 7 + whole[at] % 5 + (asuint(float(h[at])) >> 23);
    flag[at] = h[at] > 0.0h != bytes[at] > 50;
    h[at] = h[at] * 0.3h;
}

KERNEL planes(Floats a, Floats result)
{
    uint3 id = position();
    uint n = id.z / a.size(1), h = id.z % a.size(1);
    if (n < a.size(0) && id.y < a.size(2) && id.x < a.size(3))
        result[n, h, id.y, id.x] = max(a[n, h, id.y, id.x], 0.0) + 1.0;
}

KERNEL flattened(Floats a, Floats result)
{
    uint i = position().x;
    if (i >= a.size(0) * a.size(1) * a.size(2) * a.size(3))
        return;
    uint row = i / a.size(3);
    uint4 at = uint4(row / (a.size(1) * a.size(2)), row / a.size(2) % a.size(1), row % a.size(2), i - row * a.size(3));
    result[at] = -a[at];
}

[Differentiable] float cube(float x) { return x * x * x; }

[Differentiable] KERNEL primal(DiffTensorView a, DiffTensorView result)
{
    uint i = position().x;
    if (i < a.size(0))
        result[i] = cube(a[i]) + no_diff fwd_diff(cube)(diffPair(a[i], 1.0)).d;
}

KERNEL colours(TensorView<float3> rgb, TensorView<float2> result)
{
    uint i = position().x;
    if (i >= rgb.size(0))
        return;
    result[i] = rgb[i].x > 0.0 ? rgb[i].zy : float2(length(rgb[i]));
    rgb[i].y = 0.5;
}

KERNEL tables(Floats a, Floats result, int mode)
{
    uint i = position().x;
    if (i >= a.size(0))
        return;
    const float terms[4] = { 0.5, -1.0, 2.0, 3.0 };
    float sum = 0.0;
    for (int k = 0; k < 4; k++)
        sum = sum * a[i] + terms[k];
    switch (mode)
    {
    case 1:
        if (a[i] > 0.0)
            break;
        sum = -sum;
    default:
        sum += terms[mode];
    }
    result[i] = sum;
}

KERNEL clashing(Floats N, Floats a, Floats a_flat, float bs_N)
{
    uint i = position().x;
    if (i < N.size(0))
        a[i] = N[i] * a_flat[i] + bs_N;
}

[CUDAKernel] void dispatched(Floats a, Floats result)
{
    uint i = cudaBlockIdx().x * 48 + cudaThreadIdx().x;
    if (i < a.size(0))
        result[i] = a[i] + 1.0;
}

[TorchEntryPoint] TorchTensor<float> successor(TorchTensor<float> a)
{
    var result = TorchTensor<float>.emptyLike(a);
    __dispatch_kernel(dispatched, uint3((a.size(0) + 47) / 48, 1, 1), uint3(48, 1, 1))(a, result);
    return result;
}
