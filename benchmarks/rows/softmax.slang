[Differentiable] void softmax(DiffTensorView<BFloat16> x, DiffTensorView<BFloat16> result)
{
    float top = -3e38;
    for (uint j = 0; j < x.size(0); j++)
        top = max(top, detach(float(x[j])));
    float sum = 0;
    for (uint j = 0; j < x.size(0); j++)
        sum += exp(float(x[j]) - top);
    for (uint j = 0; j < x.size(0); j++)
        result[j] = BFloat16(exp(float(x[j]) - top) / sum);
}
