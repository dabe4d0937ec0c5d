// A splat ends this many standard deviations from its centre.
static const float REACH = 2.5;

// A coloured, elliptical Gaussian. In a tensor it is one row of nine floats.
struct Splat : IDifferentiable
{
    float2 centre;  // in pixels
    float3 conic;   // xx, xy and yy of the inverse of its covariance
    float3 colour;
    float opacity;

    // In standard deviations.
    [Differentiable]
    float distanceSquared(no_diff float2 point)
    {
        float2 d = point - centre;
        return conic.x * d.x * d.x + 2.0 * conic.y * d.x * d.y + conic.z * d.y * d.y;
    }

    bool covers(float2 point)
    {
        return distanceSquared(point) < REACH * REACH;
    }

    // How much light it stops at a point that it covers. This falls to zero at the rim, so the image has no seams.
    [Differentiable]
    float alphaAt(no_diff float2 point)
    {
        return opacity * (exp(-0.5 * distanceSquared(point)) - exp(-0.5 * REACH * REACH));
    }

    // Half the width and height of the box around it.
    float2 halfSize()
    {
        return REACH * sqrt(conic.zx / (conic.x * conic.z - conic.y * conic.y));
    }
}

[Differentiable]
Splat loadSplat(DiffTensorView splats, uint i)
{
    Splat splat;
    splat.centre = float2(splats[i, 0], splats[i, 1]);
    splat.conic = float3(splats[i, 2], splats[i, 3], splats[i, 4]);
    splat.colour = float3(splats[i, 5], splats[i, 6], splats[i, 7]);
    splat.opacity = splats[i, 8];
    return splat;
}

[Differentiable]
void storeSplat(DiffTensorView splats, uint i, Splat splat)
{
    float row[9] = { splat.centre.x, splat.centre.y, splat.conic.x, splat.conic.y, splat.conic.z,
                     splat.colour.r, splat.colour.g, splat.colour.b, splat.opacity };
    for (int column = 0; column < 9; column++)
        splats[i, column] = row[column];
}
