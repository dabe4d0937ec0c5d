// `PYBIND11_MODULE`, with its functions, classes and enums.
#pragma once

#include <kbuild/python/calls.h>
#include <kbuild/torch/signatures.h>

namespace pybind11 {

struct kw_only {};
struct pos_only {};
struct is_operator {};
struct arithmetic {};
struct dynamic_attr {};
struct module_local {};

template <class... Guards>
struct call_guard {};

constexpr std::true_type const_{};

namespace detail {

template <class... Parameters>
struct overload_chooser {
    template <class Result>
    constexpr auto operator()(Result (*function)(Parameters...)) const {
        return function;
    }
    template <class Result, class Class>
    constexpr auto operator()(Result (Class::*method)(Parameters...), std::false_type = {}) const {
        return method;
    }
    template <class Result, class Class>
    constexpr auto operator()(Result (Class::*method)(Parameters...) const, std::true_type) const {
        return method;
    }
};

template <class... Parameters>
struct constructor {};

template <class Function>
struct factory {
    Function function;
};

}  // namespace detail

template <class... Parameters>
constexpr detail::overload_chooser<Parameters...> overload_cast{};

template <class... Parameters>
detail::constructor<Parameters...> init() {
    return {};
}

template <class Function>
detail::factory<std::decay_t<Function>> init(Function&& function) {
    return {std::forward<Function>(function)};
}

}  // namespace pybind11

namespace kb::portable {

// One C++ function behind a Python name. It lives as long as the process.
struct Overload {
    struct Parameter {
        const char* name = nullptr;
        PyObject* default_value = nullptr;
        bool converts = true, takes_none = true;
    };
    using TypeName = std::string (*)();

    static Overload& create(const TypeName* types, size_t parameter_count, bool is_method);

    void annotate(const char* text) { doc = text; }
    void annotate(const py::arg& name);
    void annotate(const py::arg_v& name);
    void annotate(py::kw_only) { positional_count = named_count; }
    void annotate(py::pos_only) { first_keyword = named_count; }
    void annotate(py::is_operator) { is_operator = true; }
    void annotate(Policy chosen) { policy = chosen; }
    template <class... Guards>
    void annotate(py::call_guard<Guards...>) {}

    // It returns null if the values do not fit the parameters.
    py::object (*call)(const Overload& self, PyObject* const* values, bool convert) = nullptr;
    void* function = nullptr;
    const TypeName* types = nullptr;  // of the parameters, and then of the result
    std::vector<Parameter> parameters;
    size_t named_count = 0, positional_count = 0, first_keyword = 0;
    std::string doc;
    Policy policy = Policy::automatic;
    bool is_method = false, is_operator = false;
};

// The guards of a `py::call_guard` among the annotations, as the members of one object.
template <class... Annotations>
struct Guards {};
template <class First, class... Rest>
struct Guards<First, Rest...> : Guards<Rest...> {};
template <class Guard, class... More, class... Rest>
struct Guards<py::call_guard<Guard, More...>, Rest...> {
    Guard guard;
    Guards<py::call_guard<More...>> more;
};

// These make a tuple of casters that compiles several times quicker than `std::tuple`.
template <size_t I, class Parameter>
struct Slot {
    CasterOf<Parameter> caster;
};

template <class Indices, class... Parameters>
struct Slots;

template <size_t... I, class... Parameters>
struct Slots<std::index_sequence<I...>, Parameters...> : Slot<I, Parameters>... {
    bool load([[maybe_unused]] const Overload& overload, [[maybe_unused]] PyObject* const* values,
              [[maybe_unused]] bool convert) {
        return (Slot<I, Parameters>::caster.load(values[I], convert && overload.parameters[I].converts) && ...);
    }
    template <class Result, class Guard, class Function>
    Result pass_to(Function& function) {
        [[maybe_unused]] Guard guard;
        return function(loaded_as<Parameters>(Slot<I, Parameters>::caster)...);
    }
};

template <class Guard, class Function, class Result, class... Parameters>
Overload& new_overload(Function function, Result (*)(Parameters...), bool is_method) {
    static constexpr Overload::TypeName types[] = {CasterOf<Parameters>::name..., CasterOf<Result>::name};
    Overload& overload = Overload::create(types, sizeof...(Parameters), is_method);
    overload.function = new Function(std::move(function));
    overload.call = [](const Overload& self, PyObject* const* values, bool convert) -> py::object {
        Slots<std::index_sequence_for<Parameters...>, Parameters...> slots;
        if (!slots.load(self, values, convert)) return {};
        Function& function = *static_cast<Function*>(self.function);
        if constexpr (std::is_void_v<Result>) {
            slots.template pass_to<void, Guard>(function);
            return py::none();
        } else {
            py::handle parent = sizeof...(Parameters) ? values[0] : nullptr;
            py::object result = cast_value(slots.template pass_to<Result, Guard>(function), self.policy, parent);
            if (!result) throw py::type_error("Unable to convert function return value to a Python type!");
            return result;
        }
    };
    return overload;
}

template <class Function, class... Annotations>
Overload& make_overload(bool is_method, Function&& function, const Annotations&... annotations) {
    Overload& overload = new_overload<Guards<Annotations...>, std::decay_t<Function>>(
        std::forward<Function>(function), signature_of<Function>, is_method);
    (overload.annotate(annotations), ...);
    return overload;
}

// A member function becomes a function whose first parameter is the object. Any other stays as it is.
template <class Self, class Method, class Result, class... Parameters>
auto with_self(Method method, Result (*)(Parameters...)) {
    return [method](Self& self, Parameters... values) -> Result {
        return (self.*method)(std::forward<Parameters>(values)...);
    };
}

template <class Self, class Function>
auto as_method(Function function) {
    if constexpr (std::is_member_function_pointer_v<Function>) {
        return with_self<Self>(function, signature_of<Function>);
    } else {
        return function;
    }
}

void define_function(py::handle scope, const char* name, Overload& overload);
void define_property(py::handle type, const char* name, Overload& getter, Overload* setter);
py::object define_class(py::handle scope, const char* name, BoundType& type, std::vector<BoundType::Base> bases,
                        const char* doc, bool has_dict);
py::object define_enum(py::handle scope, const char* name, BoundType& type, const char* doc, bool is_like_int,
                       bool is_arithmetic);
void construct_instance(py::handle instance, const BoundType& type, std::shared_ptr<void> value);

template <class Wanted, class... Annotations>
constexpr bool has_annotation = (std::is_same_v<Wanted, Annotations> || ...);

inline const char* doc_among() { return nullptr; }

template <class First, class... Rest>
const char* doc_among([[maybe_unused]] const First& first, [[maybe_unused]] const Rest&... rest) {
    if constexpr (std::is_convertible_v<const First&, const char*>) {
        return first;
    } else {
        static_assert(has_annotation<First, py::arithmetic, py::dynamic_attr, py::module_local>,
                      "the portable headers lack this annotation of a class");
        return doc_among(rest...);
    }
}

}  // namespace kb::portable

namespace pybind11 {

struct module_ : object {
    KB_PYTHON_TYPE(module_, "module", PyModule_Check(value), nullptr)

    static module_ import(const char* name) { return detail::own(PyImport_ImportModule(name)); }
    module_ def_submodule(const char* name, const char* doc = nullptr);
    detail::accessor doc() const { return attr("__doc__"); }
    void add_object(const char* name, handle value) { setattr(*this, name, value); }

    template <class Function, class... Annotations>
    module_& def(const char* name, Function&& function, const Annotations&... annotations) {
        using namespace kb::portable;
        define_function(*this, name, make_overload(false, std::forward<Function>(function), annotations...));
        return *this;
    }
};

using module = module_;

// The options are base classes and a holder. Every instance has a shared pointer, whichever holder is named.
template <class T, class... Options>
class class_ : public object {
  public:
    template <class... Annotations>
    class_(handle scope, const char* name, const Annotations&... annotations)
        : object(kb::portable::define_class(scope, name, kb::portable::bound_type<T>, bases(),
                                            kb::portable::doc_among(annotations...),
                                            kb::portable::has_annotation<dynamic_attr, Annotations...>)) {}

    template <class Function, class... Annotations>
    class_& def(const char* name, Function function, const Annotations&... annotations) {
        kb::portable::define_function(*this, name, method(function, annotations...));
        return *this;
    }

    template <class... Parameters, class... Annotations>
    class_& def(detail::constructor<Parameters...>, const Annotations&... annotations) {
        auto make = [](Parameters... values) {
            if constexpr (std::is_constructible_v<T, Parameters...>) {
                return new T(std::forward<Parameters>(values)...);
            } else {
                return new T{std::forward<Parameters>(values)...};
            }
        };
        return def(init(make), annotations...);
    }

    template <class Function, class... Annotations>
    class_& def(detail::factory<Function> factory, const Annotations&... annotations) {
        return def("__init__", initialiser(factory.function, kb::portable::signature_of<Function>), annotations...);
    }

    template <class Function, class... Annotations>
    class_& def_static(const char* name, Function function, const Annotations&... annotations) {
        kb::portable::define_function(*this, name, kb::portable::make_overload(false, function, annotations...));
        return *this;
    }

    template <class Getter, class... Annotations>
    class_& def_property_readonly(const char* name, Getter getter, const Annotations&... annotations) {
        kb::portable::define_property(*this, name, reader(getter, annotations...), nullptr);
        return *this;
    }

    template <class Getter, class Setter, class... Annotations>
    class_& def_property(const char* name, Getter getter, Setter setter, const Annotations&... annotations) {
        kb::portable::define_property(*this, name, reader(getter, annotations...), &method(setter));
        return *this;
    }

    template <class Field, class Owner, class... Annotations>
    class_& def_readonly(const char* name, Field Owner::* field, const Annotations&... annotations) {
        return def_property_readonly(
            name, [field](const T& self) -> const Field& { return self.*field; }, annotations...);
    }

    template <class Field, class Owner, class... Annotations>
    class_& def_readwrite(const char* name, Field Owner::* field, const Annotations&... annotations) {
        auto get = [field](const T& self) -> const Field& { return self.*field; };
        auto set = [field](T& self, const Field& value) { self.*field = value; };
        return def_property(name, get, set, annotations...);
    }

  private:
    template <class Function, class... Annotations>
    static kb::portable::Overload& method(Function function, const Annotations&... annotations) {
        return kb::portable::make_overload(true, kb::portable::as_method<T>(function), annotations...);
    }

    template <class Function, class... Annotations>
    static kb::portable::Overload& reader(Function function, const Annotations&... annotations) {
        return method(function, return_value_policy::reference_internal, annotations...);
    }

    template <class Function, class Result, class... Parameters>
    static auto initialiser(Function make, Result (*)(Parameters...)) {
        return [make](handle self, Parameters... values) {
            std::shared_ptr<T> made;
            if constexpr (std::is_same_v<Result, T>) {
                made.reset(new T(make(std::forward<Parameters>(values)...)));
            } else {
                made = std::shared_ptr<T>(make(std::forward<Parameters>(values)...));
            }
            kb::portable::construct_instance(self, kb::portable::bound_type<T>, std::move(made));
        };
    }

    static std::vector<kb::portable::BoundType::Base> bases() {
        std::vector<kb::portable::BoundType::Base> found;
        (add_base<Options>(found), ...);
        return found;
    }

    template <class Option>
    static void add_base([[maybe_unused]] std::vector<kb::portable::BoundType::Base>& found) {
        if constexpr (std::is_base_of_v<Option, T>) {
            auto convert = [](void* value) -> void* { return static_cast<Option*>(static_cast<T*>(value)); };
            found.push_back({&kb::portable::bound_type<Option>, convert});
        } else {
            static_assert(std::is_same_v<Option, std::shared_ptr<T>> || std::is_same_v<Option, std::unique_ptr<T>>,
                          "the portable headers lack trampoline classes and other holders");
        }
    }
};

template <class T>
class enum_ : public object {
  public:
    template <class... Annotations>
    enum_(handle scope, const char* name, const Annotations&... annotations)
        : object(kb::portable::define_enum(scope, name, kb::portable::bound_type<T>,
                                           kb::portable::doc_among(annotations...), std::is_convertible_v<T, long long>,
                                           kb::portable::has_annotation<arithmetic, Annotations...>)),
          scope_(scope) {}

    enum_& value(const char* name, T value, const char* = nullptr) {
        object member = pybind11::cast(value);
        attr(name) = member;
        attr("__members__")[name] = member;
        return *this;
    }

    enum_& export_values() {
        for (auto [name, member] : dict(attr("__members__"))) {
            detail::checked(PyObject_SetAttr(scope_.ptr(), name.ptr(), member.ptr()));
        }
        return *this;
    }

  private:
    handle scope_;
};

namespace detail {
PyObject* create_module(const char* name, void (*fill)(module_&));
}

}  // namespace pybind11

#define PYBIND11_MODULE(name, variable)                                                                 \
    static void C10_CONCATENATE(kb_fill_, name)(::pybind11::module_&);                                  \
    extern "C" __attribute__((visibility("default"))) PyObject* C10_CONCATENATE(PyInit_, name)() {      \
        return ::pybind11::detail::create_module(C10_STRINGIZE(name), C10_CONCATENATE(kb_fill_, name)); \
    }                                                                                                   \
    void C10_CONCATENATE(kb_fill_, name)([[maybe_unused]] ::pybind11::module_ & variable)
