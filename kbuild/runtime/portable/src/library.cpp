// Registers operators and their kernels.
#include "internal.h"

// The stable ABI takes a kernel as a bare function pointer, with nowhere to keep the C++ function that it stands for.
// So each kernel gets one of these entries, which passes its own number on as a fourth argument.
#define KB_ENTRY_COUNT 4096
#define KB_ENTRY_BYTES 16
#if defined(__x86_64__)
#define KB_ENTRY "endbr64\n movl $kb_number, %ecx\n jmp kb_run_kernel\n"
#else
#define KB_ENTRY "hint 34\n mov w3, #kb_number\n b kb_run_kernel\n"
#endif
__asm__(".pushsection .text.kb_kernel_entries,\"ax\",%progbits\n"
        ".balign " C10_STRINGIZE(KB_ENTRY_BYTES) "\n"
        "kb_kernel_entries:\n"
        ".set kb_number, 0\n"
        ".rept " C10_STRINGIZE(KB_ENTRY_COUNT) "\n" KB_ENTRY
        ".balign " C10_STRINGIZE(KB_ENTRY_BYTES) "\n"
        ".set kb_number, kb_number + 1\n"
        ".endr\n"
        ".popsection\n");
extern "C" __attribute__((visibility("hidden"))) char kb_kernel_entries[];

namespace kb::portable {

struct Registered {
    std::string name;
    Kernel kernel;
    std::atomic<bool> is_checked{false};
};

static Registered* registered[KB_ENTRY_COUNT];
static std::atomic<size_t> registered_count;

static void run_kernel(Registered& entry, Boxed* stack) {
    // A boxed value does not say what it holds, so a kernel that differed from its schema would misread it.
    if (!entry.is_checked.load(std::memory_order_relaxed)) {
        in_python([&] { bridge("check_kernel")(entry.name, entry.kernel.signature); });
        entry.is_checked = true;
    }
    forget_shapes();
    // torch would take these exceptions for the real pybind11's, which have the same names.
    try {
        entry.kernel.run(entry.kernel.function, stack);
    } catch (const py::error_already_set&) {
        in_python([] { throw; });
    } catch (const py::builtin_exception&) {
        in_python([] {
            raise_in_python();
            throw py::error_already_set();
        });
    }
}

extern "C" __attribute__((used, visibility("hidden"))) void kb_run_kernel(Boxed* stack, uint64_t, uint64_t,
                                                                          uint32_t number) {
    try {
        run_kernel(*registered[number], stack);
    } catch (const Error& error) {
        throw_as_libtorch(error);
        throw;
    }
}

static const char* name_of(c10::DispatchKey key) {
    switch (key) {
#define KB_NAME_OF_KEY(name) \
    case c10::DispatchKey::name: return #name;
        KB_FOR_DISPATCH_KEYS(KB_NAME_OF_KEY)
        default: return "CompositeImplicitAutograd";
    }
}

}  // namespace kb::portable

namespace torch {

using namespace kb::portable;

CppFunction dispatch(DeviceType device, CppFunction kernel) {
    switch (device) {
        case kCPU: return dispatch(DispatchKey::CPU, std::move(kernel));
        case kCUDA: return dispatch(DispatchKey::CUDA, std::move(kernel));
        case kMeta: return dispatch(DispatchKey::Meta, std::move(kernel));
        case kMPS: return dispatch(DispatchKey::MPS, std::move(kernel));
        case kXPU: return dispatch(DispatchKey::XPU, std::move(kernel));
        case kPrivateUse1: return dispatch(DispatchKey::PrivateUse1, std::move(kernel));
        default: AT_ERROR("Device type ", device, " cannot be overloaded at dispatch time");
    }
}

// Its handle is never deleted, since that would remove what it registered.
Library::Library(Kind kind, std::string name_space, std::optional<DispatchKey> key, const char* file, uint32_t line)
    : name_space_(std::move(name_space)), key_(key.value_or(DispatchKey::CatchAll)), file_(file), line_(line) {
    auto* handle = reinterpret_cast<TorchLibraryHandle*>(&handle_);
    const char* name = strdup(name_space_.c_str());
    if (kind == IMPL) {
        require(aoti_torch_library_init_impl, name, name_of(key_), file, line, handle);
    } else {
        require(kind == DEF ? aoti_torch_library_init_def : aoti_torch_library_init_fragment, name, file, line, handle);
    }
}

Library& Library::def(const std::string& schema) {
    require(aoti_torch_library_def, static_cast<TorchLibraryHandle>(handle_), schema.c_str());
    return *this;
}

Library& Library::def(const std::string& name_or_schema, CppFunction kernel) {
    std::string name = name_or_schema.substr(0, name_or_schema.find('('));
    def(name == name_or_schema ? name + kernel.signature : name_or_schema);
    return impl(name, std::move(kernel));
}

Library& Library::impl(const std::string& given_name, CppFunction kernel) {
    if (kernel.key != DispatchKey::CatchAll && kernel.key != key_) {
        Library(IMPL, name_space_, kernel.key, file_, line_).impl(given_name, kernel);
        return *this;
    }
    std::string name;
    for (char letter : given_name) {
        if (!isspace(letter)) name += letter;
    }
    size_t number = registered_count++;
    TORCH_CHECK(number < KB_ENTRY_COUNT, "a portable library can register at most ", KB_ENTRY_COUNT, " kernels");
    std::string whole_name = name.find("::") == std::string::npos ? name_space_ + "::" + name : name;
    registered[number] = new Registered{whole_name, kernel};
    auto entry = reinterpret_cast<void (*)(Boxed*, uint64_t, uint64_t)>(kb_kernel_entries + number * KB_ENTRY_BYTES);
    require(torch_library_impl, static_cast<TorchLibraryHandle>(handle_), name.c_str(), entry, TORCH_ABI_VERSION);
    return *this;
}

// It only improves torch's message about a missing fake implementation, so a torch before 2.13 does without.
Library& Library::set_python_module(const char* module, const char* context) {
    using Set = AOTITorchError(void* library, const char* module, const char* context);
    if (auto* set = find_in_torch<Set>("torch_library_set_python_module")) set(handle_, module, context);
    return *this;
}

RegisterOperators& RegisterOperators::op(const std::string& name_or_schema, CppFunction kernel) {
    std::string name_space = name_or_schema.substr(0, name_or_schema.find("::"));
    Library(Library::FRAGMENT, name_space, std::nullopt, "RegisterOperators", 0).def(name_or_schema, std::move(kernel));
    return *this;
}

}  // namespace torch
