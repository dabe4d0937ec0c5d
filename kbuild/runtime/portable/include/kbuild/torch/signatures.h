// The result and the parameters of a function or a lambda.
#pragma once

#include <type_traits>

namespace kb::portable {

template <class Function>
struct Signature : Signature<decltype(&Function::operator())> {};

template <class Result, class... Parameters, bool IsNoexcept>
struct Signature<Result (*)(Parameters...) noexcept(IsNoexcept)> {
    using Pointer = Result (*)(Parameters...);
};

template <class Result, class Class, class... Parameters, bool IsNoexcept>
struct Signature<Result (Class::*)(Parameters...) noexcept(IsNoexcept)> : Signature<Result (*)(Parameters...)> {};

template <class Result, class Class, class... Parameters, bool IsNoexcept>
struct Signature<Result (Class::*)(Parameters...) const noexcept(IsNoexcept)> : Signature<Result (*)(Parameters...)> {};

// A null pointer, from whose type a template can deduce them.
template <class Function>
constexpr typename Signature<std::decay_t<Function>>::Pointer signature_of = nullptr;

}  // namespace kb::portable
