int where()
{
    __target_switch
    {
    case cuda: __intrinsic_asm "(int)(warpSize)";
    default: return 1;
    }
}

[AutoPyBindCUDA][CUDAKernel]
void portable(TensorView<int> y) { y[0] = where(); }

int repeated(int value, constexpr int times)
{
    __target_switch
    {
    case cuda:
        __requirePrelude("#include \"escapes.cuh\"");
        __intrinsic_asm "repeated<$1, $T0>($0)";
    }
}

int passedOn(int value, int times) { return repeated(value, times + 1); }

float3 swapped(float3 v)
{
    __requirePrelude("#include \"escapes.cuh\"");
    __intrinsic_asm "swapped";
}

void split(float4 v, out float4 doubled, inout int count)
{
    __intrinsic_asm "$S0 two = 2; *$1 = make_float4($0.x * two, $0.y * two, $0.z * two, $0.w * two); *$2 += $N0;";
}

half larger(half a, half b) { __intrinsic_asm "__hgt($*0) ? $0 : $1"; }
half2 paired(half a) { __intrinsic_asm "__half2half2($0)"; }
int sized<T, let N : int>() { __intrinsic_asm "if ($G1 > 0) return $TR(sizeof($G0) * $G1); return 0; // statements"; }

void bump<T>(TensorView<T> x, uint2 at, T value, out T old)
{
    __intrinsic_asm "*($3) = atomicAdd($0.data_ptr_at<$T2>($1), $2)";
}

void copyLast(TensorView<float> x, TensorView<float> y)
{
    __intrinsic_asm "$1.store<float>(9, $0.load<float>($0.sizes[0] - 1, uint(2)) + *(float*)((uint8_t*)$0.data_ptr<float>() + (longlong)$0.strides[0]))";
}

[AutoPyBindCUDA][CUDAKernel]
void cudaOnly(TensorView<float> x, TensorView<float> y)
{
    int count = passedOn(int(x[0, 1]), 6);
    y[0] = count;
    y[1] = swapped(float3(x[0, 0], x[0, 1], x[0, 2])).x;
    float4 doubled;
    split(float4(1, 2, 3, x[1, 0]), doubled, count);
    y[2] = doubled.w;
    y[3] = count;
    y[4] = larger(half(x[1, 1]), 2.5h);
    y[5] = paired(half(x[1, 2])).y;
    y[6] = sized<double, 3>();
    float old;
    bump(x, uint2(1, 2), 10.0, old);
    y[7] = old;
    y[8] = x[1, 2];
    copyLast(x, y);
}
