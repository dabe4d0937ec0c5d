// The free functions of `at` and `torch`: operators, factories, argument checks and `torch::nn::functional`.
#pragma once

#include <kbuild/torch/tensor.h>

#include <functional>

namespace kb::portable {

// The numbers of `torch::tensor({{1, 2}, {3, 4}})`, in row-major order.
struct TensorData {
    TensorData() : sizes{0} {}
    template <class T, class = decltype(c10::CppTypeToScalarType<T>::value)>
    TensorData(T value) : type(c10::CppTypeToScalarType<T>::value), values{c10::Scalar(value)} {}
    template <class T>
    TensorData(c10::ArrayRef<T> items)
        : type(c10::CppTypeToScalarType<T>::value), sizes{int64_t(items.size())}, values(items.begin(), items.end()) {}
    template <class T>
    TensorData(const std::vector<T>& items) : TensorData(c10::ArrayRef<T>(items)) {}
    TensorData(std::initializer_list<TensorData> rows);

    // It has `natural` as its dtype unless the options name one.
    at::Tensor to_tensor(c10::ScalarType natural, const c10::TensorOptions& options) const;

    c10::ScalarType type = c10::kFloat;
    std::vector<int64_t> sizes;
    std::vector<c10::Scalar> values;
};

// A factory in `torch` applies `requires_grad`, which its namesake in `at` does not.
at::Tensor with_requires_grad(at::Tensor tensor, const c10::TensorOptions& options);

}  // namespace kb::portable

#include <kbuild/generated/functions.h>

namespace at {

Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides, const TensorOptions& options = {});
Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options = {});

#define KB_DEFINE_TENSOR(T, name)                                                            \
    template <class Data = kb::portable::TensorData>                                         \
    Tensor tensor(ArrayRef<T> values, const TensorOptions& options = k##name) {              \
        return Data(values).to_tensor(get_default_dtype_as_scalartype(), options);           \
    }                                                                                        \
    template <class Data = kb::portable::TensorData>                                         \
    Tensor tensor(std::initializer_list<T> values, const TensorOptions& options = k##name) { \
        return tensor<Data>(ArrayRef<T>(values), options);                                   \
    }
AT_FORALL_SCALAR_TYPES(KB_DEFINE_TENSOR)
#undef KB_DEFINE_TENSOR

inline int64_t numel(const Tensor& tensor) { return tensor.numel(); }
inline int64_t size(const Tensor& tensor, int64_t dim) { return tensor.size(dim); }
inline int64_t stride(const Tensor& tensor, int64_t dim) { return tensor.stride(dim); }
inline bool is_floating_point(const Tensor& tensor) { return tensor.is_floating_point(); }
inline bool is_complex(const Tensor& tensor) { return tensor.is_complex(); }

inline std::optional<Device> device_of(const Tensor& tensor) {
    return tensor.defined() ? std::optional(tensor.device()) : std::nullopt;
}
inline std::optional<Device> device_of(const std::optional<Tensor>& tensor) {
    return tensor ? device_of(*tensor) : std::nullopt;
}
inline std::optional<Device> device_of(TensorList tensors) {
    return tensors.empty() ? std::nullopt : device_of(tensors[0]);
}

using CheckedFrom = const char*;

struct TensorArg {
    TensorArg(const Tensor& tensor, const char* name, int pos) : tensor(tensor), name(name), pos(pos) {}
    const Tensor* operator->() const { return &tensor; }
    const Tensor& operator*() const { return tensor; }

    const Tensor& tensor;
    const char* name;
    int pos;
};

void checkDim(CheckedFrom function, const TensorArg& argument, int64_t dim);
void checkContiguous(CheckedFrom function, const TensorArg& argument);
void checkScalarType(CheckedFrom function, const TensorArg& argument, ScalarType type);
void checkSameSize(CheckedFrom function, const TensorArg& first, const TensorArg& second);
void checkSameType(CheckedFrom function, const TensorArg& first, const TensorArg& second);
void checkSameGPU(CheckedFrom function, const TensorArg& first, const TensorArg& second);
void checkAllContiguous(CheckedFrom function, ArrayRef<TensorArg> arguments);
void checkAllSameSize(CheckedFrom function, ArrayRef<TensorArg> arguments);
void checkAllSameType(CheckedFrom function, ArrayRef<TensorArg> arguments);
void checkAllSameGPU(CheckedFrom function, ArrayRef<TensorArg> arguments);

}  // namespace at

namespace torch {

Tensor tensor(const kb::portable::TensorData& data, const TensorOptions& options = {});

inline Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides, const TensorOptions& options = {}) {
    return kb::portable::with_requires_grad(at::from_blob(data, sizes, strides, options), options);
}
inline Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options = {}) {
    return kb::portable::with_requires_grad(at::from_blob(data, sizes, options), options);
}

namespace autograd {
using Variable = Tensor;
using variable_list = std::vector<Tensor>;
void increment_version(const Tensor& tensor);
}  // namespace autograd

struct PaddingMode {
    const char* name;
};
constexpr PaddingMode kConstant{"constant"}, kReflect{"reflect"}, kReplicate{"replicate"}, kCircular{"circular"};

namespace nn::functional {

struct PadFuncOptions {
    PadFuncOptions(std::vector<int64_t> pad) : pad_(std::move(pad)) {}
    PadFuncOptions& mode(PaddingMode mode) {
        mode_ = mode;
        return *this;
    }
    PadFuncOptions& value(double value) {
        value_ = value;
        return *this;
    }

    std::vector<int64_t> pad_;
    PaddingMode mode_ = kConstant;
    double value_ = 0;
};

Tensor pad(const Tensor& input, const PadFuncOptions& options);

}  // namespace nn::functional
}  // namespace torch
