// Each function uses as many features at once as it can, and returns its random draw, for the reference to use.

interface ICurve : IDifferentiable
{
    [Differentiable] float at(float x);
    [Differentiable] CoopVec<T, 8> atEach<T : __BuiltinFloatingPointType>(CoopVec<T, 8> x);
}

struct Wave : ICurve
{
    float gain;
    [Differentiable] float at(float x) { return sin(gain * x); }
    [Differentiable] CoopVec<T, 8> atEach<T : __BuiltinFloatingPointType>(CoopVec<T, 8> x) { return sin(x * T(gain)); }
}

struct Square : ICurve
{
    float gain;
    [Differentiable] float at(float x) { return gain * x * x; }
    [Differentiable] CoopVec<T, 8> atEach<T : __BuiltinFloatingPointType>(CoopVec<T, 8> x) { return x * x * T(gain); }
}

[Differentiable] ICurve curve(int64_t kind, float gain)
{
    if (kind == 0) return Wave(gain);
    return Square(gain);
}

[Differentiable] T element<T : __BuiltinFloatingPointType>(
    T x, int64_t kind, Optional<T> gain, Random rng, out no_diff float draw)
{
    static const float scales[2] = { 1, 2 };
    draw = rng.nextFloat();
    return T(curve(kind, gain.hasValue ? float(gain.value) : 1).at(float(x)) * scales[kind] * draw);
}

[Differentiable] T row<T : __BuiltinFloatingPointType>(
    DiffTensorView<T> x, int64_t kind, Optional<DiffTensorView<T>> gain, Random rng, out no_diff float draw)
{
    draw = rng.nextFloat();
    let term = (uint j) => curve(kind, gain.hasValue ? float(gain.value[j]) : 1).at(float(x[j]));
    float sum = 0;
    for (uint j = 0; j < x.size(0); j++)
        sum += term(j);
    return T(sum / x.size(0) * float(x[kind]) * draw);
}

[Differentiable] CoopVec<T, 8> layer<T : __BuiltinFloatingPointType>(
    CoopVec<T, 8> x, int64_t kind, uniform Optional<DiffTensorView> weights, Random rng, out no_diff float draw)
{
    draw = rng.nextFloat();
    if (weights.hasValue)
        x = coopVecMatMul<T, 8>(x, weights.value, kind);
    return curve(kind, 0.5).atEach<T>(x) * T(draw);
}
