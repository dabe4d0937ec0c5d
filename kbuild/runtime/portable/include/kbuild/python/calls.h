// pybind11's functions for casting values, naming arguments and calling Python.
#pragma once

#include <kbuild/python/casters.h>

namespace pybind11 {

template <class T, std::enable_if_t<!detail::is_python<T> && !std::is_same_v<std::decay_t<T>, PyObject*>, int> = 0>
object cast(T&& value, return_value_policy policy = return_value_policy::automatic_reference, handle parent = {}) {
    return kb::portable::cast_value(std::forward<T>(value), policy, parent);
}

template <class T>
T cast(const handle& value) {
    if constexpr (std::is_base_of_v<object, T>) {
        return T(reinterpret_borrow<object>(value));
    } else {
        kb::portable::CasterOf<T> caster;
        if (!caster.load(value.ptr(), true)) kb::portable::fail_to_cast(value, caster.name());
        return kb::portable::loaded_as<T>(caster);
    }
}

template <class T>
bool isinstance(handle value) {
    if constexpr (detail::is_python<T>) {
        return T::check(value.ptr());
    } else {
        static_assert(kb::portable::is_bound_class<T>, "py::isinstance takes a Python type or a bound class");
        return kb::portable::unwrap_instance(value.ptr(), kb::portable::bound_type<T>);
    }
}

struct arg_v;

struct arg {
    constexpr explicit arg(const char* name = nullptr) : name(name) {}
    template <class T>
    arg_v operator=(T&& value) const;
    arg& noconvert(bool flag = true) {
        converts = !flag;
        return *this;
    }
    arg& none(bool flag = true) {
        takes_none = flag;
        return *this;
    }

    const char* name;
    bool converts = true, takes_none = true;
};

struct arg_v : arg {
    template <class T>
    arg_v(const arg& base, T&& value) : arg(base), value(detail::to_object(std::forward<T>(value))) {}
    template <class T>
    arg_v(const char* name, T&& value, const char* = nullptr) : arg_v(arg(name), std::forward<T>(value)) {}
    object value;
};

template <class T>
arg_v arg::operator=(T&& value) const {
    return arg_v(*this, std::forward<T>(value));
}

inline namespace literals {
constexpr arg operator""_a(const char* name, size_t) { return arg(name); }
}  // namespace literals

template <class... Values>
tuple make_tuple(Values&&... values) {
    return cast(std::forward_as_tuple(detail::to_object(std::forward<Values>(values))...));
}

namespace detail {

template <class T>
object to_object(T&& value) {
    return kb::portable::cast_value(std::forward<T>(value), return_value_policy::automatic_reference, handle());
}

template <class Derived>
template <class T>
T object_api<Derived>::cast() const {
    return pybind11::cast<T>(handle(self()));
}

// Those of the values that have names are passed by them.
object call_object(handle callable, std::initializer_list<arg_v> values);

template <class T>
arg_v as_argument(T&& value) {
    if constexpr (std::is_same_v<std::decay_t<T>, arg_v>) {
        return std::forward<T>(value);
    } else {
        return arg_v(arg(), std::forward<T>(value));
    }
}

template <class Derived>
template <class... Values>
object object_api<Derived>::operator()(Values&&... values) const {
    return call_object(self(), {as_argument(std::forward<Values>(values))...});
}

}  // namespace detail

template <class... Values>
void print(Values&&... values) {
    detail::own(PyImport_ImportModule("builtins")).attr("print")(std::forward<Values>(values)...);
}

}  // namespace pybind11
