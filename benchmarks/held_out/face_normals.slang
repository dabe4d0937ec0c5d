[Differentiable]
float3 corner(DiffTensorView vertices, int64_t index)
{
    uint i = uint(index);
    return float3(vertices[i, 0], vertices[i, 1], vertices[i, 2]);
}

/// Gives a mesh triangle's unit normal and its area.
[Differentiable]
float3 face_normals(uniform DiffTensorView vertices, int64_t face[3], out float area)
{
    float3 a = corner(vertices, face[0]);
    float3 b = corner(vertices, face[1]);
    float3 c = corner(vertices, face[2]);
    float3 normal = cross(b - a, c - a);
    float size = length(normal);
    area = 0.5 * size;
    return normal / max(size, 1e-6);
}
