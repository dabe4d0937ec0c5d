[Differentiable] float cross_entropy(DiffTensorView<BFloat16> logits, int64_t label)
{
    float top = -3e38;
    for (uint j = 0; j < logits.size(0); j++)
        top = max(top, detach(float(logits[j])));
    float sum = 0;
    for (uint j = 0; j < logits.size(0); j++)
        sum += exp(float(logits[j]) - top);
    return top + log(sum) - float(logits[label]);
}
