/// Joins one head's attention over a prefix with its attention over the remaining keys.
void merge_attention(
    TensorView<half> prefix, float prefix_lse, TensorView<half> suffix, float suffix_lse,
    out float lse, TensorView<half> result)
{
    float top = max(prefix_lse, suffix_lse);
    float a = exp(prefix_lse - top);
    float b = exp(suffix_lse - top);
    float total = a + b;
    lse = top + log(total);
    for (uint j = 0; j < prefix.size(0); j++)
        result[j] = half(float(prefix[j]) * (a / total) + float(suffix[j]) * (b / total));
}
