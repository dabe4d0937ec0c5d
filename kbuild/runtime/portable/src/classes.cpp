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

// What all portable modules share, so that one takes and returns the classes that another has bound.
struct Registry {
    py::handle instance_base;
    std::vector<const BoundType*> types;
    std::multimap<void*, Instance*> instances;  // by their values
};

static auto& own_types = *new std::vector<const BoundType*>;

static void destroy_instance(PyObject* self);

static Registry& registry() {
    // The number must change with the layout of Registry, Instance or BoundType.
    static const char name[] = "kbuild.portable.registry.1";
    static Registry* known;
    if (known) return *known;
    py::handle shared = PyInterpreterState_GetDict(PyInterpreterState_Get());
    if (!shared.contains(name)) {
        static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy_instance)}, {}};
        static PyType_Spec spec = {"_kbuild_portable.Instance", sizeof(Instance), 0, Py_TPFLAGS_BASETYPE, slots};
        shared[name] = own(PyCapsule_New(new Registry{own(PyType_FromSpec(&spec)).release()}, name, nullptr));
    }
    return *(known = static_cast<Registry*>(PyCapsule_GetPointer(shared[name].ptr(), name)));
}

static void destroy_instance(PyObject* self) {
    auto* instance = reinterpret_cast<Instance*>(self);
    auto& instances = registry().instances;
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

const BoundType* find_bound_type(const std::type_info& cpp_type) {
    for (const auto* types : {&own_types, &registry().types}) {
        for (const BoundType* type : *types) {
            if (*type->cpp_type == cpp_type) return type;
        }
    }
    return nullptr;
}

// The type as this module or another has bound it, or null.
static const BoundType* find_binding(const BoundType& type) {
    return type.python_type ? &type : find_bound_type(*type.cpp_type);
}

static const BoundType& binding_of(const BoundType& type) {
    const BoundType* bound = find_binding(type);
    if (!bound) throw py::type_error("Unregistered type : " + type.name());
    return *bound;
}

static bool is_instance(py::handle value, py::handle type) {
    return PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

std::string BoundType::name() const {
    if (const BoundType* bound = find_binding(*this))
        return py::str(bridge("qualified_name")(py::handle(bound->python_type)));
    std::unique_ptr<char, void (*)(void*)> readable(abi::__cxa_demangle(cpp_type->name(), nullptr, nullptr, nullptr),
                                                    free);
    return readable ? readable.get() : cpp_type->name();
}

// The part of the value that is a `wanted`, or null.
static void* convert_to_base(void* value, const BoundType& type, const BoundType& wanted) {
    if (*type.cpp_type == *wanted.cpp_type) return value;
    for (const BoundType::Base& base : *type.bases) {
        if (void* converted = convert_to_base(base.convert(value), *base.type, wanted)) return converted;
    }
    return nullptr;
}

void* unwrap_instance(PyObject* source, const BoundType& type, std::shared_ptr<void>* owner) {
    auto* instance = reinterpret_cast<Instance*>(source);
    if (!is_instance(source, registry().instance_base) || !instance->value) return nullptr;
    if (owner) *owner = *instance->owner;
    return convert_to_base(instance->value, *instance->type, type);
}

py::object existing_instance(void* value, const BoundType& type) {
    for (auto [each, last] = registry().instances.equal_range(value); each != last; ++each) {
        Instance* instance = each->second;
        if (*instance->type->cpp_type == *type.cpp_type) return py::reinterpret_borrow<py::object>(&instance->ob_base);
    }
    return {};
}

static void fill_instance(py::handle self, void* value, const BoundType& type, std::shared_ptr<void> owner) {
    auto* instance = reinterpret_cast<Instance*>(self.ptr());
    if (instance->value) return;  // as in pybind11, a second `__init__` changes nothing
    instance->owner = new std::shared_ptr<void>(std::move(owner));
    instance->type = &type;
    instance->value = value;
    registry().instances.emplace(value, instance);
}

py::object new_instance(void* value, const BoundType& type, std::shared_ptr<void> owner, py::handle parent) {
    const BoundType& bound = binding_of(type);
    py::object made = own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(bound.python_type), 0));
    fill_instance(made, value, bound, std::move(owner));
    reinterpret_cast<Instance*>(made.ptr())->parent = parent.inc_ref().ptr();
    return made;
}

void construct_instance(py::handle self, const BoundType& type, std::shared_ptr<void> value) {
    py::gil_scoped_acquire gil;  // which a call guard may have released
    if (!is_instance(self, type.python_type)) throw py::type_error("__init__ needs an instance of " + type.name());
    if (!value) throw py::type_error("pybind11::init(): factory function returned nullptr");
    void* pointer = value.get();
    fill_instance(self, pointer, type, std::move(value));
}

static py::object remember_type(BoundType& type, py::object made) {
    type.python_type = made.inc_ref().ptr();
    own_types.push_back(&type);
    registry().types.push_back(&type);
    return made;
}

py::object define_class(py::handle scope, const char* name, BoundType& type, std::vector<BoundType::Base> bases,
                        const char* doc, bool has_dict) {
    py::list python_bases;
    for (BoundType::Base& base : bases) {
        base.type = &binding_of(*base.type);
        python_bases.append(py::handle(base.type->python_type));
    }
    if (bases.empty()) python_bases.append(registry().instance_base);
    type.bases = new std::vector<BoundType::Base>(std::move(bases));
    return remember_type(type, bridge("new_class")(scope, name, python_bases, doc, has_dict));
}

py::object define_enum(py::handle scope, const char* name, BoundType& type, const char* doc, bool is_like_int,
                       bool is_arithmetic) {
    return remember_type(type, bridge("new_enum")(scope, name, doc, is_like_int, is_arithmetic));
}

bool load_enum(PyObject* source, const BoundType& type, long long& value) {
    const BoundType* bound = find_binding(type);
    return bound && is_instance(source, bound->python_type) && load_signed(source, false, value);
}

py::object cast_enum(long long value, const BoundType& type) {
    return py::handle(binding_of(type).python_type)(value);
}

}  // namespace kb::portable
