// `TORCH_LIBRARY`, over the stable ABI's boxed kernels.
#pragma once

#include <kbuild/torch/signatures.h>
#include <kbuild/torch/tensor.h>

#include <utility>

namespace c10 {

#define KB_FOR_DISPATCH_KEYS(_)                                                                     \
    _(CPU) _(CUDA) _(Meta) _(MPS) _(XPU) _(PrivateUse1) _(SparseCPU) _(SparseCUDA) _(BackendSelect) \
    _(CompositeImplicitAutograd) _(CompositeExplicitAutograd) _(CompositeExplicitAutogradNonFunctional)

// Autograd's and autocast's keys are absent, since their kernels need libtorch's own classes.
#define KB_DEFINE_KEY(name) name,
enum class DispatchKey { CatchAll, KB_FOR_DISPATCH_KEYS(KB_DEFINE_KEY) };
#undef KB_DEFINE_KEY

}  // namespace c10

namespace kb::portable {

template <class T, class = void>
constexpr bool can_box = false;
template <class T>
constexpr bool can_box<T, std::void_t<typename Boxing<T>::Held>> = true;

class Kernel {
  public:
    template <class Function, class = std::enable_if_t<!std::is_same_v<std::decay_t<Function>, Kernel>>>
    Kernel(Function&& function) {
        bind(new std::decay_t<Function>(std::forward<Function>(function)), signature_of<Function>);
    }

    void (*run)(void* function, Boxed* stack);
    void* function;
    std::string signature;  // as a schema has it after the name
    c10::DispatchKey key = c10::DispatchKey::CatchAll;

  private:
    template <class Function, class Result, class... Parameters>
    void bind(Function* held, Result (*)(Parameters...)) {
        static_assert((can_box<std::decay_t<Parameters>> && ...),
                      "torch's stable ABI cannot pass one of this operator's parameters, such as a Scalar");
        function = held;
        signature = "(" + numbered({Boxing<std::decay_t<Parameters>>::name()...}) + ") -> (" +
                    Results<std::decay_t<Result>>::names() + ")";
        run = [](void* function, Boxed* stack) {
            apply<Result, Parameters...>(*static_cast<Function*>(function), stack,
                                         std::index_sequence_for<Parameters...>());
        };
    }

    template <class Result, class... Parameters, class Function, size_t... I>
    static void apply(Function& function, [[maybe_unused]] Boxed* stack, std::index_sequence<I...>) {
        std::tuple<typename Boxing<std::decay_t<Parameters>>::Held...> held{
            Boxing<std::decay_t<Parameters>>::take(stack[I])...};
        if constexpr (std::is_void_v<Result>) {
            function(pass<Parameters>(std::get<I>(held))...);
        } else {
            Results<std::decay_t<Result>>::give(stack, function(pass<Parameters>(std::get<I>(held))...));
        }
    }

    template <class Parameter, class Held>
    static decltype(auto) pass(Held& held) {
        if constexpr (std::is_same_v<std::decay_t<Parameter>, Held>) {
            return static_cast<Parameter&&>(held);
        } else {
            return view<std::decay_t<Parameter>>(held);
        }
    }
    template <class View, class Held>
    static View view(const Held& held) {
        return View(held);
    }
    template <class View, class Held>
    static View view(const std::optional<Held>& held) {
        return held ? View(*held) : View();
    }
};

}  // namespace kb::portable

namespace torch {

using CppFunction = kb::portable::Kernel;

inline CppFunction dispatch(DispatchKey key, CppFunction kernel) {
    kernel.key = key;
    return kernel;
}
CppFunction dispatch(DeviceType device, CppFunction kernel);

inline const char* schema(const char* text) { return text; }

class Library {
  public:
    enum Kind { DEF, IMPL, FRAGMENT };

    Library(Kind kind, std::string name_space, std::optional<DispatchKey> key, const char* file, uint32_t line);
    Library& def(const std::string& schema);
    Library& def(const std::string& name_or_schema, CppFunction kernel);
    Library& impl(const std::string& name, CppFunction kernel);
    template <class Key>
    Library& impl(const std::string& name, Key key, CppFunction kernel) {
        return impl(name, dispatch(key, std::move(kernel)));
    }
    Library& set_python_module(const char* module, const char* context = "");
    Library& impl_abstract_pystub(const char* module, const char* context = "") {
        return set_python_module(module, context);
    }

  private:
    std::string name_space_;
    DispatchKey key_;
    const char* file_;
    uint32_t line_;
    void* handle_ = nullptr;
};

class RegisterOperators {
  public:
    RegisterOperators() = default;
    RegisterOperators(const std::string& name_or_schema, CppFunction kernel) { op(name_or_schema, std::move(kernel)); }
    RegisterOperators& op(const std::string& name_or_schema, CppFunction kernel);
};

}  // namespace torch

#define TORCH_FN(function) (function)
#define TORCH_SELECTIVE_NAME(name) name
#define TORCH_SELECTIVE_SCHEMA(schema) schema

#define KB_LIBRARY(kind, name_space, key, library, function)                                                 \
    static void function(::torch::Library&);                                                                 \
    [[maybe_unused]] static const bool C10_CONCATENATE(function, _has_run) = [] {                            \
        ::torch::Library opened(::torch::Library::kind, C10_STRINGIZE(name_space), key, __FILE__, __LINE__); \
        function(opened);                                                                                    \
        return true;                                                                                         \
    }();                                                                                                     \
    void function(::torch::Library& library)
#define TORCH_LIBRARY(name_space, library) \
    KB_LIBRARY(DEF, name_space, ::std::nullopt, library, C10_ANONYMOUS_VARIABLE(kb_library_))
#define TORCH_LIBRARY_FRAGMENT(name_space, library) \
    KB_LIBRARY(FRAGMENT, name_space, ::std::nullopt, library, C10_ANONYMOUS_VARIABLE(kb_library_))
#define TORCH_LIBRARY_IMPL(name_space, key, library) \
    KB_LIBRARY(IMPL, name_space, ::c10::DispatchKey::key, library, C10_ANONYMOUS_VARIABLE(kb_library_))
