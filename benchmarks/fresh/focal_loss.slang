/// The sigmoid focal loss of dense detectors, with no reduction.
[Differentiable] float focal_loss(float logit, no_diff float target, uniform float alpha, uniform float gamma)
{
    float p = 1 / (1 + exp(-logit));
    float entropy = max(logit, 0.0) - logit * target + log1p(exp(-abs(logit)));
    float miss = p * (1 - target) + (1 - p) * target;
    float balance = alpha * target + (1 - alpha) * (1 - target);
    return balance * entropy * pow(miss, gamma);
}
