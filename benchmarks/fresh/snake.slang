/// The periodic activation of neural vocoders, with a log frequency and a log magnitude for each channel.
[Differentiable] float snake(float x, float log_alpha, float log_beta)
{
    float s = sin(x * exp(log_alpha));
    return x + s * s / (exp(log_beta) + 1e-9);
}
