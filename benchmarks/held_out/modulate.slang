/// Scales and shifts a diffusion transformer's activations by its conditioning.
[Differentiable]
BFloat16 modulate(BFloat16 x, BFloat16 scale, BFloat16 shift)
{
    return BFloat16(float(x) * (1.0 + float(scale)) + float(shift));
}
