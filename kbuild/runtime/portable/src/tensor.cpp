// The members of `at::Tensor` that are not plain operators.
#include "internal.h"

kb::portable::Epoch kb::portable::shape_epoch{1};

void kb::portable::forget_shapes() {
    __atomic_add_fetch(reinterpret_cast<uint64_t*>(&shape_epoch), 1, __ATOMIC_RELAXED);
}

namespace at {

using namespace kb::portable;

Tensor::Tensor(const Tensor& other) {
    if (other.handle_) expect(aoti_torch_new_tensor_handle, other.handle_, &handle_);
}

void Tensor::reset() noexcept {
    if (handle_) aoti_torch_delete_tensor_object(release_handle());
}

Tensor& Tensor::operator=(const Tensor& other) && { return copy_(other); }
Tensor& Tensor::operator=(Tensor&& other) && { return copy_(other); }
Tensor& Tensor::operator=(const Scalar& value) && { return fill_(value); }

bool Tensor::is_same(const Tensor& other) const {
    return in_python([&] { return cast_tensor(*this).is(cast_tensor(other)); });
}

// Threads that share a tensor may get here together, and then store the same values.
void Tensor::fetch_shape() const {
    Epoch epoch = shape_epoch;
    static const int64_t undefined_size = 0;
    int64_t *sizes = const_cast<int64_t*>(&undefined_size), rank = 1, numel = 0;
    if (handle_) {
        require(aoti_torch_get_sizes, handle_, &sizes);
        expect(aoti_torch_get_dim, handle_, &rank);
        expect(aoti_torch_get_numel, handle_, &numel);
    }
    sizes_ = sizes;
    rank_ = rank;
    numel_ = numel;
    __atomic_store(&epoch_, &epoch, __ATOMIC_RELEASE);
}

IntArrayRef Tensor::strides() const {
    TORCH_CHECK(handle_, "strides() called on an undefined Tensor");
    int64_t* strides;
    require(aoti_torch_get_strides, handle_, &strides);
    return IntArrayRef(strides, sizes().size());
}

int64_t Tensor::storage_offset() const {
    int64_t offset = 0;
    if (handle_) require(aoti_torch_get_storage_offset, handle_, &offset);
    return offset;
}

// The dimensions of a channels-last tensor, from the innermost out; none if it has another rank than the format's.
static IntArrayRef channels_last_order(MemoryFormat format, int64_t rank) {
    static const int64_t planar[] = {1, 3, 2, 0}, volumetric[] = {1, 4, 3, 2, 0};
    if (format == MemoryFormat::ChannelsLast && rank == 4) return planar;
    if (format == MemoryFormat::ChannelsLast3d && rank == 5) return volumetric;
    return {};
}

static bool is_dense_in_order(const Tensor& tensor, IntArrayRef order) {
    int64_t expected = 1;
    for (int64_t dim : order) {
        if (tensor.size(dim) != 1 && tensor.stride(dim) != expected) return false;
        expected *= tensor.size(dim);
    }
    return true;
}

bool Tensor::is_contiguous(MemoryFormat format) const {
    if (format == MemoryFormat::ChannelsLast || format == MemoryFormat::ChannelsLast3d) {
        IntArrayRef order = channels_last_order(format, dim());
        return !order.empty() && is_dense_in_order(*this, order);
    }
    bool answer = true;
    if (handle_) require(aoti_torch_is_contiguous, handle_, &answer);
    return answer;
}

bool Tensor::is_non_overlapping_and_dense() const {
    if (is_contiguous()) return true;
    // Each dimension longer than one must step over exactly those with smaller strides.
    for (int64_t outer = 0; outer < dim(); outer++) {
        int64_t expected = 1;
        for (int64_t inner = 0; inner < dim(); inner++) {
            if (std::pair(stride(inner), inner) < std::pair(stride(outer), outer)) expected *= size(inner);
        }
        if (size(outer) > 1 && stride(outer) != expected) return false;
    }
    return true;
}

MemoryFormat Tensor::suggest_memory_format() const {
    MemoryFormat format = dim() == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
    IntArrayRef order = channels_last_order(format, dim());
    if (order.empty() || layout() != kStrided || stride(1) == 0) return MemoryFormat::Contiguous;
    int64_t least = stride(1);
    for (int64_t dim : order) {
        // Where the channels and all the inner sizes are one, the strides fit both formats.
        bool is_ambiguous = dim == 0 && least == stride(1);
        if (size(dim) == 0 || stride(dim) < least || is_ambiguous) return MemoryFormat::Contiguous;
        least = stride(dim) * size(dim);
    }
    return format;
}

// The stable ABI's codes for dtypes, layouts and devices are the enums' values, which saved files also hold.
ScalarType Tensor::scalar_type() const {
    int32_t code = static_cast<int32_t>(ScalarType::Undefined);
    if (handle_) expect(aoti_torch_get_dtype, handle_, &code);
    return static_cast<ScalarType>(code);
}

Device Tensor::device() const {
    TORCH_CHECK(handle_, "tensor does not have a device");
    int32_t type, index;
    expect(aoti_torch_get_device_type, handle_, &type);
    expect(aoti_torch_get_device_index, handle_, &index);
    return Device(static_cast<DeviceType>(type), static_cast<DeviceIndex>(index));
}

Layout Tensor::layout() const {
    int32_t code = static_cast<int32_t>(kStrided);
    if (handle_) expect(aoti_torch_get_layout, handle_, &code);
    return static_cast<Layout>(code);
}

TensorOptions Tensor::options() const { return TensorOptions(scalar_type(), device(), layout()); }

void* Tensor::mutable_data_ptr() const {
    TORCH_CHECK(handle_, "Cannot access data pointer of Tensor that doesn't have storage");
    void* data;
    require(torch_get_mutable_data_ptr, handle_, &data);
    return data;
}

const void* Tensor::const_data_ptr() const {
    TORCH_CHECK(handle_, "Cannot access data pointer of Tensor that doesn't have storage");
    const void* data;
    require(torch_get_const_data_ptr, handle_, &data);
    return data;
}

void Tensor::require_type(ScalarType type) const {
    ScalarType own = scalar_type();
    TORCH_CHECK(own == type || toUnderlying(own) == type, "expected scalar type ", type, " but found ", own);
}

void Tensor::require_rank(size_t rank) const {
    TORCH_CHECK(sizes().size() == rank, "TensorAccessor expected ", rank, " dims but tensor has ", dim());
}

Scalar Tensor::item() const {
    ScalarType type = scalar_type();
    if (numel() == 1 && (is_cpu() || is_cuda())) {
        double real;
        int64_t integer;
        if (isFloatingType(type) && attempt(aoti_torch_item_float64, handle_, &real)) return real;
        if (isIntegralType(type, true) && type != kUInt64 && attempt(aoti_torch_item_int64, handle_, &integer))
            return type == kBool ? Scalar(integer != 0) : Scalar(integer);
    }
    return in_python([&] { return bridge("item")(*this).cast<Scalar>(); });
}

// Does to a tensor what Python does, but out of the sight of `__torch_function__`, as libtorch would.
template <class Result, class... Values>
static Result use(const Tensor& tensor, const char* member, const Values&... values) {
    return in_python([&] { return bridge("use_member")(tensor, member, values...).template cast<Result>(); });
}

using OptionalTensor = std::optional<Tensor>;

bool Tensor::requires_grad() const { return handle_ && use<bool>(*this, "requires_grad"); }
bool Tensor::is_leaf() const { return !handle_ || use<bool>(*this, "is_leaf"); }
Tensor Tensor::grad() const { return use<OptionalTensor>(*this, "grad").value_or(Tensor()); }
Tensor Tensor::data() const { return use<Tensor>(*this, "data"); }

const Tensor& Tensor::set_requires_grad(bool wanted) const {
    TORCH_CHECK(handle_, "cannot call set_requires_grad() on undefined tensor");
    require(torch_set_requires_grad, handle_, wanted);
    return *this;
}

const Tensor& Tensor::requires_grad_(bool wanted) const {
    use<Tensor>(*this, "requires_grad_", wanted);
    return *this;
}

void Tensor::backward(const Tensor& gradient, std::optional<bool> retain_graph, bool create_graph) const {
    use<OptionalTensor>(*this, "backward", gradient, retain_graph, create_graph);
}

Tensor Tensor::contiguous(MemoryFormat format) const {
    static Operator op{"contiguous", "self * memory_format", 1};
    return is_contiguous(format) ? *this : Calls::run<Tensor>(op, *this, format);
}

Tensor Tensor::cpu() const { return to(options().device(kCPU)); }
Tensor Tensor::cuda() const { return to(options().device(kCUDA)); }
Tensor Tensor::toType(ScalarType type) const { return to(options().dtype(type)); }

Tensor Tensor::to(caffe2::TypeMeta type, bool non_blocking, bool copy) const {
    return to(type.toScalarType(), non_blocking, copy);
}

Tensor Tensor::to(Device device, caffe2::TypeMeta type, bool non_blocking, bool copy) const {
    return to(device, type.toScalarType(), non_blocking, copy);
}

MaybeOwned<Tensor> Tensor::expect_contiguous(MemoryFormat format) const {
    return MaybeOwned<Tensor>::owned(contiguous(format));
}

Tensor Tensor::operator[](int64_t index) const { return select(0, index); }

Tensor Tensor::operator[](const Tensor& index) const {
    TORCH_CHECK_INDEX(index.defined() && index.dim() == 0, "Can only index with tensors that are scalars (zero-dim)");
    Scalar position = index.item();
    TORCH_CHECK_INDEX(position.isIntegral(false), "Can only index tensors with integral scalars");
    return select(0, position.toLong());
}

static py::object subscript(const indexing::TensorIndex& index) {
    using Kind = indexing::TensorIndex::Kind;
    const auto& bounds = index.slice.bounds;
    switch (index.kind) {
        case Kind::None: return py::none();
        case Kind::Ellipsis: return py::reinterpret_borrow<py::object>(Py_Ellipsis);
        case Kind::Integer: return py::int_(index.integer);
        case Kind::Boolean: return py::bool_(index.integer != 0);
        case Kind::Slice:
            return py::handle(reinterpret_cast<PyObject*>(&PySlice_Type))(bounds[0], bounds[1], bounds[2]);
        default: return cast_tensor(index.tensor);
    }
}

template <class... Values>
static Tensor with_subscripts(const Tensor& tensor, const char* member, ArrayRef<indexing::TensorIndex> indices,
                              const Values&... values) {
    TORCH_CHECK(!indices.empty(), "Passing an empty index list to Tensor::index() is not valid syntax");
    return in_python([&] {
        py::list subscripts;
        for (const auto& index : indices) subscripts.append(subscript(index));
        return use<OptionalTensor>(tensor, member, py::tuple(subscripts), values...).value_or(Tensor());
    });
}

Tensor Tensor::index(ArrayRef<indexing::TensorIndex> indices) const {
    return with_subscripts(*this, "__getitem__", indices);
}

Tensor& Tensor::index_put_(ArrayRef<indexing::TensorIndex> indices, const Tensor& values) const {
    with_subscripts(*this, "__setitem__", indices, values);
    return const_cast<Tensor&>(*this);
}

Tensor& Tensor::index_put_(ArrayRef<indexing::TensorIndex> indices, const Scalar& value) const {
    with_subscripts(*this, "__setitem__", indices, value);
    return const_cast<Tensor&>(*this);
}

Tensor filled_like(const Tensor& tensor, const Scalar& value) {
    return empty_like(tensor, {}, MemoryFormat::Preserve).fill_(value);
}

}  // namespace at
