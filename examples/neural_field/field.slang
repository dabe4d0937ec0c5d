// A picture as a function of position: a hash grid of learned features, and a small network that turns them to colour.

static const int LEVELS = 16;
static const int WIDTH = 64;

// bfloat16 has the range of a float, so gradients need no scaling. The weights themselves stay float32.
typealias Activations<let N : int> = CoopVec<BFloat16, N>;

/// Coarse levels have an entry for each of their grid's points. Finer ones share theirs by a hash.
uint entry_of(uint2 point, uint side, uint entries)
{
    let is_dense = side + 1 <= entries / (side + 1);
    return (is_dense ? point.y * (side + 1) + point.x : point.x ^ point.y * 2654435761u) % entries;
}

/// A level's two features at a position in the unit square, between those of the four points around it.
[Differentiable] float2 features_at(DiffTensorView table, int level, uint side, no_diff float2 position)
{
    let scaled = saturate(position) * side;
    let cell = min(uint2(scaled), side - 1);
    let within = scaled - cell;
    float2 sum = 0;
    [ForceUnroll]
    for (uint corner = 0; corner < 4; corner++)
    {
        let step = uint2(corner & 1, corner >> 1);
        let weights = select(step == 1, within, 1 - within);
        let entry = entry_of(cell + step, side, table.size(1));
        sum += weights.x * weights.y * float2(table[level, entry, 0], table[level, entry, 1]);
    }
    return sum;
}

struct Layer
{
    DiffTensorView weight;
    DiffTensorView bias;

    /// Each thread writes this for its own vector, and a warp's vectors run as one matrix on the tensor cores.
    [Differentiable] CoopVec<T, M> apply<T : __BuiltinFloatingPointType, let M : int, let K : int>(Activations<K> x)
    {
        return coopVecMatMulAdd<T, M>(x, weight, bias);
    }
}

[Differentiable] Activations<WIDTH> relu(Activations<WIDTH> x)
{
    return max(x, 0);
}

/// The colour at a position. `sides` has the number of cells across each level's grid.
[Differentiable] float3 field(
    no_diff float2 position, uniform DiffTensorView table, uniform TensorView<int> sides,
    uniform Layer first, uniform Layer second, uniform Layer last)
{
    Activations<2 * LEVELS> features;
    for (int level = 0; level < LEVELS; level++)
    {
        let pair = features_at(table, level, sides[level], position);
        features[2 * level] = BFloat16(pair.x);
        features[2 * level + 1] = BFloat16(pair.y);
    }
    var hidden = relu(first.apply<BFloat16, WIDTH>(features));
    hidden = relu(second.apply<BFloat16, WIDTH>(hidden));
    return float3(last.apply<float, 3>(hidden));
}
