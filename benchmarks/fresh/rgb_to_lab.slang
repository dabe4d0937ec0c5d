[Differentiable] float linearise(float c)
{
    return c > 0.04045 ? pow((c + 0.055) / 1.055, 2.4) : c / 12.92;
}

[Differentiable] float compress(float t)
{
    return t > 0.008856 ? pow(t, 1.0 / 3.0) : 7.787 * t + 4.0 / 29.0;
}

/// Converts an sRGB pixel to CIE Lab, under the D65 white point.
[Differentiable] float3 rgb_to_lab(float3 rgb)
{
    float3 light = float3(linearise(rgb.x), linearise(rgb.y), linearise(rgb.z));
    float x = compress(dot(light, float3(0.412453, 0.357580, 0.180423)) / 0.95047);
    float y = compress(dot(light, float3(0.212671, 0.715160, 0.072169)));
    float z = compress(dot(light, float3(0.019334, 0.119193, 0.950227)) / 1.08883);
    return float3(116 * y - 16, 500 * (x - y), 200 * (y - z));
}
