// Calls of torch's operators, and values as the stable ABI's stack holds them.
#pragma once

#include <kbuild/torch/types.h>

struct AtenTensorOpaque;

namespace at {
using TensorList = ArrayRef<Tensor>;
}  // namespace at

namespace kb::portable {

using Boxed = uint64_t;  // torch's StableIValue, which owns what it points to

inline Boxed box_device(c10::Device device) {
    return Boxed(static_cast<uint32_t>(device.type())) << 32 | static_cast<uint32_t>(int32_t(device.index()));
}

// A view of one argument, which outlives the call.
struct Argument {
    enum class Kind {
        None,
        Tensor,
        Int,
        Float,
        Bool,
        Scalar,
        Dtype,
        Layout,
        Format,
        Device,
        Text,
        Ints,
        Floats,
        Tensors
    };

    Argument(std::nullopt_t) : kind(Kind::None) {}
    Argument(const at::Tensor& tensor) : kind(Kind::Tensor), data(&tensor) {}
    Argument(int64_t value) : kind(Kind::Int), bits(value) {}
    Argument(double value) : kind(Kind::Float) { __builtin_memcpy(&bits, &value, sizeof bits); }
    Argument(bool value) : kind(Kind::Bool), bits(value) {}
    Argument(const c10::Scalar& value) : kind(Kind::Scalar), data(&value) {}
    Argument(c10::ScalarType value) : kind(Kind::Dtype), bits(static_cast<Boxed>(value)) {}
    Argument(c10::Layout value) : kind(Kind::Layout), bits(static_cast<Boxed>(value)) {}
    Argument(c10::MemoryFormat value) : kind(Kind::Format), bits(static_cast<Boxed>(value)) {}
    Argument(c10::Device value) : kind(Kind::Device), bits(box_device(value)) {}
    Argument(std::string_view text) : kind(Kind::Text), bits(text.size()), data(text.data()) {}
    Argument(const std::string& text) : Argument(std::string_view(text)) {}
    Argument(c10::IntArrayRef items) : kind(Kind::Ints), bits(items.size()), data(items.data()) {}
    Argument(c10::ArrayRef<double> items) : kind(Kind::Floats), bits(items.size()), data(items.data()) {}
    Argument(const at::TensorList& items);
    template <class T>
    Argument(const std::optional<T>& value) : Argument(value ? Argument(*value) : Argument(std::nullopt)) {
        is_optional = true;
    }

    Kind kind;
    bool is_optional = false;
    Boxed bits = 0;  // the value, or the length of `data`
    const void* data = nullptr;
};

struct Route;

struct Operator {
    const char* name;        // with its overload, as in "add.Tensor"
    const char* parameters;  // their names, with a `*` before those that Python takes only by name
    int result_count;
    const Route* route = nullptr;  // found by the first call
};

void call(Operator& op, const Argument* arguments, size_t count, Boxed* results);

// Each of these takes over the value that it is given.
Boxed unbox_optional(Boxed optional);
std::vector<Boxed> unbox_list(Boxed list);
std::string unbox_text(Boxed text);
at::Tensor unbox_tensor(Boxed tensor);
Boxed box_optional(Boxed value);
Boxed box_list(const std::vector<Boxed>& items);
Boxed box(const Argument& argument);

// `Held` owns a value while a function takes it as a T. A type with no boxed form has no members.
template <class T>
struct Boxing {};

#define KB_DEFINE_BOXING(Type, Owner, schema_name, unboxed)                   \
    template <>                                                               \
    struct Boxing<Type> {                                                     \
        using Held = Owner;                                                   \
        static std::string name() { return schema_name; }                     \
        template <class Result = Held>                                        \
        static Result take(Boxed bits) {                                      \
            return unboxed;                                                   \
        }                                                                     \
        static Boxed give(const Type& value) { return box(Argument(value)); } \
    };

inline double unbox_float(Boxed bits) {
    double value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

KB_DEFINE_BOXING(int64_t, int64_t, "int", static_cast<int64_t>(bits))
KB_DEFINE_BOXING(double, double, "float", unbox_float(bits))
KB_DEFINE_BOXING(bool, bool, "bool", (bits & 0xFF) != 0)
KB_DEFINE_BOXING(std::string, std::string, "str", unbox_text(bits))
KB_DEFINE_BOXING(std::string_view, std::string, "str", unbox_text(bits))
KB_DEFINE_BOXING(c10::ScalarType, c10::ScalarType, "ScalarType", static_cast<c10::ScalarType>(bits))
KB_DEFINE_BOXING(c10::Layout, c10::Layout, "Layout", static_cast<c10::Layout>(bits))
KB_DEFINE_BOXING(c10::MemoryFormat, c10::MemoryFormat, "MemoryFormat", static_cast<c10::MemoryFormat>(bits))
KB_DEFINE_BOXING(c10::Device, c10::Device, "Device",
                 c10::Device(static_cast<c10::DeviceType>(bits >> 32), static_cast<c10::DeviceIndex>(bits)))

template <class T>
struct Boxing<std::optional<T>> {
    using Held = std::optional<typename Boxing<T>::Held>;
    static std::string name() { return Boxing<T>::name() + "?"; }
    static Held take(Boxed bits) { return bits ? Held(Boxing<T>::take(unbox_optional(bits))) : std::nullopt; }
    static Boxed give(const std::optional<T>& value) { return value ? box_optional(Boxing<T>::give(*value)) : 0; }
};

template <class T>
struct Boxing<std::vector<T>> {
    using Held = std::vector<T>;
    static std::string name() { return Boxing<T>::name() + "[]"; }
    static Held take(Boxed bits) {
        Held items;
        for (Boxed item : unbox_list(bits)) items.push_back(Boxing<T>::take(item));
        return items;
    }
    static Boxed give(const Held& items) {
        std::vector<Boxed> boxed;
        for (const T& item : items) boxed.push_back(Boxing<T>::give(item));
        return box_list(boxed);
    }
};

template <class T>
struct Boxing<c10::ArrayRef<T>> : Boxing<std::vector<T>> {};

template <class T>
struct Boxing<c10::OptionalArrayRef<T>> : Boxing<std::optional<c10::ArrayRef<T>>> {};

// What a function returns, as the values that it leaves on the stack.
template <class T>
struct Results {
    static constexpr size_t count = 1;
    static std::string names() { return Boxing<T>::name() + " _0"; }
    static T take(const Boxed* stack) { return Boxing<T>::take(stack[0]); }
    static void give(Boxed* stack, const T& value) { stack[0] = Boxing<T>::give(value); }
};

template <>
struct Results<void> {
    static constexpr size_t count = 0;
    static std::string names() { return ""; }
    static void take(const Boxed*) {}
};

// As a schema lists them: "Tensor _0, int _1".
std::string numbered(std::initializer_list<std::string> types);

template <class... T>
struct Results<std::tuple<T...>> {
    static constexpr size_t count = sizeof...(T);
    static std::string names() { return numbered({Boxing<std::decay_t<T>>::name()...}); }
    static std::tuple<T...> take(const Boxed* stack) { return std::tuple<T...>{Boxing<T>::take(*stack++)...}; }
    static void give(Boxed* stack, const std::tuple<T...>& values) {
        std::apply([&](const T&... value) { ((*stack++ = Boxing<std::decay_t<T>>::give(value)), ...); }, values);
    }
};

// Each generated function is a template over this class, so that a compiler passes quickly over those never called.
struct Calls {
    template <class Result, class... Values>
    static Result run(Operator& op, const Values&... values) {
        const Argument arguments[] = {Argument(values)...};
        Boxed results[Results<Result>::count + 1];
        call(op, arguments, sizeof...(Values), results);
        return Results<Result>::take(results);
    }
};

}  // namespace kb::portable
