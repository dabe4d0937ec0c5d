/// A transformer's stand-in for normalisation, with one learned slope and an affine map for each channel.
[Differentiable] T dynamic_tanh<T : __BuiltinFloatingPointType>(T x, float alpha, T weight, T bias)
{
    return T(float(weight) * tanh(alpha * float(x)) + float(bias));
}
