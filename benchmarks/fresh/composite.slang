/// The colour of a ray through a radiance field, from its samples in order, over a white background.
[Differentiable] float3 composite(DiffTensorView density, DiffTensorView colour, TensorView<float> spacing)
{
    float3 total = float3(0);
    float light = 1;
    for (uint i = 0; i < density.size(0); i++)
    {
        float alpha = 1 - exp(-density[i] * spacing[i]);
        total += light * alpha * float3(colour[i, 0], colour[i, 1], colour[i, 2]);
        light *= 1 - alpha;
    }
    return total + light;
}
