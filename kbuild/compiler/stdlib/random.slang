// Random numbers for plain functions. A draw depends only on the seed, the position and the count of earlier draws, so
// a derivative that runs the function again sees the same ones.

struct Random
{
    private uint64_t key;
    private uint64_t position;
    private uint draws;
    [mutating] uint nextUint() { return __op("philox", key, position, uint64_t(draws++)); }
    [mutating] float nextFloat() { return float(nextUint() >> 8) * 0x1p-24; }
    [mutating] float nextNormal() { return sqrt(-2 * log(1 - nextFloat())) * cos(6.283185307179586 * nextFloat()); }
}
