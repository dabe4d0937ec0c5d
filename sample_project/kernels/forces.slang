// The manifest makes these kernels entry points, which allocate `result` and choose the grid.
import gravity;

[AutoPyBindCUDA]
[CUDAKernel]
void accelerations(TensorView<float4> bodies, TensorView<float> result)
{
    uint i = threadIndex();
    if (i >= bodies.size(0))
        return;
    float3 here = bodies[i].xyz;
    float3 sum = float3(0.0);
    for (uint j = 0; j < bodies.size(0); j++)
    {
        float4 other = bodies[j];
        float3 offset = other.xyz - here;
        float inverse = inverseDistance(offset);
        sum += offset * (other.w * inverse * inverse * inverse);
    }
    for (int axis = 0; axis < 3; axis++)
        result[i, axis] = sum[axis];
}

[AutoPyBindCUDA]
[CUDAKernel]
void potentials(TensorView<float4> bodies, TensorView<float> result)
{
    uint i = threadIndex();
    if (i >= bodies.size(0))
        return;
    float3 here = bodies[i].xyz;
    float sum = 0.0;
    for (uint j = 0; j < bodies.size(0); j++)
    {
        if (j != i)
            sum -= bodies[j].w * inverseDistance(bodies[j].xyz - here);
    }
    result[i] = sum;
}
