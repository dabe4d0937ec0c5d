// Conversions between Python's values and C++'s, by pybind11's rules.
//
// A caster has `load`, which may refuse; `get`, for what it loaded; `cast`, for the other way; and Python's `name`.
#pragma once

#include <kbuild/python/objects.h>

#include <array>
#include <complex>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <unordered_map>
#include <unordered_set>
#include <variant>
#include <vector>

namespace kb::portable {

namespace py = pybind11;
using Policy = py::return_value_policy;

// A class or an enum, which `py::class_` or `py::enum_` fills in.
struct BoundType {
    struct Base {
        const BoundType* type;
        void* (*convert)(void*);
    };

    const std::type_info* cpp_type;
    PyObject* python_type = nullptr;
    std::vector<Base>* bases = nullptr;

    std::string name() const;
};

template <class T>
inline BoundType bound_type{&typeid(T)};

// The C++ object in an instance, or null. `owner`, if given, gets its share of it.
void* unwrap_instance(PyObject* instance, const BoundType& type, std::shared_ptr<void>* owner = nullptr);
// The instance that already stands for the object, or null.
py::object existing_instance(void* value, const BoundType& type);
py::object new_instance(void* value, const BoundType& type, std::shared_ptr<void> owner, py::handle parent = {});
const BoundType* find_bound_type(const std::type_info& type);

bool load_signed(PyObject* source, bool convert, long long& value);
bool load_unsigned(PyObject* source, bool convert, unsigned long long& value);
bool load_float(PyObject* source, bool convert, double& value);
bool load_complex(PyObject* source, bool convert, std::complex<double>& value);
bool load_bool(PyObject* source, bool convert, bool& value);
bool load_text(PyObject* source, std::string_view& value);
bool load_enum(PyObject* source, const BoundType& type, long long& value);
py::object cast_enum(long long value, const BoundType& type);
// The items as a tuple, or null if the source is not of that kind.
py::object items_of_sequence(PyObject* source, bool convert);
py::object items_of_set(PyObject* source);
py::object items_of_dict(PyObject* source);
std::string subscripted(const char* name, std::initializer_list<std::string> arguments);
[[noreturn]] void fail_to_cast(py::handle value, const std::string& name);

// Whether a type is one that pybind11 or torch might convert, and so must not pass for a class of the user's.
template <class T>
constexpr bool is_from_library() {
#ifdef __CUDACC__
    return false;
#else
    std::string_view name = __PRETTY_FUNCTION__;
    name.remove_prefix(name.find("T = ") + 4);
    return name.substr(0, 5) == "std::" || name.substr(0, 5) == "c10::" || name.substr(0, 4) == "at::" ||
           name.substr(0, 8) == "caffe2::";
#endif
}

// This one serves the classes that `py::class_` binds.
template <class T, class = void>
struct Caster {
    static_assert(std::is_class_v<T> && !is_from_library<T>(), "the portable headers cannot pass this type to Python");
    static constexpr bool is_bound_class = true;

    bool load(PyObject* source, bool) { return (pointer = static_cast<T*>(unwrap_instance(source, bound_type<T>))); }
    T& get() { return *pointer; }
    static std::string name() { return bound_type<T>.name(); }

    static py::object cast(T&& value, Policy, py::handle) { return share(std::make_shared<T>(std::move(value))); }
    static py::object cast(const T& value, Policy policy, py::handle parent) {
        bool copies = policy == Policy::automatic || policy == Policy::automatic_reference;
        return cast_pointer(const_cast<T*>(&value), copies ? Policy::copy : policy, parent);
    }
    static py::object cast_pointer(T* value, Policy policy, py::handle parent) {
        if (!value) return py::none();
        auto [whole, type] = most_derived(value);
        if (py::object known = existing_instance(whole, *type)) return known;
        if (policy == Policy::automatic || policy == Policy::take_ownership) return share(std::shared_ptr<T>(value));
        if (policy == Policy::move) {
            if constexpr (std::is_move_constructible_v<T>) return share(std::make_shared<T>(std::move(*value)));
        }
        if (policy == Policy::copy || policy == Policy::move) {
            if constexpr (can_copy) return share(std::make_shared<T>(*value));
            throw py::cast_error("return_value_policy = copy, but type " + name() + " is non-copyable!");
        }
        return new_instance(whole, *type, nullptr, policy == Policy::reference_internal ? parent : py::handle());
    }
    static py::object share(std::shared_ptr<T> value) {
        if (!value) return py::none();
        auto [whole, type] = most_derived(value.get());
        if (py::object known = existing_instance(whole, *type)) return known;
        return new_instance(whole, *type, std::move(value));
    }

    T* pointer = nullptr;

  private:
    static constexpr bool can_copy = std::is_copy_constructible_v<T>;

    static std::pair<void*, const BoundType*> most_derived(T* value) {
        if constexpr (std::is_polymorphic_v<T>) {
            if (const BoundType* type = find_bound_type(typeid(*value))) return {dynamic_cast<void*>(value), type};
        }
        return {value, &bound_type<T>};
    }
};

template <class T>
using CasterOf = Caster<std::decay_t<T>>;

template <class T, class = void>
constexpr bool is_bound_class = false;
template <class T>
constexpr bool is_bound_class<T, std::void_t<decltype(Caster<T>::is_bound_class)>> = true;

// What a caster has loaded, as a parameter of type T takes it. An instance keeps its object, so that is never moved.
template <class T, class Loaded>
decltype(auto) loaded_as(Loaded& caster) {
    if constexpr (std::is_lvalue_reference_v<T> || (is_bound_class<std::decay_t<T>> && !std::is_reference_v<T>)) {
        return caster.get();
    } else {
        return std::move(caster.get());
    }
}

template <class T>
py::object cast_value(T&& value, Policy policy, py::handle parent) {
    return CasterOf<T>::cast(std::forward<T>(value), policy, parent);
}

// An item of a container that was given as `Whole`, which is moved if the container is a temporary.
template <class Whole, class Item>
py::object cast_item(Item& item, Policy policy, py::handle parent) {
    if constexpr (std::is_lvalue_reference_v<Whole>) {
        return cast_value(item, policy, parent);
    } else {
        return cast_value(std::move(item), policy, parent);
    }
}

template <class T>
struct ValueCaster {
    T& get() { return value; }
    T value{};
};

// For a type that may have no default constructor.
template <class T>
struct LateCaster {
    T& get() { return *value; }
    std::optional<T> value;
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_arithmetic_v<T> && !std::is_same_v<T, char>>> : ValueCaster<T> {
    bool load(PyObject* source, bool convert) {
        if constexpr (std::is_same_v<T, bool>) {
            return load_bool(source, convert, this->value);
        } else if constexpr (std::is_floating_point_v<T>) {
            double wide;
            if (!load_float(source, convert, wide)) return false;
            this->value = static_cast<T>(wide);
            return true;
        } else if constexpr (std::is_signed_v<T>) {
            long long wide;
            return load_signed(source, convert, wide) && (this->value = static_cast<T>(wide)) == wide;
        } else {
            unsigned long long wide;
            return load_unsigned(source, convert, wide) && (this->value = static_cast<T>(wide)) == wide;
        }
    }
    static py::object cast(T value, Policy, py::handle) {
        if constexpr (std::is_same_v<T, bool>) {
            return py::bool_(value);
        } else if constexpr (std::is_floating_point_v<T>) {
            return py::float_(static_cast<double>(value));
        } else {
            return py::detail::own(std::is_signed_v<T> ? PyLong_FromLongLong(value)
                                                       : PyLong_FromUnsignedLongLong(value));
        }
    }
    static std::string name() { return std::is_same_v<T, bool> ? "bool" : std::is_integral_v<T> ? "int" : "float"; }
};

template <class T>
struct Caster<std::complex<T>> : ValueCaster<std::complex<T>> {
    bool load(PyObject* source, bool convert) {
        std::complex<double> wide;
        if (!load_complex(source, convert, wide)) return false;
        this->value = std::complex<T>(wide);
        return true;
    }
    static py::object cast(std::complex<T> value, Policy, py::handle) {
        return py::detail::own(PyComplex_FromDoubles(value.real(), value.imag()));
    }
    static std::string name() { return "complex"; }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>>>
    : ValueCaster<T> {
    bool load(PyObject* source, bool) {
        std::string_view text;
        if (!load_text(source, text)) return false;
        this->value = text;
        return true;
    }
    static py::object cast(std::string_view text, Policy, py::handle) {
        return py::detail::own(PyUnicode_FromStringAndSize(text.data(), text.size()));
    }
    static std::string name() { return "str"; }
};

template <class T>
struct Caster<T*, std::enable_if_t<std::is_same_v<const T, const char>>> : ValueCaster<T*> {
    bool load(PyObject* source, bool convert) {
        if (source == Py_None) return convert;
        if (!text.load(source, convert)) return false;
        this->value = text.value.data();
        return true;
    }
    static py::object cast(const char* text, Policy, py::handle) {
        return text ? py::object(py::str(text)) : py::none();
    }
    static std::string name() { return "str"; }
    Caster<std::conditional_t<sizeof(T), std::string, void>> text;
};

template <class T>
struct Caster<T*, std::enable_if_t<std::is_class_v<T>>> : ValueCaster<T*> {
    using Pointee = std::remove_const_t<T>;
    bool load(PyObject* source, bool convert) {
        if (source == Py_None && is_bound_class<Pointee>) return convert;
        if (!pointee.load(source, convert)) return false;
        this->value = &pointee.get();
        return true;
    }
    static py::object cast(T* value, Policy policy, py::handle parent) {
        return Caster<Pointee>::cast_pointer(const_cast<Pointee*>(value), policy, parent);
    }
    static std::string name() { return Caster<Pointee>::name(); }
    Caster<Pointee> pointee;
};

template <class T>
struct Caster<std::shared_ptr<T>> : ValueCaster<std::shared_ptr<T>> {
    using Class = std::remove_const_t<T>;
    bool load(PyObject* source, bool convert) {
        if (source == Py_None) return convert;
        std::shared_ptr<void> owner;
        void* pointer = unwrap_instance(source, bound_type<Class>, &owner);
        this->value = std::shared_ptr<T>(owner, static_cast<T*>(pointer));
        return pointer && owner;
    }
    static py::object cast(const std::shared_ptr<T>& value, Policy, py::handle) {
        return Caster<Class>::share(std::const_pointer_cast<Class>(value));
    }
    static std::string name() { return Caster<Class>::name(); }
};

template <class T, class Deleter>
struct Caster<std::unique_ptr<T, Deleter>> {
    static py::object cast(std::unique_ptr<T, Deleter>&& value, Policy, py::handle) {
        return Caster<T>::share(std::move(value));
    }
    static std::string name() { return Caster<T>::name(); }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_enum_v<T>>> : ValueCaster<T> {
    static_assert(!is_from_library<T>(), "the portable headers cannot pass this type to Python");
    bool load(PyObject* source, bool) {
        long long number;
        if (!load_enum(source, bound_type<T>, number)) return false;
        this->value = static_cast<T>(number);
        return true;
    }
    static py::object cast(T value, Policy, py::handle) {
        return cast_enum(static_cast<long long>(value), bound_type<T>);
    }
    static std::string name() { return bound_type<T>.name(); }
};

template <class T>
struct Caster<T, std::enable_if_t<py::detail::is_python<T>>> : LateCaster<T> {
    bool load(PyObject* source, bool) {
        if constexpr (std::is_same_v<T, py::handle>) {
            this->value = source;
        } else if (T::check(source)) {
            this->value = py::reinterpret_borrow<T>(source);
        }
        return this->value.has_value();
    }
    static py::object cast(const T& value, Policy, py::handle) {
        return py::reinterpret_borrow<py::object>(value.ptr());
    }
    static std::string name() { return T::python_name; }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_void_v<T> || std::is_null_pointer_v<T> || std::is_same_v<T, std::nullopt_t> ||
                                  std::is_same_v<T, std::monostate>>> : ValueCaster<std::monostate> {
    bool load(PyObject* source, bool) { return source == Py_None; }
    template <class Nothing>
    static py::object cast(const Nothing&, Policy, py::handle) {
        return py::none();
    }
    static std::string name() { return "None"; }
};

template <class T>
struct Caster<std::optional<T>> : ValueCaster<std::optional<T>> {
    bool load(PyObject* source, bool convert) {
        if (source == Py_None) return true;
        if (!inner.load(source, convert)) return false;
        this->value.emplace(loaded_as<T>(inner));
        return true;
    }
    template <class Whole>
    static py::object cast(Whole&& value, Policy policy, py::handle parent) {
        return value ? cast_item<Whole>(*value, policy, parent) : py::none();
    }
    static std::string name() { return CasterOf<T>::name() + " | None"; }
    CasterOf<T> inner;  // a view may point into it
};

template <class... T>
struct Caster<std::variant<T...>> : LateCaster<std::variant<T...>> {
    bool load(PyObject* source, bool convert) {
        return (load_as<T>(source, false) || ...) || (convert && (load_as<T>(source, true) || ...));
    }
    template <class Choice>
    bool load_as(PyObject* source, bool convert) {
        auto& caster = std::get<CasterOf<Choice>>(choices);
        if (!caster.load(source, convert)) return false;
        this->value.emplace(std::in_place_type<Choice>, loaded_as<Choice>(caster));
        return true;
    }
    static py::object cast(const std::variant<T...>& value, Policy policy, py::handle parent) {
        return std::visit([&](const auto& choice) { return cast_value(choice, policy, parent); }, value);
    }
    static std::string name() { return subscripted("Union", {CasterOf<T>::name()...}); }
    std::tuple<CasterOf<T>...> choices;
};

// Loads each of the items as an Item, and hands it to `add`.
template <class Item, class Add>
bool load_each(const py::object& items, bool convert, Add add) {
    if (!items) return false;
    for (Py_ssize_t i = 0, count = PyTuple_Size(items.ptr()); i < count; i++) {
        CasterOf<Item> caster;
        if (!caster.load(PyTuple_GetItem(items.ptr(), i), convert)) return false;
        add(i, loaded_as<Item>(caster));
    }
    return true;
}

template <class Container, class Item = typename Container::value_type>
struct ListCaster : ValueCaster<Container> {
    bool load(PyObject* source, bool convert) {
        auto add = [this](Py_ssize_t, auto&& item) { this->value.push_back(std::forward<decltype(item)>(item)); };
        return load_each<Item>(items_of_sequence(source, convert), convert, add);
    }
    template <class Whole>
    static py::object cast(Whole&& items, Policy policy, py::handle parent) {
        py::list result;
        for (auto&& item : items) {
            if constexpr (std::is_same_v<Item, bool>) {
                result.append(bool(item));
            } else {
                result.append(cast_item<Whole>(item, policy, parent));
            }
        }
        return std::move(result);
    }
    static std::string name() { return subscripted("list", {CasterOf<Item>::name()}); }
};

template <class T, class Allocator>
struct Caster<std::vector<T, Allocator>> : ListCaster<std::vector<T, Allocator>> {};
template <class T, class Allocator>
struct Caster<std::deque<T, Allocator>> : ListCaster<std::deque<T, Allocator>> {};
template <class T, class Allocator>
struct Caster<std::list<T, Allocator>> : ListCaster<std::list<T, Allocator>> {};

template <class T, size_t N>
struct Caster<std::array<T, N>> : ListCaster<std::array<T, N>> {
    bool load(PyObject* source, bool convert) {
        py::object items = items_of_sequence(source, convert);
        auto add = [this](Py_ssize_t i, auto&& item) { this->value[i] = std::forward<decltype(item)>(item); };
        return items && py::len(items) == N && load_each<T>(items, convert, add);
    }
};

template <class Tuple, class... T>
struct TupleCaster : LateCaster<Tuple> {
    bool load(PyObject* source, bool convert) {
        if (!PySequence_Check(source)) return false;
        py::object items = py::detail::own(PySequence_Tuple(source));
        return py::len(items) == sizeof...(T) && load(items.ptr(), convert, std::index_sequence_for<T...>());
    }
    template <size_t... I>
    bool load([[maybe_unused]] PyObject* items, [[maybe_unused]] bool convert, std::index_sequence<I...>) {
        if (!(std::get<I>(casters).load(PyTuple_GetItem(items, I), convert) && ...)) return false;
        this->value.emplace(loaded_as<T>(std::get<I>(casters))...);
        return true;
    }
    template <class Whole>
    static py::object cast(Whole&& values, Policy policy, py::handle parent) {
        py::tuple result(sizeof...(T));
        Py_ssize_t position = 0;
        auto add = [&](py::object item) { PyTuple_SetItem(result.ptr(), position++, item.release().ptr()); };
        std::apply([&](auto&... value) { (add(cast_item<Whole>(value, policy, parent)), ...); }, values);
        return std::move(result);
    }
    static std::string name() { return subscripted("tuple", {CasterOf<T>::name()...}); }
    std::tuple<CasterOf<T>...> casters;
};

template <class... T>
struct Caster<std::tuple<T...>> : TupleCaster<std::tuple<T...>, T...> {};
template <class First, class Second>
struct Caster<std::pair<First, Second>> : TupleCaster<std::pair<First, Second>, First, Second> {};

template <class Set>
struct SetCaster : ValueCaster<Set> {
    using Key = typename Set::key_type;
    bool load(PyObject* source, bool convert) {
        return load_each<Key>(items_of_set(source), convert,
                              [this](Py_ssize_t, auto&& key) { this->value.insert(key); });
    }
    static py::object cast(const Set& keys, Policy policy, py::handle parent) {
        return py::detail::own(PySet_New(ListCaster<Set>::cast(keys, policy, parent).ptr()));
    }
    static std::string name() { return subscripted("set", {CasterOf<Key>::name()}); }
};

template <class... Parts>
struct Caster<std::set<Parts...>> : SetCaster<std::set<Parts...>> {};
template <class... Parts>
struct Caster<std::unordered_set<Parts...>> : SetCaster<std::unordered_set<Parts...>> {};

template <class Map>
struct MapCaster : ValueCaster<Map> {
    using Key = typename Map::key_type;
    using Value = typename Map::mapped_type;
    bool load(PyObject* source, bool convert) {
        auto add = [this](Py_ssize_t, auto&& item) { this->value.insert(std::move(item)); };
        return load_each<std::pair<Key, Value>>(items_of_dict(source), convert, add);
    }
    template <class Whole>
    static py::object cast(Whole&& items, Policy policy, py::handle parent) {
        py::dict result;
        for (auto& item : items) result[item.first] = cast_item<Whole>(item.second, policy, parent);
        return std::move(result);
    }
    static std::string name() { return subscripted("dict", {CasterOf<Key>::name(), CasterOf<Value>::name()}); }
};

template <class... Parts>
struct Caster<std::map<Parts...>> : MapCaster<std::map<Parts...>> {};
template <class... Parts>
struct Caster<std::unordered_map<Parts...>> : MapCaster<std::unordered_map<Parts...>> {};

// A reference that any thread may drop.
std::shared_ptr<void> shared_reference(py::handle value);

template <class Result, class... Parameters>
struct Caster<std::function<Result(Parameters...)>> : ValueCaster<std::function<Result(Parameters...)>> {
    bool load(PyObject* source, bool convert) {
        if (source == Py_None) return convert;
        if (!PyCallable_Check(source)) return false;
        this->value = [callable = shared_reference(source)](Parameters... values) -> Result {
            py::gil_scoped_acquire gil;
            py::object result = py::handle(static_cast<PyObject*>(callable.get()))(std::forward<Parameters>(values)...);
            if constexpr (!std::is_void_v<Result>) return result.cast<Result>();
        };
        return true;
    }
    static std::string name() { return "Callable"; }
};

}  // namespace kb::portable
