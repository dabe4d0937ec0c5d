import launch;
import splat;

// Added to each variance, in square pixels, so that no splat can slip between pixels.
static const float BLUR = 0.1;

/// Turns parameters, which may take any value, into splats: one row each.
[CUDAKernel]
[Differentiable]
void activate(DiffTensorView centres, DiffTensorView log_scales, DiffTensorView angles, DiffTensorView colour_logits,
              DiffTensorView splats)
{
    uint i = threadPosition().x;
    if (i >= splats.size(0))
        return;
    float2 along = float2(cos(angles[i]), sin(angles[i]));
    float2 across = float2(-along.y, along.x);
    float2 precision = 1.0 / (exp(2.0 * float2(log_scales[i, 0], log_scales[i, 1])) + BLUR);
    float4 logits = float4(colour_logits[i, 0], colour_logits[i, 1], colour_logits[i, 2], colour_logits[i, 3]);
    float4 rgba = 1.0 / (1.0 + exp(-logits));

    Splat splat;
    splat.centre = float2(centres[i, 0], centres[i, 1]);
    splat.conic = precision.x * along.xxy * along.xyy + precision.y * across.xxy * across.xyy;
    splat.colour = rgba.rgb;
    splat.opacity = rgba.a;
    storeSplat(splats, i, splat);
}
