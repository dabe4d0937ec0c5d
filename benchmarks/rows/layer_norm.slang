[Differentiable] void layer_norm(
    DiffTensorView<BFloat16> x, uniform DiffTensorView<BFloat16> weight, uniform DiffTensorView<BFloat16> bias,
    DiffTensorView<BFloat16> result)
{
    uint width = x.size(0);
    float sum = 0;
    for (uint j = 0; j < width; j++)
        sum += float(x[j]);
    float mean = sum / width, squares = 0;
    for (uint j = 0; j < width; j++)
        squares += (float(x[j]) - mean) * (float(x[j]) - mean);
    float scale = rsqrt(squares / width + 1e-5);
    for (uint j = 0; j < width; j++)
        result[j] = BFloat16((float(x[j]) - mean) * scale * float(weight[j]) + float(bias[j]));
}
