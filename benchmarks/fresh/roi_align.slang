static const int BINS = 7;
static const int SAMPLES = 2;

[Differentiable] float bilinear(DiffTensorView features, uint image, uint channel, no_diff float y, no_diff float x)
{
    int height = features.size(2), width = features.size(3);
    y = clamp(y, 0.0, float(height - 1));
    x = clamp(x, 0.0, float(width - 1));
    int y0 = int(y), x0 = int(x);
    int y1 = min(y0 + 1, height - 1), x1 = min(x0 + 1, width - 1);
    float top = lerp(features[image, channel, y0, x0], features[image, channel, y0, x1], x - x0);
    float bottom = lerp(features[image, channel, y1, x0], features[image, channel, y1, x1], x - x0);
    return lerp(top, bottom, y - y0);
}

/// Pools each box (x1, y1, x2, y2) of its image to 7 by 7 bins. A thread takes each element of the result.
[CUDAKernel] [Differentiable]
void roi_align(DiffTensorView features, TensorView<float> boxes, TensorView<int64_t> images, DiffTensorView result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint channels = features.size(1);
    uint column = i % BINS, row = i / BINS % BINS;
    uint channel = i / (BINS * BINS) % channels, box = i / (BINS * BINS * channels);
    if (box >= boxes.size(0)) return;
    uint image = uint(images[box]);
    float left = boxes[box, 0] - 0.5, top = boxes[box, 1] - 0.5;
    float width = (boxes[box, 2] - boxes[box, 0]) / BINS, height = (boxes[box, 3] - boxes[box, 1]) / BINS;
    float sum = 0;
    for (int sy = 0; sy < SAMPLES; sy++)
        for (int sx = 0; sx < SAMPLES; sx++)
        {
            float y = top + (row + (sy + 0.5) / SAMPLES) * height;
            float x = left + (column + (sx + 0.5) / SAMPLES) * width;
            sum += bilinear(features, image, channel, y, x);
        }
    result[box, channel, row, column] = sum / (SAMPLES * SAMPLES);
}
