/// Mixes the first three powers of a row, each divided by its root mean square.
[Differentiable]
void poly_norm(
    DiffTensorView<BFloat16> x, float3 weight, float bias, DiffTensorView<BFloat16> result, uniform float eps)
{
    uint width = x.size(0);
    float3 squares = float3(0.0);
    for (uint j = 0; j < width; j++)
    {
        float v = float(x[j]);
        float3 powers = float3(v * v * v, v * v, v);
        squares += powers * powers;
    }
    float3 scale = weight * rsqrt(squares / float(width) + eps);
    for (uint j = 0; j < width; j++)
    {
        float v = float(x[j]);
        result[j] = BFloat16(dot(scale, float3(v * v * v, v * v, v)) + bias);
    }
}
