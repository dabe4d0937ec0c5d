// Threads, devices, streams and torch's settings.
#include "internal.h"

namespace kb::portable {

void* find_in_torch(const char* name) {
    // torch loads its libraries out of the sight of RTLD_DEFAULT. The first of these may be absent, or need the second.
    static void* const libraries[] = {dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD),
                                      dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)};
    for (void* library : libraries) {
        if (void* found = library ? dlsym(library, name) : nullptr) return found;
    }
    return nullptr;
}

// Its CUDA functions are not linked, so that the library also loads beside a torch for the CPU alone.
#define KB_CALL_CUDA(function, ...)                                          \
    static auto* const found = find_in_torch<decltype(function)>(#function); \
    TORCH_CHECK(found, "this torch was built without CUDA");                 \
    require(found, __VA_ARGS__)

void* current_stream(int device) {
    void* stream;
    KB_CALL_CUDA(aoti_torch_get_current_cuda_stream, device, &stream);
    return stream;
}

void set_current_stream(void* stream, int device) { KB_CALL_CUDA(torch_set_current_cuda_stream, stream, device); }

void* stream_from_pool(bool is_high_priority, int device) {
    void* stream;
    KB_CALL_CUDA(torch_get_cuda_stream_from_pool, is_high_priority, device, &stream);
    return stream;
}

void* allocate_on_cuda(size_t bytes) {
    void* memory = nullptr;
    KB_CALL_CUDA(aoti_torch_cuda_caching_allocator_raw_alloc, bytes, &memory);
    return memory;
}

void free_on_cuda(void* memory) { KB_CALL_CUDA(aoti_torch_cuda_caching_allocator_raw_delete, memory); }

void DeviceSwitch::set(c10::Device device) {
    if (!device.is_cuda() || !device.has_index()) return;
    if (guard_) {
        KB_CALL_CUDA(aoti_torch_cuda_guard_set_index, static_cast<CUDAGuardHandle>(guard_), device.index());
    } else {
        KB_CALL_CUDA(aoti_torch_create_cuda_guard, device.index(), reinterpret_cast<CUDAGuardHandle*>(&guard_));
    }
}

void DeviceSwitch::restore() noexcept {
    if (!guard_) return;
    static auto* const destroy = find_in_torch<decltype(aoti_torch_delete_cuda_guard)>("aoti_torch_delete_cuda_guard");
    destroy(static_cast<CUDAGuardHandle>(std::exchange(guard_, nullptr)));
}

WithoutGil::WithoutGil() {
    // Every Python has this function, but the limited API does not promise it.
    static auto* const holds_gil = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
    if (holds_gil && PyGILState_GetThisThreadState() && holds_gil()) state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
}

void parallel_for(int64_t begin, int64_t end, int64_t grain, void (*work)(int64_t, int64_t, const void*),
                  const void* context) {
    struct Job {
        decltype(work) run;
        const void* context;
        std::atomic_flag has_failed = ATOMIC_FLAG_INIT;
        std::exception_ptr failure;
    } job{work, context};
    auto run_part = [](int64_t first, int64_t last, void* opaque) {
        Job& job = *static_cast<Job*>(opaque);
        try {
            job.run(first, last, job.context);
        } catch (...) {  // which torch would reduce to a status
            if (!job.has_failed.test_and_set()) job.failure = std::current_exception();
        }
    };
    WithoutGil released;
    require(torch_parallel_for, begin, end, grain, run_part, &job);
    if (job.failure) std::rethrow_exception(job.failure);
}

template <class Result, class... Values>
static Result ask_python(const char* function, const Values&... values) {
    return in_python([&] { return bridge(function)(values...).template cast<Result>(); });
}

}  // namespace kb::portable

// A few operators go through Python, so a thread that held the GIL while it waited for others could wait for ever.
// The linker sends the usual ways of waiting here.
extern "C" {

void __real_GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);
void __real__ZNSt6thread4joinEv(void* thread);
int __real_pthread_join(pthread_t thread, void** result);
void __real__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE(void* self, std::unique_lock<std::mutex>& lock);
bool __real__ZNSt28__atomic_futex_unsigned_base19_M_futex_wait_untilEPjjbNSt6chrono8durationIlSt5ratioILl1ELl1EEEENS2_IlS3_ILl1ELl1000000000EEEE(
    void* self, unsigned* address, unsigned value, bool has_timeout, long seconds, long nanoseconds);

void __wrap_GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags) {
    kb::portable::WithoutGil released;
    __real_GOMP_parallel(work, data, threads, flags);
}

// It stands for a member function, and a pointer to one at an odd address would be taken for a virtual one.
__attribute__((aligned(2))) void __wrap__ZNSt6thread4joinEv(void* thread) {
    kb::portable::WithoutGil released;
    __real__ZNSt6thread4joinEv(thread);
}

int __wrap_pthread_join(pthread_t thread, void** result) {
    kb::portable::WithoutGil released;
    return __real_pthread_join(thread, result);
}

// It never waits for the GIL with the mutex, nor for the mutex with the GIL, since another thread may do the opposite.
void __wrap__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE(void* self, std::unique_lock<std::mutex>& lock) {
    {
        kb::portable::WithoutGil released;
        __real__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE(self, lock);
        if (!released.has_released()) return;
        lock.unlock();
    }
    while (!lock.try_lock()) {
        kb::portable::WithoutGil released;
        std::lock_guard until_free(*lock.mutex());
    }
}

// This is where `std::future` waits.
bool __wrap__ZNSt28__atomic_futex_unsigned_base19_M_futex_wait_untilEPjjbNSt6chrono8durationIlSt5ratioILl1ELl1EEEENS2_IlS3_ILl1ELl1000000000EEEE(
    void* self, unsigned* address, unsigned value, bool has_timeout, long seconds, long nanoseconds) {
    kb::portable::WithoutGil released;
    return __real__ZNSt28__atomic_futex_unsigned_base19_M_futex_wait_untilEPjjbNSt6chrono8durationIlSt5ratioILl1ELl1EEEENS2_IlS3_ILl1ELl1000000000EEEE(
        self, address, value, has_timeout, seconds, nanoseconds);
}
}

bool c10::GradMode::is_enabled() { return aoti_torch_grad_mode_is_enabled(); }
void c10::GradMode::set_enabled(bool enabled) { aoti_torch_grad_mode_set_enabled(enabled); }

namespace at {

using namespace kb::portable;

Context& globalContext() {
    static Context context;
    return context;
}

bool Context::deterministicAlgorithms() const { return ask_python<bool>("is_deterministic"); }
bool Context::deterministicAlgorithmsWarnOnly() const { return ask_python<bool>("only_warns_of_nondeterminism"); }
bool Context::allowTF32CuBLAS() const { return ask_python<bool>("allows_tf32", "cublas"); }
bool Context::allowTF32CuDNN() const { return ask_python<bool>("allows_tf32", "cudnn"); }

void Context::alertNotDeterministic(std::string_view caller) const {
    if (!deterministicAlgorithms()) return;
    std::string message = std::string(caller) + " does not have a deterministic implementation";
    TORCH_CHECK(deterministicAlgorithmsWarnOnly(), message,
                ", but you set 'torch.use_deterministic_algorithms(True)'.");
    TORCH_WARN(message);
}

bool hasCUDA() { return torch::cuda::is_available(); }

int get_num_threads() {
    uint32_t count;
    require(torch_get_num_threads, &count);
    return static_cast<int>(count);
}

int get_thread_num() {
    uint32_t index;
    require(torch_get_thread_idx, &index);
    return static_cast<int>(index);
}

void set_num_threads(int count) {
    in_python([&] { bridge("torch").attr("set_num_threads")(count); });
}

}  // namespace at

namespace torch {

using namespace kb::portable;

void manual_seed(uint64_t seed) {
    in_python([&] { bridge("torch").attr("manual_seed")(seed); });
}

size_t cuda::device_count() {
    return in_python([] { return bridge("torch").attr("cuda").attr("device_count")().cast<size_t>(); });
}

bool cuda::is_available() { return device_count() > 0; }

void cuda::synchronize(int64_t device_index) {
    in_python([&] { bridge("torch").attr("cuda").attr("synchronize")(device_index); });
}

}  // namespace torch
