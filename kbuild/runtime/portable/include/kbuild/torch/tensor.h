// `at::Tensor`, over a handle of torch's stable ABI.
#pragma once

#include <kbuild/torch/accessors.h>
#include <kbuild/torch/calls.h>

namespace kb::portable {

// Goes up whenever a tensor's shape may have changed: at each call from Python, and at each operator that writes.
// It has a type of its own, so that a compiler knows that no store to a tensor's elements changes it.
enum class Epoch : uint64_t { Never };
extern __attribute__((visibility("hidden"))) Epoch shape_epoch;

void forget_shapes();

}  // namespace kb::portable

namespace at {

namespace indexing {
struct TensorIndex;
}

// What the old `tensor.type()` returns.
class DeprecatedTypeProperties {
  public:
    DeprecatedTypeProperties(DeviceType device, ScalarType type) : device_(device), type_(type) {}
    ScalarType scalarType() const { return type_; }
    caffe2::TypeMeta typeMeta() const { return scalarTypeToTypeMeta(type_); }
    DeviceType device_type() const { return device_; }
    bool is_cuda() const { return device_ == kCUDA; }
    TensorOptions options(DeviceIndex index = -1) const { return TensorOptions(type_).device(device_, index); }
    operator TensorOptions() const { return options(); }
    std::string toString() const { return str(device_ == kMeta ? "Meta" : DeviceTypeName(device_), type_, "Type"); }

    bool operator==(const DeprecatedTypeProperties& other) const {
        return device_ == other.device_ && type_ == other.type_;
    }
    bool operator!=(const DeprecatedTypeProperties& other) const { return !(*this == other); }
    friend std::ostream& operator<<(std::ostream& out, const DeprecatedTypeProperties& type) {
        return out << type.toString();
    }

  private:
    DeviceType device_;
    ScalarType type_;
};

class Tensor {
  public:
    Tensor() {}
    Tensor(const Tensor& other);
    Tensor(Tensor&& other) noexcept : handle_(other.release_handle()) {}
    ~Tensor() { reset(); }

    // The tensor owns the handle, which must be of a defined tensor.
    static Tensor adopt_handle(AtenTensorOpaque* handle) {
        Tensor tensor;
        tensor.handle_ = handle;
        return tensor;
    }
    AtenTensorOpaque* handle() const { return handle_; }
    AtenTensorOpaque* release_handle() noexcept {
        AtenTensorOpaque* handle = handle_;
        handle_ = nullptr;
        epoch_ = kb::portable::Epoch::Never;
        return handle;
    }

    Tensor& operator=(const Tensor& other) & { return *this = Tensor(other); }
    Tensor& operator=(Tensor&& other) & noexcept {
        AtenTensorOpaque* handle = other.release_handle();
        reset();
        handle_ = handle;
        return *this;
    }
    // Assigning to a temporary, as in `matrix[0] = row`, writes to its elements.
    Tensor& operator=(const Tensor& other) &&;
    Tensor& operator=(Tensor&& other) &&;
    Tensor& operator=(const Scalar& value) &&;

    bool defined() const { return handle_ != nullptr; }
    void reset() noexcept;
    bool is_same(const Tensor& other) const;

    IntArrayRef sizes() const {
        read_shape();
        return IntArrayRef(sizes_, static_cast<size_t>(rank_));
    }
    int64_t dim() const { return static_cast<int64_t>(sizes().size()); }
    int64_t ndimension() const { return dim(); }
    int64_t numel() const {
        read_shape();
        return numel_;
    }
    int64_t size(int64_t dim) const { return element_of(sizes(), dim); }
    IntArrayRef strides() const;
    int64_t stride(int64_t dim) const { return element_of(strides(), dim); }
    int64_t storage_offset() const;
    bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
    bool is_non_overlapping_and_dense() const;
    MemoryFormat suggest_memory_format() const;

    ScalarType scalar_type() const;
    caffe2::TypeMeta dtype() const { return scalarTypeToTypeMeta(scalar_type()); }
    int64_t element_size() const { return static_cast<int64_t>(itemsize()); }
    size_t itemsize() const { return elementSize(scalar_type()); }
    size_t nbytes() const { return numel() * itemsize(); }
    bool is_floating_point() const { return isFloatingType(scalar_type()); }
    bool is_complex() const { return isComplexType(scalar_type()); }

    Device device() const;
    DeviceIndex get_device() const { return device().index(); }
    bool is_cpu() const { return defined() && device().is_cpu(); }
    bool is_cuda() const { return defined() && device().is_cuda(); }
    bool is_meta() const { return defined() && device().is_meta(); }
    bool is_mps() const { return defined() && device().is_mps(); }
    bool is_xpu() const { return defined() && device().is_xpu(); }
    Layout layout() const;
    bool is_sparse() const { return layout() == kSparse; }
    TensorOptions options() const;
    DeprecatedTypeProperties type() const { return {device().type(), scalar_type()}; }
    std::string toString() const { return defined() ? type().toString() : "UndefinedType"; }

    void* data_ptr() const { return mutable_data_ptr(); }
    void* mutable_data_ptr() const;
    const void* const_data_ptr() const;
    template <class T>
    T* mutable_data_ptr() const {
        require_type(CppTypeToScalarType<std::remove_const_t<T>>::value);
        return static_cast<T*>(mutable_data_ptr());
    }
    template <class T>
    const T* const_data_ptr() const {
        require_type(CppTypeToScalarType<std::remove_const_t<T>>::value);
        return static_cast<const T*>(const_data_ptr());
    }
    template <class T>
    T* data_ptr() const {
        if constexpr (std::is_const_v<T>) {
            return const_data_ptr<T>();
        } else {
            return mutable_data_ptr<T>();
        }
    }
    template <class T>
    T* data() const {
        return data_ptr<T>();
    }

    Scalar item() const;
    template <class T>
    T item() const {
        return item().to<T>();
    }

    // An accessor points into the tensor's own sizes and strides, so a temporary gives none.
    template <class T, size_t N>
    TensorAccessor<T, N> accessor() const& {
        require_rank(N);
        return TensorAccessor<T, N>(data_ptr<T>(), sizes().data(), strides().data());
    }
    template <class T, size_t N>
    TensorAccessor<T, N> accessor() && = delete;
    template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
    GenericPackedTensorAccessor<T, N, Traits, Index> generic_packed_accessor() const {
        require_rank(N);
        return GenericPackedTensorAccessor<T, N, Traits, Index>(data_ptr<T>(), sizes().data(), strides().data());
    }
    template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
    GenericPackedTensorAccessor<T, N, Traits, Index> packed_accessor() const {
        return generic_packed_accessor<T, N, Traits, Index>();
    }
    template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
    PackedTensorAccessor32<T, N, Traits> packed_accessor32() const {
        TORCH_CHECK(numel() <= INT32_MAX, "numel needs to be smaller than int32_t max; use packed_accessor64");
        return generic_packed_accessor<T, N, Traits, int32_t>();
    }
    template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
    PackedTensorAccessor64<T, N, Traits> packed_accessor64() const {
        return generic_packed_accessor<T, N, Traits, int64_t>();
    }

    bool requires_grad() const;
    const Tensor& set_requires_grad(bool wanted) const;
    const Tensor& requires_grad_(bool wanted = true) const;
    bool is_leaf() const;
    Tensor grad() const;
    Tensor data() const;
    void backward(const Tensor& gradient = {}, std::optional<bool> retain_graph = {}, bool create_graph = false) const;

    Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
    Tensor cpu() const;
    Tensor cuda() const;
    Tensor toType(ScalarType type) const;
    Tensor to(caffe2::TypeMeta type, bool non_blocking = false, bool copy = false) const;
    Tensor to(Device device, caffe2::TypeMeta type, bool non_blocking = false, bool copy = false) const;
    MaybeOwned<Tensor> expect_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;

    Tensor operator[](int64_t index) const;
    Tensor operator[](const Tensor& index) const;
    Tensor index(ArrayRef<indexing::TensorIndex> indices) const;
    Tensor& index_put_(ArrayRef<indexing::TensorIndex> indices, const Tensor& values) const;
    Tensor& index_put_(ArrayRef<indexing::TensorIndex> indices, const Scalar& value) const;

#include <kbuild/generated/methods.h>

#define KB_DEFINE_UNARY(symbol, method)      \
    template <class K = kb::portable::Calls> \
    Tensor operator symbol() const {         \
        return method<K>();                  \
    }
    KB_DEFINE_UNARY(-, neg)
    KB_DEFINE_UNARY(~, bitwise_not)
#undef KB_DEFINE_UNARY
#define KB_DEFINE_UPDATE(symbol, method)           \
    template <class K = kb::portable::Calls>       \
    Tensor& operator symbol(const Tensor& other) { \
        return method<K>(other);                   \
    }                                              \
    template <class K = kb::portable::Calls>       \
    Tensor& operator symbol(const Scalar& other) { \
        return method<K>(other);                   \
    }
    KB_DEFINE_UPDATE(+=, add_)
    KB_DEFINE_UPDATE(-=, sub_)
    KB_DEFINE_UPDATE(*=, mul_)
    KB_DEFINE_UPDATE(/=, div_)
    KB_DEFINE_UPDATE(&=, bitwise_and_)
    KB_DEFINE_UPDATE(|=, bitwise_or_)
    KB_DEFINE_UPDATE(^=, bitwise_xor_)
#undef KB_DEFINE_UPDATE

  private:
    // A loop's condition often calls `numel()` or `size()`, so they must cost no call into libtorch. With plain loads,
    // a compiler takes the test out of the loop; only x86-64 keeps those in order for threads that share a tensor.
    void read_shape() const {
        if (__builtin_expect(epoch_ != kb::portable::shape_epoch, 0)) fetch_shape();
#ifndef __x86_64__
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
#endif
    }
    void fetch_shape() const;
    static int64_t element_of(IntArrayRef values, int64_t dim) {
        if (static_cast<size_t>(dim) < values.size()) return values[dim];
        return values[maybe_wrap_dim(dim, static_cast<int64_t>(values.size()), false)];
    }
    void require_type(ScalarType type) const;
    void require_rank(size_t rank) const;

    AtenTensorOpaque* handle_ = nullptr;   // null if the tensor is undefined
    mutable kb::portable::Epoch epoch_{};  // in which the members below were fetched
    mutable const int64_t* sizes_ = nullptr;
    mutable int64_t rank_ = 0, numel_ = 0;
};

using TensorBase = Tensor;
using ITensorListRef = TensorList;

#define KB_DEFINE_BINARY(symbol, method, reversed)                    \
    template <class K = kb::portable::Calls>                          \
    Tensor operator symbol(const Tensor& left, const Tensor& right) { \
        return left.method<K>(right);                                 \
    }                                                                 \
    template <class K = kb::portable::Calls>                          \
    Tensor operator symbol(const Tensor& left, const Scalar& right) { \
        return left.method<K>(right);                                 \
    }                                                                 \
    template <class K = kb::portable::Calls>                          \
    Tensor operator symbol(const Scalar& left, const Tensor& right) { \
        return reversed;                                              \
    }

// As in libtorch, a number on the left of `-`, `/` or `%` takes the tensor's dtype.
Tensor filled_like(const Tensor& tensor, const Scalar& value);

KB_DEFINE_BINARY(+, add, right.add<K>(left))
KB_DEFINE_BINARY(*, mul, right.mul<K>(left))
KB_DEFINE_BINARY(-, sub, filled_like(right, left).sub_<K>(right))
KB_DEFINE_BINARY(/, div, filled_like(right, left).div_<K>(right))
KB_DEFINE_BINARY(%, remainder, filled_like(right, left).remainder_<K>(right))
KB_DEFINE_BINARY(&, bitwise_and, right.bitwise_and<K>(left))
KB_DEFINE_BINARY(|, bitwise_or, right.bitwise_or<K>(left))
KB_DEFINE_BINARY(^, bitwise_xor, right.bitwise_xor<K>(left))
KB_DEFINE_BINARY(<, lt, right.gt<K>(left))
KB_DEFINE_BINARY(<=, le, right.ge<K>(left))
KB_DEFINE_BINARY(>, gt, right.lt<K>(left))
KB_DEFINE_BINARY(>=, ge, right.le<K>(left))
KB_DEFINE_BINARY(==, eq, right.eq<K>(left))
KB_DEFINE_BINARY(!=, ne, right.ne<K>(left))
#undef KB_DEFINE_BINARY

namespace indexing {

constexpr std::nullopt_t None = std::nullopt;
constexpr struct EllipsisIndexType {
} Ellipsis;

struct Slice {
    Slice(std::optional<int64_t> start = None, std::optional<int64_t> stop = None, std::optional<int64_t> step = None)
        : bounds{start, stop, step} {}
    std::optional<int64_t> bounds[3];
};

struct TensorIndex {
    enum class Kind { None, Ellipsis, Integer, Boolean, Slice, Tensor };

    TensorIndex(std::nullopt_t) : kind(Kind::None) {}
    TensorIndex(EllipsisIndexType) : kind(Kind::Ellipsis) {}
    TensorIndex(const char* text) : kind(Kind::Ellipsis) {
        TORCH_CHECK_VALUE(std::string_view(text) == "...", "Expected \"...\" to represent an ellipsis index");
    }
    template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
    TensorIndex(T value) : kind(std::is_same_v<T, bool> ? Kind::Boolean : Kind::Integer), integer(value) {}
    TensorIndex(Slice slice) : kind(Kind::Slice), slice(slice) {}
    TensorIndex(Tensor tensor) : kind(Kind::Tensor), tensor(std::move(tensor)) {}

    Kind kind;
    int64_t integer = 0;
    Slice slice;
    Tensor tensor;
};

}  // namespace indexing
}  // namespace at

namespace kb::portable {

inline Argument::Argument(const at::TensorList& items) : kind(Kind::Tensors), bits(items.size()), data(items.data()) {}

KB_DEFINE_BOXING(at::Tensor, at::Tensor, "Tensor", unbox_tensor(bits))
#undef KB_DEFINE_BOXING

}  // namespace kb::portable

namespace detail {
inline c10::ScalarType scalar_type(const at::DeprecatedTypeProperties& type) { return type.scalarType(); }
}  // namespace detail
