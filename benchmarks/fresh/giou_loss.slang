[Differentiable] float area(float2 low, float2 high)
{
    float2 side = max(high - low, float2(0));
    return side.x * side.y;
}

/// One minus the generalised intersection over union of two boxes, each given as (x1, y1, x2, y2).
[Differentiable] float giou_loss(float4 box, no_diff float4 target)
{
    float overlap = area(max(box.xy, target.xy), min(box.zw, target.zw));
    float together = area(box.xy, box.zw) + area(target.xy, target.zw) - overlap;
    float hull = area(min(box.xy, target.xy), max(box.zw, target.zw));
    return 1 - overlap / (together + 1e-7) + (hull - together) / (hull + 1e-7);
}
