// Makes a hand-written C++ function the CPU implementation of a bare kernel.
#pragma once

#include <kbuild/common/bare.h>

#include <exception>
#include <utility>

namespace kb::host {

inline void fail(BareCall& call, const char* text) {
    call.failed = true;
    __builtin_strncpy(call.failure, text, sizeof call.failure - 1);
}

template <class Result, class... Parameters, std::size_t... index>
void unpack_and_call(Result (*function)(Parameters...), void** parameters, std::index_sequence<index...>) {
    function(*static_cast<std::remove_reference_t<Parameters>*>(parameters[index])...);
}

template <class Result, class... Parameters>
void call_on_cpu(Result (*function)(Parameters...), const CpuLaunch& launch) {
    BareCall& call = *static_cast<BareCall*>(const_cast<void*>(launch.arguments));
#ifdef __cpp_exceptions
    try {
#endif
        unpack_and_call(function, call.parameters, std::index_sequence_for<Parameters...>());
#ifdef __cpp_exceptions
    } catch (const std::exception& problem) {
        fail(call, problem.what());
    } catch (...) {
        fail(call, "an exception of unknown type");
    }
#endif
}

}  // namespace kb::host

#define KB_CPU_IMPLEMENTATION(symbol, ...)                                                                        \
    extern "C" __attribute__((visibility("hidden"))) void symbol(const kb::CpuLaunch& kb_launch, kb::int64, kb::int64) { \
        kb::host::call_on_cpu(__VA_ARGS__, kb_launch);                                                            \
    }
