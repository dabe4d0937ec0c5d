// A [TorchEntryPoint]: host code, written in Slang, that allocates and launches.
import gravity;

[CUDAKernel]
void deposit(TensorView<float4> bodies, float extent, TensorView<float> image)
{
    uint i = threadIndex();
    if (i >= bodies.size(0))
        return;
    float4 body = bodies[i];
    float2 place = body.xy / (2.0 * extent) + 0.5;
    if (!(place.x >= 0.0 && place.x < 1.0 && place.y >= 0.0 && place.y < 1.0))
        return;
    float before;
    image.InterlockedAdd(uint2(uint(place.y * image.size(0)), uint(place.x * image.size(1))), body.w, before);
}

// The mass in each cell of the square that reaches `extent` from the origin, seen from above.
[TorchEntryPoint]
TorchTensor<float> density(TorchTensor<float4> bodies, float extent, int rows, int columns)
{
    var image = TorchTensor<float>.zerosLike(TorchTensor<float>.alloc(rows, columns));
    __dispatch_kernel(deposit, uint3((bodies.size(0) + 255) / 256, 1, 1), uint3(256, 1, 1))(bodies, extent, image);
    return image;
}
