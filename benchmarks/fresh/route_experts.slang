static const int CHOSEN = 4;

/// Picks each token's best experts, of at most 64, and normalises their sigmoid scores. A warp takes each token.
[CUDAKernel] [Differentiable]
void route_experts(DiffTensorView logits, DiffTensorView result, TensorView<int64_t> experts)
{
    uint lane = cudaThreadIdx().x;
    uint token = cudaBlockIdx().x * cudaBlockDim().y + cudaThreadIdx().y;
    if (token >= logits.size(0)) return;
    float first = -1e30, second = -1e30;
    if (lane < logits.size(1)) first = detach(logits[token, lane]);
    if (lane + 32 < logits.size(1)) second = detach(logits[token, lane + 32]);

    // Lane k keeps the winner of round k.
    uint mine = 0;
    for (uint k = 0; k < CHOSEN; k++)
    {
        float best = WaveActiveMax(max(first, second));
        uint winner = WaveActiveMin(first == best ? lane : second == best ? lane + 32 : 64u);
        if (winner == lane) first = -1e30;
        if (winner == lane + 32) second = -1e30;
        if (lane == k) mine = winner;
    }
    float score = 0;
    if (lane < CHOSEN) score = 1 / (1 + exp(-logits[token, mine]));
    float total = WaveActiveSum(score);
    if (lane < CHOSEN)
    {
        result[token, lane] = score / total;
        experts[token, lane] = mine;
    }
}
