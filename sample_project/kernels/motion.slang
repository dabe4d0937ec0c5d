// A raw kernel: Python passes every tensor and chooses the grid.
import gravity;

// Adds `rate * duration` to the first three columns of `state`.
[AutoPyBindCUDA]
[CUDAKernel]
void advance(TensorView<float> state, TensorView<float> rate, float duration)
{
    uint i = threadIndex();
    if (i >= state.size(0))
        return;
    for (int axis = 0; axis < 3; axis++)
        state[i, axis] = state[i, axis] + rate[i, axis] * duration;
}
