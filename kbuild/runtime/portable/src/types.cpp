// Dtypes, devices and scalars.
#include "internal.h"

namespace c10 {

using namespace kb::portable;

int64_t maybe_wrap_dim(int64_t dim, int64_t rank, bool wrap_scalar) {
    TORCH_CHECK_INDEX(rank > 0 || wrap_scalar, "Dimension specified as ", dim, " but tensor has no dimensions");
    rank = std::max<int64_t>(rank, 1);
    TORCH_CHECK_INDEX(-rank <= dim && dim < rank, "Dimension out of range (expected to be in range of [", -rank, ", ",
                      rank - 1, "], but got ", dim, ")");
    return dim < 0 ? dim + rank : dim;
}

static const char* cpp_name_of(ScalarType type) {
    switch (type) {
#define KB_NAME_OF(cpp_type, name) \
    case ScalarType::name: return #cpp_type;
        AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(KB_NAME_OF)
        default: return "nullptr (uninitialized)";
    }
}

size_t elementSize(ScalarType type) {
    switch (type) {
#define KB_SIZE_OF(cpp_type, name) \
    case ScalarType::name: return sizeof(cpp_type);
        AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(KB_SIZE_OF)
        default: AT_ERROR("Unknown ScalarType");
    }
}

bool isFloatingType(ScalarType type) {
    return type == kDouble || type == kHalf || type == kBFloat16 || !strncmp(toString(type), "Float", 5);
}

bool isIntegralType(ScalarType type, bool include_bool) {
    return type <= kLong || type == kUInt16 || type == kUInt32 || type == kUInt64 || (include_bool && type == kBool);
}

bool isComplexType(ScalarType type) { return strstr(toString(type), "Complex"); }

ScalarType promoteTypes(ScalarType left, ScalarType right) { return at::promote_types(left, right); }

ScalarType get_default_dtype_as_scalartype() { return at::empty({0}, kMeta).scalar_type(); }

std::string DeviceTypeName(DeviceType type, bool lower_case) {
    if (type == kCPU) return lower_case ? "cpu" : "CPU";
    if (type == kCUDA) return lower_case ? "cuda" : "CUDA";
    return in_python([&] { return bridge("device_type_name")(int(type), lower_case).cast<std::string>(); });
}

std::ostream& operator<<(std::ostream& out, Layout layout) {
    static const char* const names[] = {"Strided",   "Sparse",    "SparseCsr", "Mkldnn",
                                        "SparseCsc", "SparseBsr", "SparseBsc", "Jagged"};
    return out << names[static_cast<size_t>(layout) % std::size(names)];
}

std::ostream& operator<<(std::ostream& out, MemoryFormat format) {
    static const char* const names[] = {"Contiguous", "Preserve", "ChannelsLast", "ChannelsLast3d"};
    return out << names[static_cast<size_t>(format) % std::size(names)];
}

Device::Device(const std::string& name) {
    uint32_t type;
    int32_t index;
    require(torch_parse_device_string, name.c_str(), &type, &index);
    type_ = static_cast<DeviceType>(type);
    index_ = static_cast<DeviceIndex>(index);
}

std::string Device::str() const {
    return DeviceTypeName(type_, true) + (has_index() ? ":" + std::to_string(index_) : "");
}

double Scalar::real_part() const {
    if (type_ == kUInt64) return static_cast<double>(static_cast<uint64_t>(integer_));
    return isIntegral(true) ? static_cast<double>(integer_) : real_;
}

void Scalar::require_range(ScalarType target, double lowest, double highest) const {
    double value = real_part();
    bool fits = lowest <= value && value <= highest;
    if (isFloatingType(target)) {
        fits |= !std::isfinite(value);
    } else if (type_ == kUInt64) {
        fits = target == kUInt64;
    } else if (type_ == kLong && lowest == 0) {
        fits = std::abs(value) <= highest;  // a negative integer wraps around
    }
    if (fits && !imaginary_) return;
    AT_ERROR("value cannot be converted to type ", cpp_name_of(target), " without overflow");
}

Scalar Scalar::operator-() const {
    TORCH_CHECK(!isBoolean(), "torch boolean negative, the `-` operator, is not supported.");
    Scalar negated = *this;
    negated.integer_ = static_cast<int64_t>(-static_cast<uint64_t>(integer_));
    if (!isIntegral(false)) negated.real_ = -real_;
    if (isComplex()) negated.imaginary_ = -imaginary_;
    return negated;
}

std::ostream& operator<<(std::ostream& out, const Scalar& value) {
    if (value.isBoolean()) return out << (value.integer_ ? "true" : "false");
    if (value.isComplex()) return out << '(' << value.real_ << ',' << value.imaginary_ << ')';
    if (value.type_ == kUInt64) return out << static_cast<uint64_t>(value.integer_);
    return value.isFloatingPoint() ? out << value.real_ : out << value.integer_;
}

}  // namespace c10

std::string_view caffe2::TypeMeta::name() const {
    switch (type_) {  // as gcc spells them
        case kByte: return "unsigned char";
        case kChar: return "signed char";
        case kShort: return "short int";
        case kLong: return "long int";
        case kUInt16: return "short unsigned int";
        case kUInt32: return "unsigned int";
        case kUInt64: return "long unsigned int";
        default: return c10::cpp_name_of(type_);
    }
}
