[Differentiable] T blend<T : __BuiltinFloatingPointType>(T a, T b, T by = 0.25)
{
    return T(float(a) * (1 - float(by)) + float(b) * float(b) * float(by));
}

[Differentiable] float2 polar(float2 point, out float length_squared, Optional<float> gain = none, uniform float2 origin = { 0, 1 })
{
    float2 moved = point - origin;
    length_squared = dot(moved, moved);
    return float2(sqrt(length_squared) * (gain.hasValue ? gain.value : 1.0), atan2(moved.y, moved.x));
}

struct Affine : IDifferentiable
{
    float2x3 linear;
    float2 shift;
    no_diff float noise;
}

struct Mapped : IDifferentiable
{
    float2 point;
    int sign;
}

[Differentiable] Mapped transform(Affine map, float3 point)
{
    float2 result = mul(map.linear, point) + map.shift + map.noise;
    return { result, result.x < 0 ? -1 : 1 };
}

[Differentiable] void scale_rows(DiffTensorView<float> x, Optional<DiffTensorView<float>> weight, DiffTensorView<float> y, uniform float by = 2)
{
    float total = 0;
    for (uint j = 0; j < x.size(0); j++)
        total += x[j];
    for (uint j = 0; j < x.size(0); j++)
        y[j] = x[j] * total * by * (weight.hasValue ? weight.value[j] : 1.0);
}

[Differentiable] float look_up(DiffTensorView<float> table, int row, float by) { return table[row, 0] * by + table[row, 1]; }

[Differentiable] float look_up_shared(uniform DiffTensorView<float> table, int row, uniform TensorView<int> uses)
{
    uses.InterlockedAdd(row, 1);
    return table[row] * table[row];
}

void step(inout float weight, float gradient, uniform float rate) { weight -= rate * gradient; }

[BackwardDerivative(shrinkBackward)] float shrink(float x, Random rng) { return x * rng.nextFloat(); }
void shrinkBackward(inout DifferentialPair<float> x, Random rng, float d) { x = diffPair(x.p, d * rng.nextFloat()); }

[Differentiable] float noisy(float x, Random rng, out float normal, out uint bits)
{
    float shrunk = shrink(x, rng);  // its draw counts among this function's
    normal = rng.nextNormal();
    bits = rng.nextUint();
    return shrunk;
}

FloatE4M3 to_8_bits(float x, FloatE4M3 narrow, FloatE5M2 wide, out FloatE5M2 other, out float2 back)
{
    other = FloatE5M2(x);
    back = { float(narrow), float(wide) };
    return FloatE4M3(x);
}

float inner(TensorView<float> a, Optional<TensorView<float>> b)
{
    float sum = 0;
    for (uint j = 0; j < a.size(0); j++)
        sum += a[j] * (b.hasValue ? b.value[j] : 1.0);
    return sum;
}
