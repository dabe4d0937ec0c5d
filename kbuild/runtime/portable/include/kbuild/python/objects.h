// pybind11's wrappers of Python objects, on Python's limited API.
#pragma once

#include <Python.h>
#include <kbuild/torch/errors.h>

#include <string>
#include <utility>

namespace pybind11 {

class handle;
class object;
class iterator;
using ssize_t = Py_ssize_t;

enum class return_value_policy {
    automatic,
    automatic_reference,
    take_ownership,
    copy,
    move,
    reference,
    reference_internal
};

namespace detail {

class accessor;
struct borrowed {};
struct stolen {};

// Marks what has `ptr()`.
struct python_object {};
template <class T>
constexpr bool is_python = std::is_base_of_v<python_object, std::decay_t<T>>;

template <class Derived>
class object_api : public python_object {
  public:
    accessor attr(const char* name) const;
    template <class Key>
    accessor operator[](Key&& key) const;
    template <class... Values>
    object operator()(Values&&... values) const;
    template <class T>
    T cast() const;
    template <class T>
    bool contains(T&& item) const;
    iterator begin() const;
    iterator end() const;
    bool is_none() const { return self() == Py_None; }
    template <class Other>
    bool is(const Other& other) const {
        return self() == other.ptr();
    }

  private:
    PyObject* self() const { return static_cast<const Derived*>(this)->ptr(); }
};

}  // namespace detail

class handle : public detail::object_api<handle> {
  public:
    handle() = default;
    template <class T, class = std::enable_if_t<std::is_same_v<T, PyObject>>>
    handle(T* pointer) : pointer_(pointer) {}
    handle(std::nullptr_t) {}
    PyObject* ptr() const { return pointer_; }
    explicit operator bool() const { return pointer_ != nullptr; }
    const handle& inc_ref() const {
        Py_IncRef(pointer_);
        return *this;
    }
    const handle& dec_ref() const {
        Py_DecRef(pointer_);
        return *this;
    }
    static bool check(PyObject*) { return true; }
    static constexpr const char* python_name = "object";

  protected:
    PyObject* pointer_ = nullptr;
};

class object : public handle {
  public:
    object() = default;
    object(handle other, detail::borrowed) : handle(other) { inc_ref(); }
    object(handle other, detail::stolen) : handle(other) {}
    object(const object& other) : handle(other) { inc_ref(); }
    object(object&& other) noexcept : handle(other.release()) {}
    ~object() { dec_ref(); }
    object& operator=(object other) noexcept {
        std::swap(pointer_, other.pointer_);
        return *this;
    }
    handle release() { return std::exchange(pointer_, nullptr); }
};

template <class T>
T reinterpret_borrow(handle other) {
    return T(other, detail::borrowed());
}

template <class T>
T reinterpret_steal(handle other) {
    return T(other, detail::stolen());
}

class gil_scoped_acquire {
  public:
    gil_scoped_acquire() : state_(PyGILState_Ensure()) {}
    gil_scoped_acquire(const gil_scoped_acquire&) = delete;
    ~gil_scoped_acquire() { PyGILState_Release(state_); }

  private:
    PyGILState_STATE state_;
};

class gil_scoped_release {
  public:
    gil_scoped_release() : state_(PyEval_SaveThread()) {}
    gil_scoped_release(const gil_scoped_release&) = delete;
    ~gil_scoped_release();

  private:
    PyThreadState* state_;
};

// Takes over the exception that Python has pending.
class error_already_set : public std::exception {
  public:
    error_already_set();
    const char* what() const noexcept override { return message_.c_str(); }
    bool matches(handle type) const;
    void restore() const;

    std::shared_ptr<void> raised;

  private:
    std::string message_;
};

class builtin_exception : public std::runtime_error {
  public:
    builtin_exception(PyObject* type, const std::string& message) : std::runtime_error(message), type(type) {}
    PyObject* type;
};

#define KB_DEFINE_EXCEPTION(name, python_type)                                                      \
    struct name : builtin_exception {                                                               \
        explicit name(const std::string& message = "") : builtin_exception(python_type, message) {} \
    };
KB_DEFINE_EXCEPTION(value_error, PyExc_ValueError)
KB_DEFINE_EXCEPTION(type_error, PyExc_TypeError)
KB_DEFINE_EXCEPTION(index_error, PyExc_IndexError)
KB_DEFINE_EXCEPTION(key_error, PyExc_KeyError)
KB_DEFINE_EXCEPTION(attribute_error, PyExc_AttributeError)
KB_DEFINE_EXCEPTION(stop_iteration, PyExc_StopIteration)
KB_DEFINE_EXCEPTION(cast_error, PyExc_RuntimeError)
#undef KB_DEFINE_EXCEPTION

namespace detail {

// Takes over a new reference. Null stands for Python's pending exception, which this throws.
object own(PyObject* result);
// Throws Python's pending exception if the status is negative.
ssize_t checked(ssize_t status);

template <class T>
object to_object(T&& value);

// An attribute or an item, which is read when it is first needed and written by assignment.
class accessor : public object_api<accessor> {
  public:
    accessor(handle owner, object key, bool is_attribute)
        : owner_(owner, borrowed()), key_(std::move(key)), is_attribute_(is_attribute) {}
    accessor(const accessor&) = default;
    void operator=(const accessor& other) { assign(other); }
    template <class T>
    void operator=(T&& value) {
        assign(to_object(std::forward<T>(value)));
    }
    PyObject* ptr() const;
    operator object() const { return reinterpret_borrow<object>(ptr()); }

  private:
    void assign(const object& value);
    object owner_, key_;
    bool is_attribute_;
    mutable object value_;
};

// The value itself if it passes the check, or else what `type` makes of it. With no type, that is a TypeError.
object converted(const object& value, bool (*check)(PyObject*), PyTypeObject* type, const char* name);

}  // namespace detail

#define KB_PYTHON_TYPE(Name, name, test, type)                                         \
    Name(handle other, detail::borrowed tag) : object(other, tag) {}                   \
    Name(handle other, detail::stolen tag) : object(other, tag) {}                     \
    Name(const object& other) : object(detail::converted(other, check, type, name)) {} \
    Name(const detail::accessor& other) : Name(object(other)) {}                       \
    static bool check(PyObject* value) { return test; }                                \
    static constexpr const char* python_name = name;

struct none : object {
    KB_PYTHON_TYPE(none, "None", value == Py_None, nullptr)
    none() : object(Py_None, detail::borrowed()) {}
};

struct bool_ : object {
    KB_PYTHON_TYPE(bool_, "bool", PyBool_Check(value), &PyBool_Type)
    bool_(bool value = false) : object(value ? Py_True : Py_False, detail::borrowed()) {}
    operator bool() const { return ptr() == Py_True; }
};

struct int_ : object {
    KB_PYTHON_TYPE(int_, "int", PyLong_Check(value), &PyLong_Type)
    template <class T = int, class = std::enable_if_t<std::is_integral_v<T>>>
    int_(T value = 0) : object(detail::to_object(+value)) {}
    template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
    operator T() const {
        return cast<T>();
    }
};

struct float_ : object {
    KB_PYTHON_TYPE(float_, "float", PyFloat_Check(value), &PyFloat_Type)
    float_(double value = 0) : object(detail::own(PyFloat_FromDouble(value))) {}
    operator double() const { return PyFloat_AsDouble(ptr()); }
};

struct str : object {
    KB_PYTHON_TYPE(str, "str", PyUnicode_Check(value), &PyUnicode_Type)
    str(const std::string& text = "") : object(detail::own(PyUnicode_FromStringAndSize(text.data(), text.size()))) {}
    str(const char* text) : object(detail::own(PyUnicode_FromString(text))) {}
    explicit str(handle value) : object(detail::own(PyObject_Str(value.ptr()))) {}
    operator std::string() const;
};

struct bytes : object {
    KB_PYTHON_TYPE(bytes, "bytes", PyBytes_Check(value), nullptr)
    bytes(const char* data, size_t size) : object(detail::own(PyBytes_FromStringAndSize(data, size))) {}
    bytes(const std::string& data = "") : bytes(data.data(), data.size()) {}
    operator std::string() const { return std::string(PyBytes_AsString(ptr()), PyBytes_Size(ptr())); }
};

inline size_t len(handle value) { return detail::checked(PyObject_Size(value.ptr())); }

struct tuple : object {
    KB_PYTHON_TYPE(tuple, "tuple", PyTuple_Check(value), &PyTuple_Type)
    explicit tuple(size_t size = 0) : object(detail::own(PyTuple_New(size))) {}
    size_t size() const { return len(*this); }
    bool empty() const { return !size(); }
};

struct list : object {
    KB_PYTHON_TYPE(list, "list", PyList_Check(value), &PyList_Type)
    explicit list(size_t size = 0) : object(detail::own(PyList_New(size))) {}
    size_t size() const { return len(*this); }
    bool empty() const { return !size(); }
    template <class T>
    void append(T&& value) const {
        detail::checked(PyList_Append(ptr(), detail::to_object(std::forward<T>(value)).ptr()));
    }
};

struct function : object {
    KB_PYTHON_TYPE(function, "Callable", PyCallable_Check(value), nullptr)
    function() = default;
};

class iterator {
  public:
    iterator() = default;
    explicit iterator(handle iterable) : source_(detail::own(PyObject_GetIter(iterable.ptr()))) { ++*this; }
    iterator& operator++();
    handle operator*() const { return item_; }
    bool operator!=(const iterator& other) const { return item_.ptr() != other.item_.ptr(); }

  private:
    object source_, item_;
};

struct dict : object {
    KB_PYTHON_TYPE(dict, "dict", PyDict_Check(value), &PyDict_Type)
    dict() : object(detail::own(PyDict_New())) {}
    size_t size() const { return len(*this); }
    bool empty() const { return !size(); }

    struct item_iterator : iterator {
        using iterator::iterator;
        std::pair<handle, handle> operator*() const {
            PyObject* pair = iterator::operator*().ptr();
            return {PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1)};
        }
    };
    item_iterator begin() const { return item_iterator(detail::own(PyDict_Items(ptr()))); }
    item_iterator end() const { return {}; }
};

inline str repr(handle value) { return detail::own(PyObject_Repr(value.ptr())); }
inline bool hasattr(handle value, const char* name) { return PyObject_HasAttrString(value.ptr(), name); }
inline object getattr(handle value, const char* name) { return detail::own(PyObject_GetAttrString(value.ptr(), name)); }
inline void setattr(handle owner, const char* name, handle value) {
    detail::checked(PyObject_SetAttrString(owner.ptr(), name, value.ptr()));
}
inline bool isinstance(handle value, handle type) {
    return detail::checked(PyObject_IsInstance(value.ptr(), type.ptr()));
}

namespace detail {

template <class Derived>
accessor object_api<Derived>::attr(const char* name) const {
    return accessor(self(), str(name), true);
}

template <class Derived>
template <class Key>
accessor object_api<Derived>::operator[](Key&& key) const {
    return accessor(self(), to_object(std::forward<Key>(key)), false);
}

template <class Derived>
template <class T>
bool object_api<Derived>::contains(T&& item) const {
    return checked(PySequence_Contains(self(), to_object(std::forward<T>(item)).ptr()));
}

template <class Derived>
iterator object_api<Derived>::begin() const {
    return iterator(self());
}

template <class Derived>
iterator object_api<Derived>::end() const {
    return {};
}

}  // namespace detail
}  // namespace pybind11

namespace py = pybind11;
