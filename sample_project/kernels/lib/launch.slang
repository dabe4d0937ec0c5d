// This thread's place in the whole launch.
uint3 threadPosition()
{
    return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
}
