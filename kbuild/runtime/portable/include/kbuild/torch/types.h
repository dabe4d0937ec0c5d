// What describes a tensor: its dtype, its device and its options; and `Scalar`.
#pragma once

#include <kbuild/torch/containers.h>
#include <kbuild/torch/scalar_types.h>
#include <torch/headeronly/core/DeviceType.h>
#include <torch/headeronly/core/Layout.h>
#include <torch/headeronly/core/MemoryFormat.h>

#include <limits>

namespace at {
class Tensor;
}

namespace kb::portable {
template <class T>
constexpr bool is_complex = false;
template <class T>
constexpr bool is_complex<c10::complex<T>> = true;
}  // namespace kb::portable

namespace c10 {

#define KB_DEFINE_CONSTANT(type, name) constexpr ScalarType k##name = ScalarType::name;
AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(KB_DEFINE_CONSTANT)
#undef KB_DEFINE_CONSTANT

size_t elementSize(ScalarType type);
bool isFloatingType(ScalarType type);
bool isIntegralType(ScalarType type, bool include_bool);
bool isComplexType(ScalarType type);
inline bool isReducedFloatingType(ScalarType type) { return isFloatingType(type) && elementSize(type) < 4; }
ScalarType promoteTypes(ScalarType left, ScalarType right);

}  // namespace c10

namespace caffe2 {

class TypeMeta {
  public:
    TypeMeta() = default;
    static TypeMeta fromScalarType(ScalarType type) { return TypeMeta(type); }
    template <class T>
    static TypeMeta Make() {
        return TypeMeta(CppTypeToScalarType<T>::value);
    }
    template <class T>
    bool Match() const {
        return type_ == CppTypeToScalarType<T>::value;
    }
    ScalarType toScalarType() const { return type_; }
    bool isScalarType(ScalarType type) const { return type_ == type; }
    size_t itemsize() const { return elementSize(type_); }
    std::string_view name() const;

    friend bool operator==(TypeMeta left, TypeMeta right) { return left.type_ == right.type_; }
    friend bool operator!=(TypeMeta left, TypeMeta right) { return left.type_ != right.type_; }
    friend bool operator==(TypeMeta left, ScalarType right) { return left.type_ == right; }
    friend bool operator!=(TypeMeta left, ScalarType right) { return left.type_ != right; }
    friend bool operator==(ScalarType left, TypeMeta right) { return left == right.type_; }
    friend bool operator!=(ScalarType left, TypeMeta right) { return left != right.type_; }
    friend std::ostream& operator<<(std::ostream& out, TypeMeta type) { return out << type.name(); }

  private:
    explicit TypeMeta(ScalarType type) : type_(type) {}
    ScalarType type_ = ScalarType::Undefined;
};

}  // namespace caffe2

namespace c10 {

inline ScalarType typeMetaToScalarType(caffe2::TypeMeta type) { return type.toScalarType(); }
inline caffe2::TypeMeta scalarTypeToTypeMeta(ScalarType type) { return caffe2::TypeMeta::fromScalarType(type); }
ScalarType get_default_dtype_as_scalartype();
inline caffe2::TypeMeta get_default_dtype() { return scalarTypeToTypeMeta(get_default_dtype_as_scalartype()); }

using DeviceIndex = int8_t;

std::string DeviceTypeName(DeviceType type, bool lower_case = false);
inline std::ostream& operator<<(std::ostream& out, DeviceType type) { return out << DeviceTypeName(type, true); }
std::ostream& operator<<(std::ostream& out, Layout layout);
std::ostream& operator<<(std::ostream& out, MemoryFormat format);

struct Device final {
    using Type = DeviceType;

    Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}
    Device(const std::string& name);

    DeviceType type() const { return type_; }
    DeviceIndex index() const { return index_; }
    void set_index(DeviceIndex index) { index_ = index; }
    bool has_index() const { return index_ != -1; }
    bool is_cpu() const { return type_ == kCPU; }
    bool is_cuda() const { return type_ == kCUDA; }
    bool is_meta() const { return type_ == kMeta; }
    bool is_mps() const { return type_ == kMPS; }
    bool is_xpu() const { return type_ == kXPU; }
    std::string str() const;

    bool operator==(const Device& other) const { return type_ == other.type_ && index_ == other.index_; }
    bool operator!=(const Device& other) const { return !(*this == other); }
    friend std::ostream& operator<<(std::ostream& out, const Device& device) { return out << device.str(); }

  private:
    DeviceType type_;
    DeviceIndex index_;
};

class Scalar {
  public:
    Scalar() : Scalar(0) {}
    Scalar(int value) : Scalar(static_cast<long>(value)) {}
    Scalar(unsigned value) : Scalar(static_cast<long>(value)) {}
    Scalar(long value) : type_(kLong), integer_(value) {}
    Scalar(long long value) : Scalar(static_cast<long>(value)) {}
    Scalar(unsigned long value) : type_(value >> 63 ? kUInt64 : kLong), integer_(static_cast<long>(value)) {}
    Scalar(double value) : type_(kDouble), real_(value) {}
    Scalar(Half value) : Scalar(static_cast<double>(value)) {}
    Scalar(BFloat16 value) : Scalar(static_cast<double>(value)) {}
    template <class T>
    Scalar(complex<T> value) : type_(kComplexDouble), real_(value.real()), imaginary_(value.imag()) {}
    // It is a template so that a pointer does not convert.
    template <class T, std::enable_if_t<std::is_same_v<T, bool>, int> = 0>
    Scalar(T value) : type_(kBool), integer_(value) {}

    ScalarType type() const { return type_; }
    bool isFloatingPoint() const { return type_ == kDouble; }
    bool isComplex() const { return type_ == kComplexDouble; }
    bool isBoolean() const { return type_ == kBool; }
    bool isIntegral(bool include_bool) const { return isIntegralType(type_, include_bool); }

    template <class T>
    T to() const {
        if constexpr (std::is_same_v<T, bool>) {
            return integer_ || real_ || imaginary_;
        } else if constexpr (kb::portable::is_complex<T>) {
            return T(static_cast<typename T::value_type>(real_part()), static_cast<typename T::value_type>(imaginary_));
        } else {
            using Limits = std::numeric_limits<T>;
            require_range(CppTypeToScalarType<T>::value, static_cast<double>(Limits::lowest()),
                          static_cast<double>(Limits::max()));
            if constexpr (std::is_integral_v<T>) {
                if (isIntegral(true)) return static_cast<T>(integer_);
            }
            return static_cast<T>(real_part());
        }
    }
#define KB_DEFINE_CONVERSION(type, name) \
    template <class T = type>            \
    T to##name() const {                 \
        return to<T>();                  \
    }
    AT_FORALL_SCALAR_TYPES_AND3(Bool, Half, BFloat16, KB_DEFINE_CONVERSION)
    AT_FORALL_COMPLEX_TYPES(KB_DEFINE_CONVERSION)
    KB_DEFINE_CONVERSION(uint64_t, UInt64)
#undef KB_DEFINE_CONVERSION

    Scalar operator-() const;
    friend std::ostream& operator<<(std::ostream& out, const Scalar& value);

  private:
    double real_part() const;
    void require_range(ScalarType target, double lowest, double highest) const;

    ScalarType type_;
    int64_t integer_ = 0;
    double real_ = 0, imaginary_ = 0;
};

struct TensorOptions {
    TensorOptions() = default;
    TensorOptions(ScalarType type) : dtype_(type) {}
    TensorOptions(caffe2::TypeMeta type) : dtype_(type.toScalarType()) {}
    TensorOptions(Layout layout) : layout_(layout) {}
    TensorOptions(MemoryFormat format) : memory_format_(format) {}
    template <class... Parts, class = std::enable_if_t<std::is_constructible_v<Device, Parts&&...>>>
    TensorOptions(Parts&&... parts) : device_(Device(std::forward<Parts>(parts)...)) {}

#define KB_DEFINE_OPTION(Type, name)                                    \
    [[nodiscard]] TensorOptions name(std::optional<Type> value) const { \
        TensorOptions changed = *this;                                  \
        changed.name##_ = value;                                        \
        return changed;                                                 \
    }                                                                   \
    bool has_##name() const { return name##_.has_value(); }
    KB_DEFINE_OPTION(ScalarType, dtype)
    KB_DEFINE_OPTION(Device, device)
    KB_DEFINE_OPTION(Layout, layout)
    KB_DEFINE_OPTION(bool, requires_grad)
    KB_DEFINE_OPTION(bool, pinned_memory)
    KB_DEFINE_OPTION(MemoryFormat, memory_format)
#undef KB_DEFINE_OPTION

    [[nodiscard]] TensorOptions dtype(caffe2::TypeMeta type) const { return dtype(type.toScalarType()); }
    template <class T>
    [[nodiscard]] TensorOptions dtype() const {
        return dtype(CppTypeToScalarType<T>::value);
    }
    template <class First, class... Rest, class = std::enable_if_t<std::is_constructible_v<Device, First, Rest...>>>
    [[nodiscard]] TensorOptions device(First&& first, Rest&&... rest) const {
        return device(std::optional<Device>(std::in_place, first, rest...));
    }
    [[nodiscard]] TensorOptions device_index(DeviceIndex index) const { return device(kCUDA, index); }

    caffe2::TypeMeta dtype() const { return dtype_ ? scalarTypeToTypeMeta(*dtype_) : get_default_dtype(); }
    Device device() const { return device_.value_or(kCPU); }
    DeviceIndex device_index() const { return device().index(); }
    Layout layout() const { return layout_.value_or(kStrided); }
    bool requires_grad() const { return requires_grad_.value_or(false); }
    bool pinned_memory() const { return pinned_memory_.value_or(false); }

    std::optional<ScalarType> scalar_type_opt() const { return dtype_; }
    std::optional<Device> device_opt() const { return device_; }
    std::optional<Layout> layout_opt() const { return layout_; }
    std::optional<bool> pinned_memory_opt() const { return pinned_memory_; }
    std::optional<MemoryFormat> memory_format_opt() const { return memory_format_; }

  private:
    friend class at::Tensor;
    TensorOptions(ScalarType type, Device device, Layout layout) : dtype_(type), device_(device), layout_(layout) {}

    std::optional<ScalarType> dtype_;
    std::optional<Device> device_;
    std::optional<Layout> layout_;
    std::optional<bool> requires_grad_, pinned_memory_;
    std::optional<MemoryFormat> memory_format_;
};

inline TensorOptions dtype(ScalarType type) { return type; }
inline TensorOptions dtype(caffe2::TypeMeta type) { return type; }
template <class T>
TensorOptions dtype() {
    return CppTypeToScalarType<T>::value;
}
inline TensorOptions device(Device device) { return device; }
inline TensorOptions device_index(DeviceIndex index) { return Device(kCUDA, index); }
inline TensorOptions layout(Layout layout) { return layout; }
inline TensorOptions memory_format(MemoryFormat format) { return format; }
inline TensorOptions requires_grad(bool wanted = true) { return TensorOptions().requires_grad(wanted); }

}  // namespace c10

namespace torch {

using namespace at;

using Dtype = ScalarType;
constexpr Dtype kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr Dtype kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr Dtype kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong;
constexpr Dtype kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;

}  // namespace torch
