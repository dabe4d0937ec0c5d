// Functions of one element. Their tensors may have any shapes that broadcast.

/// silu(gate) * up.
[Differentiable] T swiglu<T : __BuiltinFloatingPointType>(T gate, T up)
{
    float g = float(gate);
    return T(g / (1 + exp(-g)) * float(up));
}

/// Zeroes each element with probability `p`, and scales the others so that the mean stays.
[Differentiable] T dropout<T : __BuiltinFloatingPointType>(T x, Random rng, uniform float p = 0.5)
{
    float scale = 1 / (1 - p);
    return rng.nextFloat() < p ? T(0) : T(float(x) * scale);
}

/// One step of AdamW, in place. `step` counts from 1.
void adamw<T : __BuiltinFloatingPointType>(
    inout T weight, T grad, inout T mean, inout T square, uniform float step, uniform float lr = 1e-3,
    uniform float beta1 = 0.9, uniform float beta2 = 0.999, uniform float eps = 1e-8, uniform float weight_decay = 1e-2)
{
    float g = float(grad);
    float m = lerp(g, float(mean), beta1), v = lerp(g * g, float(square), beta2);
    float change = m / (1 - pow(beta1, step)) / (sqrt(v / (1 - pow(beta2, step))) + eps);
    weight = T(float(weight) * (1 - lr * weight_decay) - lr * change);
    mean = T(m);
    square = T(v);
}
