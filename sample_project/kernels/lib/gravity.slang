// A body is a float4: its position, then its mass. G is 1.

uint threadIndex()
{
    return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
}

// Softened, so that a close pass gives no infinite force.
float inverseDistance(float3 offset)
{
    return rsqrt(dot(offset, offset) + SOFTENING * SOFTENING);
}
