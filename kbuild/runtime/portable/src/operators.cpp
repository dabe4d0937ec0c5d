// Calls torch's operators.
//
// A call goes through the stable ABI's dispatcher if it can. It goes through Python's `torch.ops` if it has a Scalar,
// which that ABI cannot pass; if the running torch has another schema for it; or if it failed, since only Python gives
// the exception with its type. A dispatch mode must see even a failing call once, so its calls go there at once.
#include "internal.h"

namespace kb::portable {

using Kind = Argument::Kind;

// Boxed values.

Boxed box_optional(Boxed value) {
    // Before 2.13, torch took the box to come from `new`.
    static auto* const allocate = find_in_torch<AOTITorchError(Boxed**)>("torch_new_stable_ivalue");
    Boxed* place = allocate ? nullptr : new Boxed;
    if (allocate) require(allocate, &place);
    *place = value;
    return reinterpret_cast<Boxed>(place);
}

Boxed unbox_optional(Boxed optional) {
    static auto* const release = find_in_torch<AOTITorchError(Boxed*)>("torch_delete_stable_ivalue");
    auto* place = reinterpret_cast<Boxed*>(optional);
    Boxed value = *place;
    if (release) {
        release(place);
    } else {
        delete place;
    }
    return value;
}

template <class Item>
static Boxed box_each(size_t count, Item item) {
    StableListHandle list;
    require(torch_new_list_reserve_size, count, &list);
    for (size_t i = 0; i < count; i++) torch_list_push_back(list, item(i));
    return reinterpret_cast<Boxed>(list);
}

Boxed box_list(const std::vector<Boxed>& items) {
    return box_each(items.size(), [&](size_t i) { return items[i]; });
}

std::vector<Boxed> unbox_list(Boxed boxed) {
    auto list = reinterpret_cast<StableListHandle>(boxed);
    size_t count = 0;
    torch_list_size(list, &count);
    std::vector<Boxed> items(count);
    for (size_t i = 0; i < count; i++) torch_list_get_item(list, i, &items[i]);
    torch_delete_list(list);
    return items;
}

std::string unbox_text(Boxed boxed) {
    auto handle = reinterpret_cast<StringHandle>(boxed);
    const char* data = "";
    size_t length = 0;
    torch_string_c_str(handle, &data);
    torch_string_length(handle, &length);
    std::string text(data, length);
    torch_delete_string(handle);
    return text;
}

at::Tensor unbox_tensor(Boxed boxed) {
    at::Tensor tensor = at::Tensor::adopt_handle(reinterpret_cast<AtenTensorHandle>(boxed));
    bool is_defined = false;
    if (boxed) aoti_torch_is_defined(tensor.handle(), &is_defined);
    if (!is_defined) tensor.reset();
    return tensor;
}

static Boxed box_tensor(at::Tensor tensor) {
    AtenTensorHandle handle = tensor.release_handle();
    if (!handle) require(aoti_torch_new_uninitialized_tensor, &handle);
    return reinterpret_cast<Boxed>(handle);
}

template <class T>
static const T* pointee(const Argument& argument) {
    return static_cast<const T*>(argument.data);
}

static Boxed box_value(const Argument& argument) {
    StringHandle text;
    switch (argument.kind) {
        case Kind::Tensor: return box_tensor(*pointee<at::Tensor>(argument));
        case Kind::Tensors:
            return box_each(argument.bits, [&](size_t i) { return box_tensor(pointee<at::Tensor>(argument)[i]); });
        case Kind::Ints:
        case Kind::Floats:
            return box_each(argument.bits, [&](size_t i) {
                Boxed bits;
                memcpy(&bits, pointee<char>(argument) + i * sizeof bits, sizeof bits);
                return bits;
            });
        case Kind::Text:
            require(torch_new_string_handle, pointee<char>(argument), argument.bits, &text);
            return reinterpret_cast<Boxed>(text);
        default: return argument.bits;
    }
}

Boxed box(const Argument& argument) {
    if (argument.kind == Kind::None) return 0;
    return argument.is_optional ? box_optional(box_value(argument)) : box_value(argument);
}

std::string numbered(std::initializer_list<std::string> types) {
    std::string text;
    size_t position = 0;
    for (const std::string& type : types) {
        text += (position ? ", " : "") + type + " _" + std::to_string(position);
        position++;
    }
    return text;
}

// Who is looking. These names of libtorch's are private, and without them every call is taken to be watched.

static std::atomic<uint64_t> harmless_keys;  // set with the first route

bool is_traced() {
    static thread_local const uint64_t* const switched_keys =
        static_cast<uint64_t*>(find_in_torch("_ZN3c104impl26raw_local_dispatch_key_setE"));
    return !switched_keys || (*switched_keys & ~harmless_keys);
}

// Whether a profiler would see a shortcut's operators, or torch would fill the memory that it hands out.
static bool shortcuts_would_show() {
    static auto* const has_callbacks = find_in_torch<bool()>("_ZN2at12hasCallbacksEv");
    static auto* const context = find_in_torch<void*()>("_ZN2at13globalContextEv");
    static auto* const is_deterministic = find_in_torch<bool(void*)>("_ZNK2at7Context23deterministicAlgorithmsEv");
    return !has_callbacks || !context || !is_deterministic || has_callbacks() || is_deterministic(context());
}

// Shortcuts for the commonest operators. Each returns false to leave the call to the dispatcher.

using Shortcut = bool(const Argument* arguments, Boxed* results);

void fill_contiguous_strides(c10::IntArrayRef sizes, int64_t* strides) {
    int64_t stride = 1;
    for (size_t dim = sizes.size(); dim-- > 0; stride *= std::max<int64_t>(sizes[dim], 1)) strides[dim] = stride;
}

// The four arguments that a TensorOptions becomes.
struct Options {
    explicit Options(const Argument* arguments)
        : dtype(static_cast<int32_t>(arguments[0].bits)),
          device(Boxing<c10::Device>::take(arguments[2].bits)),
          is_plain(arguments[0].kind != Kind::None && !arguments[1].bits && !arguments[3].bits) {}

    int32_t dtype;
    c10::Device device;  // the CPU if none is given
    bool is_plain;       // it names a dtype, and is strided and not pinned
};

static bool allocate(c10::IntArrayRef sizes, int32_t dtype, c10::Device device, Boxed* result) {
    int64_t strides[8];
    if (sizes.size() > std::size(strides)) return false;
    fill_contiguous_strides(sizes, strides);
    return attempt(aoti_torch_empty_strided, sizes.size(), sizes.data(), strides, dtype,
                   static_cast<int32_t>(device.type()), device.index(), reinterpret_cast<AtenTensorHandle*>(result));
}

static bool quick_empty(const Argument* arguments, Boxed* results) {
    Options options(arguments + 1);
    c10::IntArrayRef sizes(pointee<int64_t>(arguments[0]), arguments[0].bits);
    return options.is_plain && !arguments[5].bits && allocate(sizes, options.dtype, options.device, results);
}

// Whether a double holds it exactly.
static bool is_double(const c10::Scalar& value) {
    return value.isFloatingPoint() || (!value.isComplex() && std::abs(value.toDouble()) < 0x1p53);
}

static bool quick_full(const Argument* arguments, Boxed* results) {
    const c10::Scalar& value = *pointee<c10::Scalar>(arguments[1]);
    Options options(arguments + 2);
    int32_t device_type = static_cast<int32_t>(options.device.type());
    return options.is_plain && is_double(value) &&
           attempt(aoti_torch_aten_full, pointee<int64_t>(arguments[0]), arguments[0].bits, value.toDouble(),
                   &options.dtype, nullptr, &device_type, options.device.index(), nullptr,
                   reinterpret_cast<AtenTensorHandle*>(results));
}

// As in libtorch, this is `empty` and then `zero_`. That takes less time than boxing the arguments of `zeros`.
static bool quick_zeros(const Argument* arguments, Boxed* results) {
    Options options(arguments + 1);
    c10::IntArrayRef sizes(pointee<int64_t>(arguments[0]), arguments[0].bits);
    if (!options.is_plain || !allocate(sizes, options.dtype, options.device, results)) return false;
    auto made = reinterpret_cast<AtenTensorHandle>(results[0]);
    if (attempt(aoti_torch_zero_, made)) return true;
    aoti_torch_delete_tensor_object(made);
    return false;
}

static bool quick_fill(const Argument* arguments, Boxed* results) {
    const at::Tensor& tensor = *pointee<at::Tensor>(arguments[0]);
    const c10::Scalar& value = *pointee<c10::Scalar>(arguments[1]);
    results[0] = 0;
    return tensor.defined() && is_double(value) &&
           attempt(aoti_torch_aten_fill__Scalar, tensor.handle(), value.toDouble());
}

static Shortcut* shortcut_for(std::string_view name) {
    if (name == "empty.memory_format") return quick_empty;
    if (name == "zeros") return quick_zeros;
    if (name == "full") return quick_full;
    if (name == "fill_.Scalar") return quick_fill;
    return nullptr;
}

// The two general ways.

struct Route {
    std::string name, overload;
    PyObject* in_python;
    bool has_same_schema, writes;
    Shortcut* shortcut;
};

static const Route& route_of(Operator& op) {
    if (const Route* known = __atomic_load_n(&op.route, __ATOMIC_ACQUIRE)) return *known;
    auto route = std::make_unique<Route>();
    std::string_view whole = op.name, name = whole.substr(0, whole.find('.'));
    route->name = "aten::" + std::string(name);
    route->overload = whole.substr(std::min(name.size() + 1, whole.size()));
    route->writes = name.back() == '_' || route->overload.find("out") != std::string::npos || op.result_count != 1;
    route->shortcut = shortcut_for(whole);
    in_python([&] {
        py::object found = bridge("find_operator")(name, route->overload, op.parameters, op.result_count);
        route->in_python = py::object(found[0]).release().ptr();
        route->has_same_schema = found[1].cast<bool>();
        harmless_keys = bridge("HARMLESS_KEYS").cast<uint64_t>();
    });
    __atomic_store_n(&op.route, route.get(), __ATOMIC_RELEASE);
    return *route.release();
}

static py::object to_python(const Argument& argument) {
    auto code = static_cast<int8_t>(argument.bits);
    py::list items;
    switch (argument.kind) {
        case Kind::None: return py::none();
        case Kind::Tensor: return cast_tensor(*pointee<at::Tensor>(argument));
        case Kind::Int: return py::int_(static_cast<int64_t>(argument.bits));
        case Kind::Float: return py::float_(unbox_float(argument.bits));
        case Kind::Bool: return py::bool_(argument.bits != 0);
        case Kind::Scalar: return cast_scalar(*pointee<c10::Scalar>(argument));
        case Kind::Dtype: return cast_constant("dtype", code);
        case Kind::Layout: return cast_constant("layout", code);
        case Kind::Format: return cast_constant("memory_format", code);
        case Kind::Device: return cast_device(Boxing<c10::Device>::take(argument.bits));
        case Kind::Text: return py::cast(std::string_view(pointee<char>(argument), argument.bits));
        default: break;
    }
    for (size_t i = 0; i < argument.bits; i++) {
        if (argument.kind == Kind::Ints) items.append(pointee<int64_t>(argument)[i]);
        if (argument.kind == Kind::Floats) items.append(pointee<double>(argument)[i]);
        if (argument.kind == Kind::Tensors) items.append(pointee<at::Tensor>(argument)[i]);
    }
    return std::move(items);
}

static Boxed box_python(py::handle value) {
    at::Tensor tensor;
    int8_t dtype;
    if (value.is_none() || load_tensor(value.ptr(), tensor)) return box_tensor(std::move(tensor));
    if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
    if (PyFloat_Check(value.ptr())) return Argument(value.cast<double>()).bits;
    if (load_constant(value.ptr(), "dtype", dtype)) return dtype;
    std::vector<Boxed> items;
    for (py::handle item : value) items.push_back(box_python(item));
    return box_list(items);
}

static void call_in_python(const Operator& op, const Route& route, const Argument* arguments, size_t count,
                           Boxed* results) {
    in_python([&] {
        PyErr_Clear();  // a tensor subclass that raised in the first attempt may have left its exception
        py::tuple values(count);
        for (size_t i = 0; i < count; i++) PyTuple_SetItem(values.ptr(), i, to_python(arguments[i]).release().ptr());
        py::object result = py::detail::own(PyObject_Call(route.in_python, values.ptr(), nullptr));
        if (op.result_count == 1) results[0] = box_python(result);
        for (int i = 0; op.result_count > 1 && i < op.result_count; i++) results[i] = box_python(result[i].ptr());
    });
}

static bool call_dispatcher(const Operator& op, const Route& route, const Argument* arguments, size_t count,
                            Boxed* results) {
    Boxed stack[32];
    if (!route.has_same_schema || count > std::size(stack)) return false;
    for (size_t i = 0; i < count; i++) {
        if (arguments[i].kind == Kind::Scalar) return false;
    }
    for (size_t i = 0; i < count; i++) stack[i] = box(arguments[i]);
    if (!attempt(torch_call_dispatcher, route.name.c_str(), route.overload.c_str(), stack, TORCH_ABI_VERSION))
        return false;
    std::copy_n(stack, op.result_count, results);
    return true;
}

void call(Operator& op, const Argument* arguments, size_t count, Boxed* results) {
    const Route& route = route_of(op);
    bool is_plain = !is_traced();
    if (is_plain && route.shortcut && !shortcuts_would_show() && route.shortcut(arguments, results)) return;
    if (!is_plain || !call_dispatcher(op, route, arguments, count, results))
        call_in_python(op, route, arguments, count, results);
    if (route.writes) forget_shapes();
}

}  // namespace kb::portable
