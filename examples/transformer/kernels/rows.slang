// Functions of one row. Each tensor view is one position's row, and every sum is in float32.

/// Normalises the last dimension to a mean of 0 and a variance of 1, and then scales and shifts it.
[Differentiable] void layer_norm<T : __BuiltinFloatingPointType, W : __BuiltinFloatingPointType>(
    DiffTensorView<T> x, DiffTensorView<T> y, Optional<DiffTensorView<W>> weight = none,
    Optional<DiffTensorView<W>> bias = none, uniform float eps = 1e-5)
{
    uint n = x.size(0);
    float total = 0;
    for (uint j = 0; j < n; j++)
        total += float(x[j]);
    float mean = total / n;
    float squares = 0;
    for (uint j = 0; j < n; j++)
        squares += (float(x[j]) - mean) * (float(x[j]) - mean);
    float scale = rsqrt(squares / n + eps);
    for (uint j = 0; j < n; j++)
    {
        float scaled = (float(x[j]) - mean) * scale * (weight.hasValue ? float(weight.value[j]) : 1.0);
        y[j] = T(scaled + (bias.hasValue ? float(bias.value[j]) : 0.0));
    }
}

/// Divides the last dimension by its root mean square, and then scales it.
[Differentiable] void rms_norm<T : __BuiltinFloatingPointType, W : __BuiltinFloatingPointType>(
    DiffTensorView<T> x, DiffTensorView<T> y, Optional<DiffTensorView<W>> weight = none, uniform float eps = 1e-6)
{
    float squares = 0;
    for (uint j = 0; j < x.size(0); j++)
        squares += float(x[j]) * float(x[j]);
    float scale = rsqrt(squares / x.size(0) + eps);
    for (uint j = 0; j < x.size(0); j++)
        y[j] = T(float(x[j]) * scale * (weight.hasValue ? float(weight.value[j]) : 1.0));
}

// Subtracting it keeps the exponentials finite. It changes no result, so it needs no derivative.
float largest<T : __BuiltinFloatingPointType>(DiffTensorView<T> x)
{
    float found = float.minValue;
    for (uint j = 0; j < x.size(0); j++)
        found = max(found, float(x[j]));
    return found;
}

[Differentiable] float sum_of_exponentials<T : __BuiltinFloatingPointType>(DiffTensorView<T> x, no_diff float shift)
{
    float total = 0;
    for (uint j = 0; j < x.size(0); j++)
        total += exp(float(x[j]) - shift);
    return total;
}

/// The softmax over the last dimension.
[Differentiable] void softmax<T : __BuiltinFloatingPointType>(DiffTensorView<T> x, DiffTensorView<T> y)
{
    float shift = no_diff largest(x);
    float scale = 1 / sum_of_exponentials(x, shift);
    for (uint j = 0; j < x.size(0); j++)
        y[j] = T(exp(float(x[j]) - shift) * scale);
}

/// Each row's loss as a float32, which is 0 where the label is `ignore_index`.
[Differentiable] float cross_entropy<T : __BuiltinFloatingPointType>(
    DiffTensorView<T> logits, int64_t label, uniform int64_t ignore_index = -100)
{
    if (label == ignore_index)
        return 0;
    float shift = no_diff largest(logits);
    return log(sum_of_exponentials(logits, shift)) + shift - float(logits[label]);
}

/// Rotates each pair of `x[j]` and `x[j + D / 2]` by the angle whose cosine and sine are at `j`.
[Differentiable] void rope<T : __BuiltinFloatingPointType>(
    DiffTensorView<T> x, TensorView<float> cos, TensorView<float> sin, DiffTensorView<T> y)
{
    uint pairs = cos.size(0);
    for (uint j = 0; j < pairs; j++)
    {
        float first = float(x[j]), second = float(x[j + pairs]);
        y[j] = T(first * cos[j] - second * sin[j]);
        y[j + pairs] = T(first * sin[j] + second * cos[j]);
    }
}

/// Each row as 8-bit floats, and the scale that they are to be multiplied by.
void quantise<T : __BuiltinFloatingPointType>(TensorView<T> x, TensorView<FloatE4M3> values, out float scale)
{
    float peak = 1e-12;
    for (uint j = 0; j < x.size(0); j++)
        peak = max(peak, abs(float(x[j])));
    scale = peak / float(FloatE4M3.maxValue);
    for (uint j = 0; j < x.size(0); j++)
        values[j] = FloatE4M3(float(x[j]) / scale);
}
