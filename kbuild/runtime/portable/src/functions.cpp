// The free functions that are not plain operators.
#include "internal.h"

namespace kb::portable {

TensorData::TensorData(std::initializer_list<TensorData> rows) : sizes{static_cast<int64_t>(rows.size())} {
    if (!rows.size()) return;
    const TensorData& first = *rows.begin();
    type = first.type;
    sizes.insert(sizes.end(), first.sizes.begin(), first.sizes.end());
    for (const TensorData& row : rows) {
        TORCH_CHECK(row.sizes == first.sizes, "Expected all sub-lists to have sizes: ", c10::IntArrayRef(first.sizes));
        TORCH_CHECK(row.type == type, "Expected all elements of the tensor to have the same scalar type: ", type);
        for (const c10::Scalar& value : row.values) values.push_back(value);
    }
}

at::Tensor TensorData::to_tensor(c10::ScalarType natural, const c10::TensorOptions& options) const {
    if (is_traced()) {  // its tensors may then have no memory to write to
        at::Tensor made = at::empty(sizes, options.dtype(options.scalar_type_opt().value_or(natural)));
        for (size_t i = 0; i < values.size(); i++) made.view({-1})[i].fill_(values[i]);
        return made;
    }
    bool is_complex = isComplexType(type), is_integer = isIntegralType(type, true);
    at::Tensor wide = at::empty(sizes, is_complex ? c10::kComplexDouble : is_integer ? c10::kLong : c10::kDouble);
    void* data = wide.data_ptr();
    for (size_t i = 0; i < values.size(); i++) {
        if (is_complex) {
            static_cast<c10::complex<double>*>(data)[i] = values[i].toComplexDouble();
        } else if (is_integer) {
            static_cast<int64_t*>(data)[i] = static_cast<int64_t>(values[i].toUInt64());
        } else {
            static_cast<double*>(data)[i] = values[i].toDouble();
        }
    }
    at::Tensor made = wide.to(options.device(), options.scalar_type_opt().value_or(natural));
    return options.pinned_memory() ? made.pin_memory() : made;
}

at::Tensor with_requires_grad(at::Tensor tensor, const c10::TensorOptions& options) {
    if (options.requires_grad()) tensor.set_requires_grad(true);
    return tensor;
}

static std::vector<int64_t> contiguous_strides(c10::IntArrayRef sizes) {
    std::vector<int64_t> strides(sizes.size());
    fill_contiguous_strides(sizes, strides.data());
    return strides;
}

}  // namespace kb::portable

namespace at {

using namespace kb::portable;

Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides, const TensorOptions& options) {
    TORCH_CHECK(sizes.size() == strides.size(), "from_blob takes as many strides as sizes");
    AtenTensorHandle handle;
    require(aoti_torch_create_tensor_from_blob, data, sizes.size(), sizes.data(), strides.data(), 0,
            static_cast<int32_t>(options.dtype().toScalarType()), static_cast<int32_t>(options.device().type()),
            options.device_index(), &handle);
    return Tensor::adopt_handle(handle);
}

Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options) {
    return from_blob(data, sizes, contiguous_strides(sizes), options);
}

static std::string shown(const TensorArg& argument) {
    return (argument.pos ? "argument #" + std::to_string(argument.pos) + " '" : "'") + argument.name + "'";
}

[[noreturn]] static void fail_argument(CheckedFrom function, const std::string& message) {
    AT_ERROR(message, " (while checking arguments for ", function, ")");
}

// `how` says what each of the two has.
[[noreturn]] static void fail_pair(CheckedFrom function, const TensorArg& first, const TensorArg& second,
                                   const char* wanted, const std::string& how) {
    fail_argument(function, str("Expected tensor for ", shown(first), " to have ", wanted, " as tensor for ",
                                shown(second), "; but ", how));
}

void checkDim(CheckedFrom function, const TensorArg& argument, int64_t dim) {
    if (argument->dim() == dim) return;
    fail_argument(function, str("Expected ", dim, "-dimensional tensor, but got ", argument->dim(),
                                "-dimensional tensor for ", shown(argument)));
}

void checkContiguous(CheckedFrom function, const TensorArg& argument) {
    if (argument->is_contiguous()) return;
    fail_argument(function, "Expected contiguous tensor, but got non-contiguous tensor for " + shown(argument));
}

void checkScalarType(CheckedFrom function, const TensorArg& argument, ScalarType type) {
    if (argument->scalar_type() == type) return;
    fail_argument(function, str("Expected tensor for ", shown(argument), " to have scalar type ", type, "; but got ",
                                argument->toString(), " instead"));
}

void checkSameSize(CheckedFrom function, const TensorArg& first, const TensorArg& second) {
    if (first->sizes() == second->sizes()) return;
    fail_pair(function, first, second, "same size", str(first->sizes(), " does not equal ", second->sizes()));
}

void checkSameType(CheckedFrom function, const TensorArg& first, const TensorArg& second) {
    if (first->type() == second->type()) return;
    fail_pair(function, first, second, "the same type",
              "type " + first->toString() + " does not equal " + second->toString());
}

void checkSameGPU(CheckedFrom function, const TensorArg& first, const TensorArg& second) {
    std::string on_cpu;
    if (first->is_cpu()) on_cpu += "Tensor for " + shown(first) + " is on CPU, ";
    if (second->is_cpu()) on_cpu += "Tensor for " + shown(second) + " is on CPU, ";
    if (!on_cpu.empty()) fail_argument(function, on_cpu + "but expected it to be on GPU");
    if (first->get_device() == second->get_device()) return;
    fail_pair(function, first, second, "the same device",
              "device " + std::to_string(first->get_device()) + " does not equal " +
                  std::to_string(second->get_device()));
}

static void check_all(CheckedFrom function, ArrayRef<TensorArg> arguments, decltype(checkSameGPU)* check) {
    const TensorArg* first = nullptr;
    for (const TensorArg& argument : arguments) {
        if (!argument->defined()) continue;
        if (first) {
            check(function, *first, argument);
        } else {
            first = &argument;
        }
    }
}

void checkAllContiguous(CheckedFrom function, ArrayRef<TensorArg> arguments) {
    for (const TensorArg& argument : arguments) checkContiguous(function, argument);
}

void checkAllSameSize(CheckedFrom function, ArrayRef<TensorArg> arguments) {
    check_all(function, arguments, checkSameSize);
}
void checkAllSameType(CheckedFrom function, ArrayRef<TensorArg> arguments) {
    check_all(function, arguments, checkSameType);
}
void checkAllSameGPU(CheckedFrom function, ArrayRef<TensorArg> arguments) {
    check_all(function, arguments, checkSameGPU);
}

}  // namespace at

namespace torch {

Tensor tensor(const TensorData& data, const TensorOptions& options) {
    ScalarType natural = data.type == kInt ? kLong : data.type;
    if (natural == kFloat || natural == kDouble) natural = get_default_dtype_as_scalartype();
    return with_requires_grad(data.to_tensor(natural, options), options);
}

void autograd::increment_version(const Tensor& tensor) {
    in_python([&] { bridge("increment_version")(tensor); });
}

Tensor nn::functional::pad(const Tensor& input, const PadFuncOptions& options) {
    std::optional<double> value;
    if (options.value_ != 0) value = options.value_;
    return at::pad(input, options.pad_, options.mode_.name, value);
}

}  // namespace torch
