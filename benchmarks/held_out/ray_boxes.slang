/// Finds where each ray enters and leaves each axis-aligned box. A miss gives `far` for both.
[CUDAKernel]
void ray_boxes(
    TensorView<float> origins, TensorView<float> directions, TensorView<float> boxes,
    TensorView<float> enter, TensorView<float> leave, TensorView<bool> hit, float near, float far)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint ray = i / boxes.size(0), box = i % boxes.size(0);
    if (ray >= origins.size(0))
        return;

    float first = near, last = far;
    for (uint axis = 0; axis < 3; axis++)
    {
        float inverse = 1.0 / directions[ray, axis];
        float a = (boxes[box, axis] - origins[ray, axis]) * inverse;
        float b = (boxes[box, axis + 3] - origins[ray, axis]) * inverse;
        first = max(first, min(a, b));
        last = min(last, max(a, b));
    }
    bool found = first < last;
    enter[ray, box] = found ? first : far;
    leave[ray, box] = found ? last : far;
    hit[ray, box] = found;
}
