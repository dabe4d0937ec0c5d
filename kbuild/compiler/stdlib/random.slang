// Random numbers for plain functions. A draw depends only on the seed, the position and the count of earlier draws, so
// a derivative that runs the function again sees the same ones.

struct Random
{
    private uint64_t key;
    private uint64_t position;
    private uint draws;
    [mutating] uint nextUint() { return __philox(key, position, draws++); }
    [mutating] float nextFloat() { return float(nextUint() >> 8) * 0x1p-24; }
    [mutating] float nextNormal() { return sqrt(-2 * log(1 - nextFloat())) * cos(6.283185307179586 * nextFloat()); }
}

// Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
[ForceInline] uint __philox(uint64_t key, uint64_t position, uint draw)
{
    uint4 words = { draw / 4, 0, uint(position), uint(position >> 32) };
    uint2 keys = { uint(key), uint(key >> 32) };
    [ForceUnroll] for (int round = 0; round < 10; round++)
    {
        let first = uint64_t(words.x) * 0xD2511F53u;
        let second = uint64_t(words.z) * 0xCD9E8D57u;
        words = { uint(second >> 32) ^ words.y ^ keys.x, uint(second), uint(first >> 32) ^ words.w ^ keys.y, uint(first) };
        keys += uint2(0x9E3779B9u, 0xBB67AE85u);
    }
    return (draw & 2) == 0 ? (draw & 1) == 0 ? words.x : words.y : (draw & 1) == 0 ? words.z : words.w;
}
