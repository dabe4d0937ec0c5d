/// The covariance of a 3-D Gaussian, from a quaternion (w, x, y, z) and the logarithms of its three scales.
[Differentiable] float3x3 covariance(float4 rotation, float3 log_scale)
{
    float4 q = normalize(rotation);
    float w = q[0], x = q[1], y = q[2], z = q[3];
    float3 s = exp(log_scale);
    float3x3 m = float3x3(
        s * float3(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        s * float3(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        s * float3(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)));
    return mul(m, transpose(m));
}
