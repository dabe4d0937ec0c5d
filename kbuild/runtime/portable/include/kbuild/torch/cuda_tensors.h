// What needs both CUDA and tensors.
#pragma once

#include <kbuild/torch/cuda.h>
#include <kbuild/torch/tensor.h>

namespace at::cuda {

// Whether all the tensors are on the current device.
inline bool check_device(TensorList tensors) {
    for (const Tensor& tensor : tensors) {
        if (tensor.device() != Device(kCUDA, current_device())) return false;
    }
    return true;
}

}  // namespace at::cuda
