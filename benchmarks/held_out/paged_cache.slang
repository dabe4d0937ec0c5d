/// Copies each token's keys and values to its slot in a paged cache. One block handles one token.
[CUDAKernel]
void paged_cache(
    TensorView<BFloat16> key, TensorView<BFloat16> value, TensorView<int64_t> slots,
    TensorView<BFloat16> key_cache, TensorView<BFloat16> value_cache)
{
    uint token = cudaBlockIdx().x;
    int64_t slot = slots[token];
    if (slot < 0)
        return;  // This token is padding.
    uint page = uint(slot / key_cache.size(1));
    uint place = uint(slot % key_cache.size(1));
    uint heads = key.size(1), width = key.size(2);
    for (uint i = cudaThreadIdx().x; i < heads * width; i += cudaBlockDim().x)
    {
        uint head = i / width, j = i % width;
        key_cache[page, place, head, j] = key[token, head, j];
        value_cache[page, place, head, j] = value[token, head, j];
    }
}
