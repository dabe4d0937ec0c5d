/// The generalised Jensen-Shannon divergence between rows of log probabilities. A block takes each row.
[CUDAKernel] [Differentiable]
void jensen_shannon(DiffTensorView<BFloat16> student, TensorView<BFloat16> teacher, float beta, DiffTensorView result)
{
    uint row = cudaBlockIdx().x;
    float sum = 0;
    for (uint j = cudaThreadIdx().x; j < student.size(1); j += cudaBlockDim().x)
    {
        float log_q = float(student[row, j]), log_p = float(teacher[row, j]);
        float q = (1 - beta) * exp(log_q), p = beta * exp(log_p);
        float log_mix = log(p + q);
        sum += p * (log_p - log_mix) + q * (log_q - log_mix);
    }
    sum = BlockSum(sum);
    if (cudaThreadIdx().x == 0) result[row] = sum;
}
