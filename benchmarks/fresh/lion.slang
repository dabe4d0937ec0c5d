/// One step of the Lion optimiser, with float32 weights and a bfloat16 gradient.
void lion(inout float param, inout float momentum, BFloat16 grad,
          uniform float rate, uniform float beta1, uniform float beta2, uniform float decay)
{
    float g = float(grad);
    float direction = float(sign(beta1 * momentum + (1 - beta1) * g));
    param = param * (1 - rate * decay) - rate * direction;
    momentum = beta2 * momentum + (1 - beta2) * g;
}
