// Bound functions: matching a call's arguments to one of their overloads.
#include "internal.h"

namespace kb::portable {

using py::detail::own;

Overload& Overload::create(const TypeName* types, size_t parameter_count, bool is_method) {
    auto& overload = *new Overload;
    overload.types = types;
    overload.parameters.resize(parameter_count);
    overload.positional_count = parameter_count;
    overload.is_method = is_method;
    if (is_method) overload.annotate(py::arg("self").none(false));
    return overload;
}

void Overload::annotate(const py::arg& name) {
    if (named_count == parameters.size()) throw py::type_error("a function has more py::arg names than parameters");
    parameters[named_count++] = {name.name, nullptr, name.converts, name.takes_none};
}

void Overload::annotate(const py::arg_v& name) {
    annotate(static_cast<const py::arg&>(name));
    parameters[named_count - 1].default_value = name.value.inc_ref().ptr();
}

struct BoundFunction {
    std::string name, doc;
    std::vector<const Overload*> overloads;
    PyMethodDef definition;
};

static std::string signature_text(const Overload& overload) {
    std::string text = "(";
    size_t count = overload.parameters.size();
    for (size_t i = 0; i < count; i++) {
        const Overload::Parameter& parameter = overload.parameters[i];
        if (i) text += i == overload.first_keyword ? ", /, " : ", ";
        if (i == overload.positional_count) text += "*, ";
        text += parameter.name ? std::string(parameter.name) : "arg" + std::to_string(i - overload.is_method);
        text += ": " + overload.types[i]();
        if (parameter.default_value) text += " = " + std::string(py::repr(parameter.default_value));
    }
    return text + ") -> " + overload.types[count]();
}

// Puts the arguments in the order of the parameters, and fills in the defaults. It returns false if they do not fit.
static bool arrange(const Overload& overload, PyObject* const* given, size_t positional, PyObject* names,
                    PyObject** values) {
    size_t count = overload.parameters.size(), keywords = names ? PyTuple_Size(names) : 0, used = 0;
    if (positional > overload.positional_count) return false;
    for (size_t i = 0; i < count; i++) {
        const Overload::Parameter& parameter = overload.parameters[i];
        values[i] = i < positional ? given[i] : parameter.default_value;
        for (size_t k = 0; k < keywords && parameter.name && i >= std::max(positional, overload.first_keyword); k++) {
            if (PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, k), parameter.name) == 0) {
                values[i] = given[positional + k];
                used++;
            }
        }
        if (!values[i] || (values[i] == Py_None && !parameter.takes_none)) return false;
    }
    return used == keywords;
}

[[noreturn]] static void fail_to_match(const BoundFunction& function, PyObject* const* given, size_t positional,
                                       PyObject* names) {
    py::list signatures, values;
    for (const Overload* overload : function.overloads) signatures.append(signature_text(*overload));
    for (size_t i = 0; i < positional + (names ? PyTuple_Size(names) : 0); i++) values.append(py::handle(given[i]));
    throw py::type_error(
        py::str(bridge("mismatch")(function.name, signatures, values, py::handle(names ? names : Py_None))));
}

static py::object call_overloads(const BoundFunction& function, PyObject* const* given, size_t positional,
                                 PyObject* names) {
    // Among several overloads, one that needs no conversion wins.
    for (bool convert : {false, true}) {
        if (!convert && function.overloads.size() == 1) continue;
        for (const Overload* overload : function.overloads) {
            auto* values = static_cast<PyObject**>(alloca(sizeof(PyObject*) * (overload->parameters.size() + 1)));
            if (!arrange(*overload, given, positional, names, values)) continue;
            if (py::object result = overload->call(*overload, values, convert)) return result;
        }
    }
    if (function.overloads[0]->is_operator) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    fail_to_match(function, given, positional, names);
}

static PyObject* call_function(PyObject* capsule, PyObject* const* given, Py_ssize_t positional, PyObject* names) {
    try {
        forget_shapes();
        auto* function = static_cast<BoundFunction*>(PyCapsule_GetPointer(capsule, nullptr));
        return call_overloads(*function, given, positional, names).release().ptr();
    } catch (...) {
        raise_in_python();
        return nullptr;
    }
}

static void add_overload(BoundFunction& function, const Overload& overload) {
    function.overloads.push_back(&overload);
    bool is_single = function.overloads.size() == 1;
    function.doc = is_single ? "" : function.name + "(*args, **kwargs)\nOverloaded function.\n";
    size_t number = 0;
    for (const Overload* each : function.overloads) {
        if (!is_single) function.doc += "\n" + std::to_string(++number) + ". ";
        function.doc += function.name + signature_text(*each) + "\n";
        if (!each->doc.empty()) function.doc += "\n" + each->doc + "\n";
    }
    auto* entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_function));
    function.definition = {function.name.c_str(), entry, METH_FASTCALL | METH_KEYWORDS, function.doc.c_str()};
}

static py::object new_function(py::handle scope, const char* name, const Overload& overload, BoundFunction& function) {
    function.name = name;
    add_overload(function, overload);
    py::object module = scope.attr(PyModule_Check(scope.ptr()) ? "__name__" : "__module__");
    return own(
        PyCFunction_NewEx(&function.definition, own(PyCapsule_New(&function, nullptr, nullptr)).ptr(), module.ptr()));
}

void define_function(py::handle scope, const char* name, Overload& overload) {
    struct Defined {
        PyObject* scope;
        BoundFunction* function;
    };
    static auto& defined = *new std::vector<Defined>;
    for (const Defined& each : defined) {
        if (each.scope == scope.ptr() && each.function->name == name) return add_overload(*each.function, overload);
    }
    defined.push_back({scope.inc_ref().ptr(), new BoundFunction});
    py::object function = new_function(scope, name, overload, *defined.back().function);
    if (overload.is_method) {
        bridge("add_method")(scope, name, function);
    } else {
        scope.attr(name) = function;
    }
}

void define_property(py::handle type, const char* name, Overload& getter, Overload* setter) {
    py::object get = new_function(type, name, getter, *new BoundFunction), set = py::none();
    if (setter) set = new_function(type, name, *setter, *new BoundFunction);
    type.attr(name) = py::handle(reinterpret_cast<PyObject*>(&PyProperty_Type))(get, set, py::none(), getter.doc);
}

}  // namespace kb::portable

namespace pybind11 {

module_ module_::def_submodule(const char* name, const char* doc) {
    std::string whole_name = std::string(str(attr("__name__"))) + "." + name;
    PyObject* added = PyImport_AddModule(whole_name.c_str());
    if (!added) throw error_already_set();
    auto submodule = reinterpret_borrow<module_>(added);
    if (doc) submodule.doc() = doc;
    attr(name) = submodule;
    return submodule;
}

PyObject* detail::create_module(const char* name, void (*fill)(module_&)) {
    // It is made in two phases, so that it has its full name before its functions and classes take theirs from it.
    static void (*fill_module)(module_&) = fill;
    int (*execute)(PyObject*) = [](PyObject* created) {
        try {
            auto module = reinterpret_borrow<module_>(created);
            fill_module(module);
            return 0;
        } catch (...) {
            kb::portable::raise_in_python();
            return -1;
        }
    };
    static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(execute)}, {}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, name, nullptr, 0, nullptr, slots};
    return PyModuleDef_Init(&definition);
}

}  // namespace pybind11
