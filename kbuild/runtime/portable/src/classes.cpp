// Bound classes and enums, and the Python objects that hold their values.
#include "internal.h"

namespace kb::portable {

using py::detail::own;

// The part of a Python object that every bound class shares.
struct Instance {
    PyObject_HEAD void* value;  // null until a constructor has run
    const BoundType* type;
    std::shared_ptr<void>* owner;  // empty if the value belongs to something else
    PyObject* parent;              // which is kept alive, since the value lies inside it
};

static auto& bound_types = *new std::vector<const BoundType*>;
static auto& instances = *new std::multimap<void*, Instance*>;  // by their values

static void destroy_instance(PyObject* self) {
    auto* instance = reinterpret_cast<Instance*>(self);
    for (auto [each, last] = instances.equal_range(instance->value); each != last; ++each) {
        if (each->second != instance) continue;
        instances.erase(each);
        break;
    }
    delete instance->owner;
    Py_DecRef(instance->parent);
    PyTypeObject* type = Py_TYPE(self);
    reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
    Py_DecRef(reinterpret_cast<PyObject*>(type));
}

static py::handle instance_base() {
    static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy_instance)}, {}};
    static PyType_Spec spec = {"_kbuild_portable.Instance", sizeof(Instance), 0, Py_TPFLAGS_BASETYPE, slots};
    static py::handle base = own(PyType_FromSpec(&spec)).release();
    return base;
}

static bool is_instance(py::handle value, const BoundType& type) {
    return type.python_type &&
           PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(type.python_type));
}

static py::handle python_type_of(const BoundType& type) {
    if (!type.python_type) throw py::type_error("Unregistered type : " + type.name());
    return type.python_type;
}

std::string BoundType::name() const {
    if (python_type) return py::str(bridge("qualified_name")(py::handle(python_type)));
    std::unique_ptr<char, void (*)(void*)> readable(abi::__cxa_demangle(cpp_type->name(), nullptr, nullptr, nullptr),
                                                    free);
    return readable ? readable.get() : cpp_type->name();
}

const BoundType* find_bound_type(const std::type_info& cpp_type) {
    for (const BoundType* type : bound_types) {
        if (*type->cpp_type == cpp_type) return type;
    }
    return nullptr;
}

// The part of the value that is a `wanted`, or null.
static void* convert_to_base(void* value, const BoundType& type, const BoundType& wanted) {
    if (&type == &wanted) return value;
    for (const BoundType::Base& base : *type.bases) {
        if (void* converted = convert_to_base(base.convert(value), *base.type, wanted)) return converted;
    }
    return nullptr;
}

void* unwrap_instance(PyObject* source, const BoundType& type, std::shared_ptr<void>* owner) {
    auto* instance = reinterpret_cast<Instance*>(source);
    if (!is_instance(source, type) || !instance->value) return nullptr;
    if (owner) *owner = *instance->owner;
    return convert_to_base(instance->value, *instance->type, type);
}

py::object existing_instance(void* value, const BoundType& type) {
    for (auto [each, last] = instances.equal_range(value); each != last; ++each) {
        if (each->second->type == &type) return py::reinterpret_borrow<py::object>(&each->second->ob_base);
    }
    return {};
}

static void fill_instance(py::handle self, void* value, const BoundType& type, std::shared_ptr<void> owner) {
    auto* instance = reinterpret_cast<Instance*>(self.ptr());
    if (instance->value) return;  // as in pybind11, a second `__init__` changes nothing
    instance->owner = new std::shared_ptr<void>(std::move(owner));
    instance->type = &type;
    instance->value = value;
    instances.emplace(value, instance);
}

py::object new_instance(void* value, const BoundType& type, std::shared_ptr<void> owner, py::handle parent) {
    py::object made = own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(python_type_of(type).ptr()), 0));
    fill_instance(made, value, type, std::move(owner));
    reinterpret_cast<Instance*>(made.ptr())->parent = parent.inc_ref().ptr();
    return made;
}

void construct_instance(py::handle self, const BoundType& type, std::shared_ptr<void> value) {
    py::gil_scoped_acquire gil;  // which a call guard may have released
    if (!is_instance(self, type)) throw py::type_error("__init__ needs an instance of " + type.name());
    if (!value) throw py::type_error("pybind11::init(): factory function returned nullptr");
    void* pointer = value.get();
    fill_instance(self, pointer, type, std::move(value));
}

static py::object remember_type(BoundType& type, py::object made) {
    type.python_type = made.inc_ref().ptr();
    bound_types.push_back(&type);
    return made;
}

py::object define_class(py::handle scope, const char* name, BoundType& type, std::vector<BoundType::Base> bases,
                        const char* doc, bool has_dict) {
    py::list python_bases;
    for (const BoundType::Base& base : bases) python_bases.append(python_type_of(*base.type));
    if (bases.empty()) python_bases.append(instance_base());
    type.bases = new std::vector<BoundType::Base>(std::move(bases));
    return remember_type(type, bridge("new_class")(scope, name, python_bases, doc, has_dict));
}

py::object define_enum(py::handle scope, const char* name, BoundType& type, const char* doc, bool is_like_int,
                       bool is_arithmetic) {
    return remember_type(type, bridge("new_enum")(scope, name, doc, is_like_int, is_arithmetic));
}

bool load_enum(PyObject* source, const BoundType& type, long long& value) {
    return is_instance(source, type) && load_signed(source, false, value);
}

py::object cast_enum(long long value, const BoundType& type) { return python_type_of(type)(value); }

}  // namespace kb::portable
