/// Gives one token's clipped policy loss, with a penalty for leaving the frozen model.
[Differentiable]
float grpo_loss(
    float log_prob, no_diff float old_log_prob, no_diff float frozen_log_prob, no_diff float advantage, bool mask,
    uniform float epsilon, uniform float beta)
{
    if (!mask)
        return 0.0;
    float ratio = exp(log_prob - old_log_prob);
    float clipped = clamp(ratio, 1.0 - epsilon, 1.0 + epsilon);
    float gap = frozen_log_prob - log_prob;
    return -min(ratio * advantage, clipped * advantage) + beta * (exp(gap) - gap - 1.0);
}
